//! The programs that the lab runs: from `PATH`, else from conda-forge, else from their makers.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    arch::Arch,
    download::Release,
    paths,
    shell::{Run, as_root, fresh, search_path, step},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Needs {
    Lab,
    Tests,
    Benchmarks,
}

const KUBERNETES: &str = "1.34.3";
/// The oldest that conda-forge has from 1.26 on.
const OLDEST_KUBERNETES: &str = "1.29.4";

const CONTAINER_RUNTIME: [&str; 3] = ["containerd", "containerd-shim-runc-v2", "ctr"];
const ALERTMANAGER: &str = "prometheus-alertmanager";

/// On this machine, or else in the cache.
pub fn find(program: &str) -> Option<PathBuf> {
    let folders = search_path().into_iter().chain([paths::fetched_programs()]);
    folders.map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// It is fetched if it is in neither place.
pub fn program(name: &str) -> Result<PathBuf> {
    if find(name).is_none() {
        std::fs::create_dir_all(paths::fetched_programs())?;
        fetch(name)?;
    }
    find(name).with_context(|| format!("{name} is missing after it was fetched"))
}

/// The programs from the cache that a task may run.
fn programs(needs: Needs) -> Vec<&'static str> {
    let mut programs = vec!["etcd", "kube-apiserver", "kube-controller-manager", "kube-proxy", "kubectl"];
    if needs == Needs::Tests {
        programs.extend(CONTAINER_RUNTIME);
        programs.extend([
            "squid",
            ALERTMANAGER,
            "kube-apiserver-oldest",
            "kube-proxy-oldest",
            "kube-scheduler",
            "kubelet",
            "helm",
            "prometheus",
            "promtool",
            "opa",
            "kubectl-krew",
        ]);
    }
    programs
}

/// Installs or fetches all that is needed, and returns a folder with links to those programs alone.
///
/// The lab gets that folder and not the cache. So a task that runs a program which it has not asked for fails on
/// every machine, and not only on one where no other task has fetched it.
pub fn provide(needs: Needs) -> Result<PathBuf> {
    let mut system = vec![
        ("ip", "iproute2"),
        ("nft", "nftables"),
        ("iptables", "iptables"),
        ("conntrack", "conntrack"),
        ("setpriv", "util-linux"),
        ("python3", "python3"),
    ];
    std::fs::create_dir_all(paths::fetched_programs())?;
    match needs {
        Needs::Lab => {}
        Needs::Tests => {
            system.extend([
                ("runc", "runc"),
                ("openssl", "openssl"),
                ("dpkg-deb", "dpkg"),
                ("script", "bsdutils"),
                ("tmux", "tmux"),
                ("jq", "jq"),
                ("qemu-x86_64", "qemu-user"),
            ]);
            provide_container_runtime()?;
            provide_squid()?;
            provide_alertmanager()?;
        }
        Needs::Benchmarks => system.extend([("tcpstates", "libbpf-tools"), ("bpftrace", "bpftrace")]),
    }
    install_packages(&system)?;

    let folder = fresh(paths::target().join(format!("programs-for-{needs:?}")))?;
    for name in programs(needs) {
        std::os::unix::fs::symlink(program(name)?, folder.join(name))?;
    }
    Ok(folder)
}

/// Installing containerd would start it on the host, so it is only unpacked.
fn provide_container_runtime() -> Result<()> {
    let containerd = from_debian("containerd")?.join("bin");
    for program in CONTAINER_RUNTIME.into_iter().filter(|program| find(program).is_none()) {
        std::os::unix::fs::symlink(containerd.join(program), paths::fetched_programs().join(program))?;
    }
    install_packages(&[("/usr/lib/cni/ptp", "containernetworking-plugins")])
}

/// The same goes for squid, whose libraries are installed.
fn provide_squid() -> Result<()> {
    if find("squid").is_some() {
        return Ok(());
    }
    let libraries = ["libecap3", "libltdl7", "libgnutls30", "libgssapi-krb5-2", "libnetfilter-conntrack3"];
    // Each package has this file, and no program.
    let notices = libraries.map(|package| format!("/usr/share/doc/{package}/copyright"));
    install_packages(&Vec::from_iter(notices.iter().map(String::as_str).zip(libraries)))?;
    Ok(std::os::unix::fs::symlink(from_debian("squid")?.join("sbin/squid"), paths::fetched_programs().join("squid"))?)
}

fn provide_alertmanager() -> Result<()> {
    if find(ALERTMANAGER).is_none() {
        let program = from_debian(ALERTMANAGER)?.join("bin").join(ALERTMANAGER);
        std::os::unix::fs::symlink(program, paths::fetched_programs().join(ALERTMANAGER))?;
    }
    Ok(())
}

pub fn static_busybox() -> Result<PathBuf> {
    Ok(from_debian("busybox-static")?.join("../bin/busybox"))
}

fn from_debian(package: &str) -> Result<PathBuf> {
    unpack_from_debian(package)
        .with_context(|| format!("the real cluster takes {package} from apt, so it needs Debian or Ubuntu"))?
}

/// Takes pairs of a program and the Debian package that has it.
pub fn install_packages(wanted: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<_> =
        wanted.iter().filter(|(program, _)| find(program).is_none()).map(|(_, package)| *package).collect();
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(
        find("apt-get").is_some(),
        "install these with your package manager (Debian's names): {}",
        missing.join(" ")
    );
    // Two tasks may run at once, and apt's update does not wait for its own lock.
    std::fs::create_dir_all(paths::cache())?;
    let turn = std::fs::File::create(paths::cache().join("apt.lock"))?;
    turn.lock()?;
    step(&format!("Installing {}", missing.join(", ")));
    as_root("apt-get", &[])?.args(["update", "-qq"]).run()?;
    as_root("apt-get", &[])?
        .args(["install", "-qq", "--no-install-recommends", "-oDPkg::Lock::Timeout=300"])
        .args(missing)
        .run()
}

fn fetch(program: &str) -> Result<()> {
    step(&format!("Fetching {program}"));
    let link = paths::fetched_programs().join(program);
    let _ = std::fs::remove_file(&link);
    let (program, kubernetes) =
        program.strip_suffix("-oldest").map_or((program, KUBERNETES), |program| (program, OLDEST_KUBERNETES));
    let (package, release) = origin(program, kubernetes);
    // conda-forge's prometheus comes without promtool.
    let folder = if program == "promtool" { unpack_from_debian("prometheus") } else { conda(&package, &[]) };
    match folder.transpose()?.map(|folder| folder.join("bin").join(program)).filter(|file| file.exists()) {
        Some(file) => Ok(std::os::unix::fs::symlink(file, link)?),
        None => release.install(&link),
    }
}

/// Unpacks a package in the cache: installing it would start its service. `None` without apt.
fn unpack_from_debian(package: &str) -> Option<Result<PathBuf>> {
    find("apt-get")?;
    let unpack = || {
        let folder = paths::cache().join(format!("debian-{package}"));
        if folder.join("complete").exists() {
            return Ok(folder.join("usr"));
        }
        let folder = fresh(folder)?;
        let script = format!("apt-get download -qq {package}; dpkg-deb -x ./*.deb .; touch complete");
        let download = || Command::new("sh").current_dir(&folder).args(["-ec", &script]).run();
        download().or_else(|_| as_root("apt-get", &[])?.args(["update", "-qq"]).run().and_then(|()| download()))?;
        Ok(folder.join("usr"))
    };
    Some(unpack())
}

/// Installs a conda-forge package in the cache, once. `None` where there is no client.
pub fn conda(package: &str, flags: &[&str]) -> Option<Result<PathBuf>> {
    let folder = paths::cache().join(package.replace('=', "-"));
    let client = ["micromamba", "mamba", "conda"].into_iter().find_map(find)?;
    let install = |folder: &Path| {
        if !folder.join("complete").exists() {
            let _ = std::fs::remove_dir_all(folder);
            Command::new(client)
                .args(["create", "-qy", "--override-channels", "-c", "conda-forge", "-p"])
                .arg(folder)
                .args(flags)
                .arg(package)
                .run()?;
            std::fs::write(folder.join("complete"), "")?;
        }
        anyhow::Ok(())
    };
    Some(install(&folder).with_context(|| format!("cannot install {package}")).map(|()| folder))
}

/// A program's conda-forge package, and its makers' release.
fn origin(program: &str, kubernetes: &str) -> (String, Release) {
    let arch = Arch::HOST.name();
    let archive = |site: &str, name: String, folder: Option<String>, sums: &str| Release {
        url: format!("{site}/{name}.tar.gz"),
        checksums: format!("{site}/{}", sums.replace('*', &name)),
        member: Some(format!("{}/{program}", folder.unwrap_or(name))),
    };
    match program {
        "etcd" => (
            "etcd".into(),
            archive(
                "https://github.com/etcd-io/etcd/releases/download/v3.5.21",
                format!("etcd-v3.5.21-linux-{arch}"),
                None,
                "SHA256SUMS",
            ),
        ),
        "cargo-deny" => {
            let name = format!("cargo-deny-0.19.0-{}-unknown-linux-musl", Arch::HOST.machine());
            let site = "https://github.com/EmbarkStudios/cargo-deny/releases/download/0.19.0";
            ("cargo-deny=0.19".into(), archive(site, name, None, "*.tar.gz.sha256"))
        }
        "syft" => {
            let start = "https://github.com/anchore/syft/releases/download/v1.44.0/syft_1.44.0";
            let (url, checksums) = (format!("{start}_linux_{arch}.tar.gz"), format!("{start}_checksums.txt"));
            ("syft=1".into(), Release { url, checksums, member: Some("syft".into()) })
        }
        "helm" => (
            "kubernetes-helm=4".into(),
            archive(
                "https://get.helm.sh",
                format!("helm-v4.0.0-linux-{arch}"),
                Some(format!("linux-{arch}")),
                "*.tar.gz.sha256sum",
            ),
        ),
        "kubectl-krew" => {
            let name = format!("krew-linux_{arch}");
            let url = format!("https://github.com/kubernetes-sigs/krew/releases/download/v0.4.5/{name}.tar.gz");
            (program.into(), Release { checksums: format!("{url}.sha256"), url, member: Some(format!("./{name}")) })
        }
        "opa" => {
            let url =
                format!("https://github.com/open-policy-agent/opa/releases/download/v1.17.0/opa_linux_{arch}_static");
            ("opa".into(), Release { checksums: format!("{url}.sha256"), url, member: None })
        }
        "prometheus" | "promtool" => {
            let site = "https://github.com/prometheus/prometheus/releases/download/v2.53.4";
            ("prometheus".into(), archive(site, format!("prometheus-2.53.4.linux-{arch}"), None, "sha256sums.txt"))
        }
        _ => {
            let part = match program {
                "kubectl" => "client",
                "kube-proxy" | "kubelet" => "node",
                _ => "server",
            };
            let url = format!("https://dl.k8s.io/release/v{kubernetes}/bin/linux/{arch}/{program}");
            (
                format!("kubernetes-{part}={kubernetes}"),
                Release { checksums: format!("{url}.sha256"), url, member: None },
            )
        }
    }
}
