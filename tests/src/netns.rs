//! A network namespace that lasts as long as this handle.

use std::{
    ffi::OsStr,
    fs::File,
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Command,
    sync::Arc,
};

use nix::sched::{CloneFlags, setns, unshare};

#[derive(Clone)]
pub struct Netns(Arc<File>);

impl Netns {
    pub fn create() -> Self {
        let made = std::thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("the lab needs root: run it through `cargo xtask`");
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let netns = Self(Arc::new(made.join().expect("cannot create a network namespace")));
        if has_ipv6() {
            netns.sysctl("ipv6/conf/default/accept_dad", "0");
        }
        netns.sh("ip link set lo up");
        netns
    }

    /// For `ip link add … netns PATH`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Runs `work` on a thread in this namespace. Its sockets stay in it afterwards.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let outcome = std::thread::scope(|scope| {
            let visit = scope.spawn(|| {
                setns(&*self.0, CloneFlags::CLONE_NEWNET).unwrap();
                work()
            });
            visit.join()
        });
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Sets one of this namespace's own settings, below /proc/sys/net.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.enter(|| {
            std::fs::write(format!("/proc/sys/net/{name}"), value).unwrap_or_else(|error| panic!("{name}: {error}"))
        });
    }

    /// A command that runs here, with no variable but `PATH`, and dies with its parent thread.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, netns) = (with_only_the_path(program), self.0.clone());
        // SAFETY: the closure makes two system calls and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                setns(&*netns, CloneFlags::CLONE_NEWNET)?;
                Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?)
            });
        }
        command
    }

    /// Like [`Self::command`], after a script that may mount things for this command alone.
    pub fn command_after(&self, mounts: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command("unshare");
        command.args(["-m", "sh", "-ec", &format!("{mounts}\nexec \"$@\""), "sh"]).arg(program);
        command
    }

    /// It starts from a thread in this namespace, since [`Self::command`] has to copy the whole test process.
    pub fn sh(&self, script: &str) -> String {
        self.enter(|| output(with_only_the_path("/bin/sh").args(["-ec", script])))
    }
}

fn with_only_the_path(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command
}

pub fn has_ipv6() -> bool {
    std::path::Path::new("/proc/sys/net/ipv6").exists()
}

/// Runs a command that must succeed.
pub fn output(command: &mut Command) -> String {
    let (program, arguments) =
        (command.get_program().to_owned(), format!("{:?}", command.get_args().collect::<Vec<_>>()));
    let done = command.output().unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
    let text = String::from_utf8_lossy(&done.stdout).into_owned();
    assert!(done.status.success(), "{program:?} {arguments} failed: {}{text}", String::from_utf8_lossy(&done.stderr));
    text
}
