//! A lab's part of the cgroup v2 tree, laid out as the kubelet does it: the apiserver's pod has a
//! cgroup, and each start of its container a new one inside that.

use std::{
    fs::File,
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use nix::{
    fcntl::{OFlag, openat},
    sys::stat::{Mode, mkdirat},
};

const PREFIX: &str = "hookwatch-lab-";

/// Where the hierarchy is mounted.
pub fn root() -> PathBuf {
    let roots = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"].map(PathBuf::from);
    roots.into_iter().find(|root| root.join("cgroup.controllers").exists()).expect("the lab needs cgroup v2 mounted")
}

/// The folder of this process's own cgroup in each hierarchy of version 1.
pub fn own_in_version_1() -> Vec<PathBuf> {
    let own = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        (!controllers.is_empty())
            .then(|| format!("/sys/fs/cgroup/{}{path}", controllers.trim_start_matches("name=")).into())
    };
    std::fs::read_to_string("/proc/self/cgroup").unwrap().lines().filter_map(own).collect()
}

pub struct Cgroup {
    /// From the root of the hierarchy, as /proc/PID/cgroup shows it.
    pub name: String,
}

impl Cgroup {
    pub fn create() -> Self {
        // A lab that was killed leaves its empty cgroups behind.
        for entry in std::fs::read_dir(root()).unwrap().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let maker = name.strip_prefix(PREFIX).and_then(|rest| rest.split('-').next());
            if maker.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
                remove(&entry.path());
            }
        }
        let cgroup = Self { name: format!("/{PREFIX}{}-{:x}", std::process::id(), fastrand::u32(..)) };
        std::fs::create_dir_all(cgroup.directory(&cgroup.pod()))
            .expect("the lab needs root: run it through `cargo xtask`");
        cgroup
    }

    /// The apiserver's pod.
    pub fn pod(&self) -> String {
        format!("{}/pod0123456789abcdef0123456789abcdef", self.name)
    }

    pub fn directory(&self, name: &str) -> PathBuf {
        root().join(name.trim_start_matches('/'))
    }

    /// Makes each run of a command start in a new cgroup of the apiserver's pod.
    pub fn contain<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        self.contain_in(&self.pod(), command)
    }

    /// The new cgroup is named after the process's ID.
    pub fn contain_in<'a>(&self, parent: &str, command: &'a mut Command) -> &'a mut Command {
        std::fs::create_dir_all(self.directory(parent)).unwrap();
        let parent = File::open(self.directory(parent)).unwrap();
        let enter = move || {
            let mut buffer = [0; 32];
            let mut rest = &mut buffer[..];
            write!(rest, "{}/cgroup.procs", std::process::id())?;
            let length = 32 - rest.len();
            mkdirat(&parent, &buffer[..length - "/cgroup.procs".len()], Mode::from_bits_truncate(0o755))?;
            File::from(openat(&parent, &buffer[..length], OFlag::O_WRONLY, Mode::empty())?).write_all(b"0")
        };
        // SAFETY: the closure makes system calls and allocates nothing.
        unsafe { command.pre_exec(enter) }
    }

    /// The cgroup of a process that was started with [`Self::contain`].
    pub fn container(&self, pid: u32) -> PathBuf {
        self.directory(&format!("{}/{pid}", self.pod()))
    }

    /// Moves a running process to a cgroup, which is made if need be.
    pub fn move_to(&self, name: &str, pid: u32) {
        std::fs::create_dir_all(self.directory(name)).unwrap();
        std::fs::write(self.directory(name).join("cgroup.procs"), pid.to_string()).unwrap();
    }
}

/// Leaves those that still hold a process.
pub fn remove(directory: &Path) {
    let children = std::fs::read_dir(directory).into_iter().flatten().flatten();
    children.filter(|entry| entry.path().is_dir()).for_each(|child| remove(&child.path()));
    let _ = std::fs::remove_dir(directory);
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove(&self.directory(&self.name));
    }
}
