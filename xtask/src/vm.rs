//! Booting Debian's kernels under QEMU, and running the kernel scenarios there.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    arch::Arch,
    archive::put,
    binaries,
    download::sha256,
    paths,
    shell::{Run, fresh, step},
    tools,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Guest {
    #[value(name = "5.10")]
    Linux5_10,
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
    /// Linux 6.1 on arm64
    Arm64,
}

const USER_SPACE: [&str; 12] = [
    "busybox-static",
    "iproute2",
    "nftables",
    "conntrack",
    "ipvsadm",
    "kmod",
    "util-linux",
    "mount",
    "dash",
    "systemd",
    "libgcc-s1",
    "wireguard-tools",
];
const MODULES: [&str; 16] = [
    "net/netfilter",
    "net/ipv4/netfilter",
    "net/ipv6/netfilter",
    "lib/libcrc32c.ko",
    "crypto/crc32c_generic.ko",
    "drivers/net/veth.ko",
    "drivers/net/dummy.ko",
    "drivers/net/geneve.ko",
    "drivers/net/wireguard",
    "net/ipv4/ipip.ko",
    "net/ipv4/*tunnel",
    "net/ipv6/ip6_udp_tunnel.ko",
    "lib/crypto",
    "arch/*/crypto/*25519",
    "arch/*/crypto/*poly",
    "arch/*/crypto/*[cb][hl]a[ck]",
];

/// The console shows the kernel's warnings. A lock-up ends the guest with its trace, where it would otherwise hang.
const KERNEL_OPTIONS: &str =
    "loglevel=5 softlockup_panic=1 panic=-1 mitigations=off random.trust_cpu=on lsm=lockdown,landlock,bpf";
/// How the kernel begins its reports of faults.
const KERNEL_COMPLAINTS: [&str; 6] = ["WARNING:", "BUG:", "Oops", "Kernel panic", "Call Trace:", "Call trace:"];

impl Guest {
    fn arch(self) -> Arch {
        if self == Self::Arm64 { Arch::Arm64 } else { Arch::Amd64 }
    }

    /// The Debian release that has it, and the start of its package's name.
    fn kernel(self) -> (&'static str, &'static str) {
        match self {
            Self::Linux5_10 => ("bullseye", r"5\.10\.0-[0-9]+"),
            Self::Linux6_1 | Self::Arm64 => ("bookworm", r"6\.1\.0-[0-9]+"),
            Self::Linux6_12 => ("bookworm", r"6\.12\.[0-9]+\+deb12"),
        }
    }
}

/// How a guest is run.
struct Machine {
    build: binaries::Build,
    processors: u32,
    /// It is ended after this, and the run then fails.
    seconds: u32,
}

/// Between them, these need every program to load: the call probe, the cgroup hooks and their stand-ins.
const LOADING_SCENARIOS: [&str; 2] = ["a_stand_in_is_read", "whole_host_probes_stay_off"];

pub fn test(guest: Guest, filter: &[String]) -> Result<()> {
    boot(guest, &Machine { build: binaries::Build::Release, processors: 2, seconds: 2400 }, filter)
}

/// Does nothing if the same object has passed on this machine before.
pub fn load_on_the_oldest_kernel() -> Result<()> {
    let object = sha256(&std::fs::read(paths::root().join(crate::ebpf::OBJECT))?);
    let passed = paths::cache().join("objects-that-load-on-5.10").join(object);
    if passed.exists() {
        step("This eBPF object has loaded on Linux 5.10 before");
        return Ok(());
    }
    // With two processors, the emulator has locked up while the kernel patched its own code.
    let machine = Machine { build: binaries::Build::Lab, processors: 1, seconds: 900 };
    boot(Guest::Linux5_10, &machine, &LOADING_SCENARIOS.map(String::from))?;
    put(&passed, "", 0o644)
}

fn boot(guest: Guest, size: &Machine, filter: &[String]) -> Result<()> {
    let is_arm = guest.arch() == Arch::Arm64;
    let emulator =
        if is_arm { ("qemu-system-aarch64", "qemu-system-arm") } else { ("qemu-system-x86_64", "qemu-system-x86") };
    tools::install_packages(&[emulator, ("cpio", "cpio"), ("depmod", "kmod")])?;
    let (lab, system) = (binaries::lab(size.build, guest.arch())?, system(guest)?);
    let agent = lab.agent.clone();

    let ours = fresh(paths::target().join(format!("guest-{guest:?}")))?;
    let files = ours.join("files");
    let unit = paths::root().join("deploy/systemd/hookwatch.service");
    let generator = paths::root().join("deploy/systemd/hookwatch-generator");
    let init = paths::root().join("tests/guest/init");
    for (from, to) in [
        (&agent, "usr/bin/hookwatch"),
        (&lab.program, "usr/bin/lab"),
        (&lab.scenarios, "usr/bin/scenarios"),
        (&lab.guest, "usr/bin/guest"),
        (&lab.go.stand_in, "usr/bin/go-standin"),
        (&unit, "etc/systemd/system/hookwatch.service"),
        (&generator, "usr/lib/systemd/system-generators/hookwatch"),
        (&init, "init"),
    ] {
        put(&files.join(to), std::fs::read(from)?, 0o755)?;
    }
    let (extra, initramfs) = (ours.join("extra.cpio"), ours.join("initramfs"));
    archive(&files, &extra)?;
    std::fs::write(&initramfs, [std::fs::read(system.join("system.cpio"))?, std::fs::read(extra)?].concat())?;

    // The second boot has no IPv6, and systemd as its first process.
    let boots = if filter.is_empty() {
        vec![String::new(), "ipv6.disable=1 with_systemd=1".into()]
    } else {
        vec![format!("filter={}", filter.join(","))]
    };
    for options in boots {
        step(&format!("Booting {guest:?} {options}"));
        // With no source of randomness, a program that waits for /dev/random would wait for ever.
        let (machine, console): (&[&str], _) = if is_arm {
            (&["-M", "virt", "-cpu", "cortex-a72"], "ttyAMA0")
        } else {
            (&["-cpu", "qemu64,+rdrand"], "ttyS0")
        };
        let mut qemu = Command::new("timeout");
        qemu.args([
            "--foreground",
            &size.seconds.to_string(),
            emulator.0,
            "-accel",
            "tcg",
            "-smp",
            &size.processors.to_string(),
            "-m",
            "2048",
            "-nic",
            "none",
            "-nographic",
            "-no-reboot",
            "-monitor",
            "none",
        ])
        .args(machine);
        qemu.arg("-kernel").arg(system.join("vmlinuz")).arg("-initrd").arg(&initramfs);
        qemu.args(["-append", &format!("console={console} {KERNEL_OPTIONS} {options}")]);
        let mut child = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().context("no console")?).split(b'\n').map_while(Result::ok);
        let lines = lines
            .map(|line| String::from_utf8_lossy(&line).replace(char::is_control, ""))
            .inspect(|line| println!("{line}"));
        let lines: Vec<_> = lines.collect();
        let passed = lines.iter().any(|line| line.ends_with("guest: all passed"));
        let has_ended_well = child.wait()?.success();
        if let Some(complaint) = kernel_complaint(&lines) {
            bail!("the kernel of {guest:?} complained: {complaint}");
        }
        ensure!(has_ended_well && passed, "the scenarios failed in {guest:?}");
        ensure!(tests_passed(&lines) > 0, "no scenario matches {}", filter.join(" or "));
    }
    Ok(())
}

/// The first sign on the console of a warning or a taint. The guest prints its taint flags as it ends.
fn kernel_complaint(console: &[String]) -> Option<&String> {
    let is_a_taint = |line: &str| line.split_once("guest: tainted ").is_some_and(|(_, flags)| flags != "0");
    console.iter().find(|line| is_a_taint(line) || KERNEL_COMPLAINTS.iter().any(|start| line.contains(start)))
}

fn tests_passed(console: &[String]) -> u32 {
    let count = |line: &String| line.split_once("test result: ok. ")?.1.split(' ').next()?.parse::<u32>().ok();
    console.iter().filter_map(count).sum()
}

/// A folder with a guest's `vmlinuz` and `system.cpio`, made once from Debian's packages.
fn system(guest: Guest) -> Result<PathBuf> {
    let contents = sha256([USER_SPACE.concat(), MODULES.concat()].concat().as_bytes());
    let folder = paths::cache().join(format!("guest-{guest:?}-{}", &contents[..8]));
    if folder.join("system.cpio").exists() {
        return Ok(folder);
    }
    step(&format!("Fetching the guest {guest:?}"));
    let work = fresh(folder.join("work"))?;
    let (tree, kernel) = (fresh(work.join("tree"))?, fresh(work.join("kernel"))?);
    for name in ["bin", "sbin", "lib", "lib64"] {
        std::fs::create_dir_all(tree.join("usr").join(name))?;
        std::os::unix::fs::symlink(format!("usr/{name}"), tree.join(name))?;
    }
    let apt = Apt::new(work.join("apt"), "bookworm", guest.arch().name())?;
    apt.command("apt-get")
        .args(["install", "-qq", "--download-only", "--no-install-recommends"])
        .args(USER_SPACE)
        .run()?;
    for package in std::fs::read_dir(apt.0.join("archives"))?
        .flatten()
        .filter(|entry| entry.path().is_file() && entry.file_name() != "lock")
    {
        let unpack = r#"dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink --exclude=./usr/share --exclude='*perl*' --exclude='*gconv*' -C "$1""#;
        Command::new("sh").args(["-c", unpack]).arg(package.path()).arg(&tree).run()?;
    }

    let (release, version) = guest.kernel();
    let apt =
        if release == "bookworm" { apt } else { Apt::new(work.join("apt-kernel"), release, guest.arch().name())? };
    let found = apt
        .command("apt-cache")
        .args(["search", "-n", &format!("^linux-image-{version}-{}$", guest.arch().name())])
        .read()?;
    let package = found
        .lines()
        .filter_map(|line| line.split(' ').next())
        .max_by_key(|name| (name.len(), *name))
        .context("Debian no longer has this kernel")?;
    apt.command("apt-get").current_dir(&kernel).args(["download", "-qq", package]).run()?;
    let (name, modules) =
        (package.trim_start_matches("linux-image-"), MODULES.map(|module| format!("kernel/{module}*")).join(" "));
    let script = format!(
        r#"dpkg-deb -x ./*.deb .; cp boot/vmlinuz-* "$0/vmlinuz"; mkdir -p "$1/lib/modules/{name}"; cd lib/modules/{name} 2>/dev/null || cd usr/lib/modules/{name}
           for part in modules.* {modules}; do [ ! -e "$part" ] || cp -r --parents "$part" "$1/lib/modules/{name}"; done; depmod -b "$1" {name}"#
    );
    let path = std::env::join_paths(crate::shell::search_path())?;
    Command::new("sh").env("PATH", path).current_dir(&kernel).args(["-ec", &script]).args([&folder, &tree]).run()?;
    archive(&tree, &work.join("system.cpio"))?;
    std::fs::rename(work.join("system.cpio"), folder.join("system.cpio"))?;
    std::fs::remove_dir_all(work)?;
    Ok(folder)
}

fn archive(folder: &Path, to: &Path) -> Result<()> {
    Command::new("sh")
        .current_dir(folder)
        .args(["-c", r#"find . | cpio -o --quiet -H newc -R 0:0 > "$0""#])
        .arg(to)
        .run()
}

/// apt with a state of its own, for another release or architecture. It installs nothing.
struct Apt(PathBuf, &'static str);

impl Apt {
    fn new(folder: PathBuf, release: &str, arch: &'static str) -> Result<Self> {
        // The mirrors that this host uses for Debian 12 have the other releases too.
        let targets = Command::new("apt-get")
            .args(["indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)"])
            .read()?;
        let wanted = |line: &&str| {
            line.ends_with(" bookworm") || (release == "bookworm" && line.ends_with(" bookworm-security"))
        };
        let sources: std::collections::BTreeSet<_> = targets
            .lines()
            .filter(wanted)
            .map(|line| format!("deb {} main\n", line.replace("bookworm", release)))
            .collect();
        ensure!(
            !sources.is_empty(),
            "the guests are made from Debian's packages, so this needs a Debian 12 host or container"
        );
        put(&folder.join("sources.list"), String::from_iter(sources), 0o644)?;
        std::fs::write(folder.join("status"), "")?;
        ["lists/partial", "archives/partial"].iter().try_for_each(|path| std::fs::create_dir_all(folder.join(path)))?;
        let apt = Self(folder, arch);
        apt.command("apt-get").args(["update", "-qq"]).run()?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let (mut command, folder, arch) = (Command::new(program), self.0.display(), self.1);
        let paths = [
            ("Dir::Etc::sourcelist", "sources.list"),
            ("Dir::Etc::sourceparts", "none"),
            ("Dir::State::lists", "lists"),
            ("Dir::State::status", "status"),
            ("Dir::Cache", ""),
        ];
        command.args(paths.map(|(option, path)| format!("-o{option}={folder}/{path}")));
        command
            .args([format!("-oAPT::Architecture={arch}"), format!("-oAPT::Architectures={arch}")])
            .args(["-oDebug::NoLocking=1", "-oAPT::Sandbox::User=root"]);
        command
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_warning_or_a_taint_fails_a_run_whose_tests_pass() {
        let complaint = |line: &str| super::kernel_complaint(&[line.into(), "guest: all passed".into()]).is_some();
        assert!(complaint("test kernel::it ... [   31.5] WARNING: CPU: 0 PID: 99 at kernel/bpf/verifier.c:10152"));
        assert!(complaint("guest: tainted 512"));
        assert!(!complaint("guest: tainted 0"));
    }

    #[test]
    fn a_run_of_no_tests_counts_as_none() {
        let result = |count| format!("test result: ok. {count} passed; 0 failed");
        assert_eq!(super::tests_passed(&[result(0), result(0), "guest: all passed".into()]), 0);
        assert_eq!(super::tests_passed(&[result(17), result(0), result(3)]), 20);
    }
}
