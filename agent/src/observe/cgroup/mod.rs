//! The cgroup v2 hierarchy: finding a process in it, and the cgroup that its hooks belong on.

mod mount;

use std::{
    collections::VecDeque,
    fs::File,
    os::fd::{AsRawFd, OwnedFd},
    path::{Component, Path, PathBuf},
};

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

use crate::model::Pid;

/// Bounds the search for a cgroup that the agent's namespace gives no full path for.
const MOST_SEARCHED: usize = 20_000;

/// The whole hierarchy. Paths in it are relative to its root, whose own path is empty.
pub struct Hierarchy {
    root: PathBuf,
    /// A mount of the agent's own, which `root` then leads to.
    _mount: Option<OwnedFd>,
}

impl Hierarchy {
    /// `None` where only a part of it is mounted, as in a container, or none.
    pub fn find() -> Option<Self> {
        let mounts = ["", "/host", "/proc/1/root"]
            .into_iter()
            .flat_map(|prefix| ["", "/unified"].map(|end| PathBuf::from(format!("{prefix}/sys/fs/cgroup{end}"))));
        // Every cgroup but the root has `cgroup.events`.
        let is_root = |it: &Self| {
            statfs(&it.root).is_ok_and(|it| it.filesystem_type() == CGROUP2_SUPER_MAGIC)
                && !it.root.join("cgroup.events").exists()
        };
        let own = || {
            mount::privately()
                .map(|fd| Self { root: format!("/proc/self/fd/{}", fd.as_raw_fd()).into(), _mount: Some(fd) })
        };
        mounts.map(|root| Self { root, _mount: None }).find(is_root).or_else(|| own().filter(is_root))
    }

    pub fn open(&self, cgroup: &Path) -> std::io::Result<File> {
        File::open(self.root.join(cgroup))
    }

    pub fn cgroup_of(&self, pid: Pid) -> Option<PathBuf> {
        // The kernel gives the path from the root of the reader's cgroup namespace, which in a pod
        // may be anywhere. So it is known only from its last `..` on.
        let listed = memberships(pid).into_iter().find(|(controllers, _)| controllers.is_empty())?.1;
        let end: PathBuf = listed.components().filter(|part| matches!(part, Component::Normal(_))).collect();
        let mut starts = VecDeque::from([PathBuf::new()]);
        for _ in 0..MOST_SEARCHED {
            let start = starts.pop_front()?;
            let cgroup: PathBuf = start.components().chain(end.components()).collect();
            if self.members(&cgroup).contains(&pid) {
                return Some(cgroup);
            }
            starts.extend(self.children(&start));
        }
        None
    }

    pub fn members(&self, cgroup: &Path) -> Vec<Pid> {
        self.read(cgroup, "cgroup.procs").lines().filter_map(|line| line.parse().ok().map(Pid)).collect()
    }

    /// A container gets a new cgroup at each restart, so hooks on its parent are there before it
    /// is. But a parent that is shared with other services would make them pay.
    pub fn hook_site(&self, cgroup: &Path) -> PathBuf {
        let is_in_use = |other: &PathBuf| other != cgroup && self.read(other, "cgroup.events").contains("populated 1");
        let is_its_own = |parent: &&Path| {
            parent.file_name().is_some_and(|name| {
                is_pod(&name.to_string_lossy()) || !self.children(parent).any(|other| is_in_use(&other))
            })
        };
        cgroup.parent().filter(is_its_own).unwrap_or(cgroup).to_owned()
    }

    fn children(&self, cgroup: &Path) -> impl Iterator<Item = PathBuf> + use<> {
        let (entries, cgroup) = (std::fs::read_dir(self.root.join(cgroup)), cgroup.to_owned());
        let folders = entries.into_iter().flatten().flatten().filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
        folders.map(move |entry| cgroup.join(entry.file_name()))
    }

    fn read(&self, cgroup: &Path, file: &str) -> String {
        std::fs::read_to_string(self.root.join(cgroup).join(file)).unwrap_or_default()
    }
}

/// Whether an open cgroup has not been removed.
pub fn exists(cgroup: &File) -> bool {
    nix::sys::stat::fstatat(cgroup, "cgroup.procs", nix::fcntl::AtFlags::empty()).is_ok()
}

/// The kubelet calls it `podUID` or, under systemd, `kubepods-QOS-podUID.slice`.
fn is_pod(name: &str) -> bool {
    let uid = name.trim_end_matches(".slice").rsplit_once("pod").map_or("", |(_, uid)| uid);
    uid.len() >= 32 && uid.chars().all(|c| c.is_ascii_hexdigit() || c == '-' || c == '_')
}

/// The name of the cgroup of the pod that a process is in, in either version's hierarchy.
pub fn pod_of(pid: Pid) -> Option<String> {
    let innermost_pod = |(_, path): (String, PathBuf)| {
        path.iter().rev().map(|name| name.to_string_lossy().into_owned()).find(|name| is_pod(name))
    };
    memberships(pid).into_iter().find_map(innermost_pod)
}

/// Whether a process is in a cgroup of version 1's `net_cls` or `net_prio`.
pub fn uses_v1_networking(pid: Pid) -> bool {
    memberships(pid).iter().any(|(controllers, path)| controllers.contains("net_") && path != Path::new("/"))
}

/// The process's cgroup in each hierarchy. Version 2 is the one that lists no controllers.
fn memberships(pid: Pid) -> Vec<(String, PathBuf)> {
    let bytes = std::fs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let membership = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        Some((controllers.to_owned(), PathBuf::from(path)))
    };
    String::from_utf8_lossy(&bytes).lines().filter_map(membership).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hooks_go_on_a_pod_or_an_unshared_parent_and_never_on_the_root() {
        let folder = tempfile::tempdir().unwrap();
        let pod = "kubepods/burstable/pod0123456789abcdef0123456789abcdef";
        let slice = "kubepods.slice/kubepods-burstable-pod01234567_89ab_cdef_0123_456789abcdef.slice";
        let table = [
            (format!("{pod}/apiserver"), pod),
            (format!("{pod}/pause"), pod),
            (format!("{slice}/apiserver.scope"), slice),
            (format!("{slice}/pause.scope"), slice),
            ("system.slice/k3s.service".into(), "system.slice/k3s.service"),
            ("system.slice/ssh.service".into(), "system.slice/ssh.service"),
            ("podruntime/kubelet".into(), "podruntime/kubelet"),
            ("podruntime/etcd".into(), "podruntime/etcd"),
            ("apiserver/run-7".into(), "apiserver"),
            ("alone".into(), "alone"),
        ];
        for (cgroup, _) in &table {
            std::fs::create_dir_all(folder.path().join(cgroup)).unwrap();
            std::fs::write(folder.path().join(cgroup).join("cgroup.events"), "populated 1\n").unwrap();
        }
        let hierarchy = Hierarchy { root: folder.path().into(), _mount: None };
        for (cgroup, site) in &table {
            assert_eq!(hierarchy.hook_site(cgroup.as_ref()), Path::new(site));
        }
    }
}
