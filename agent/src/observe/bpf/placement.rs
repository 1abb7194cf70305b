//! Where the BPF programs go.
//!
//! Each watched process gets hooks on its own part of the cgroup tree, and never on the root. The
//! host-wide programs stand in wherever hooks cannot do the job.
//!
//! - The root is avoided for Cilium's sake. With its socket load balancer off, version 1.18 detaches all that it finds
//!   there, fails on a link and does not start. Older versions attach there without flags, which any link would refuse.
//! - A static pod's container gets a new cgroup at each restart, so the hooks go on its parent and wait there for the new
//!   process. Under a shared parent such as `system.slice`, they go on the process's own cgroup.
//! - A hook hides a program of the same kind that is attached higher up without `BPF_F_ALLOW_MULTI`. Ours step aside
//!   for as long as there is one.
//! - The host-wide programs see `connect()` by fentry, else by a kprobe. A kernel with neither leaves only the
//!   `sys_enter` tracepoint, which slows every system call on the host.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    fs::File,
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    btf::Layout,
    programs::{Links, Programs},
    syscall,
};
use crate::{
    model::{Moment, Pid},
    observe::cgroup::{self, Hierarchy},
};

/// The kernel does not announce a neighbour's program, and ours hide it until they step aside.
const LOOK_FOR_NEIGHBOURS: Duration = Duration::from_millis(100);
const RETRY_REFUSED: Duration = Duration::from_secs(60);
/// Hooks wait this long for a restart. The kubelet backs off for five minutes at most.
const KEEP_UNUSED: Duration = Duration::from_secs(600);
const MOST_UNUSED: usize = 8;
/// How long the host-wide programs look for a security module's next refusal.
const WATCH_REFUSALS: Duration = Duration::from_secs(300);

/// Why a process has no hooks.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Obstacle {
    NoHierarchy,
    InRoot,
    /// Before Linux 5.15, sockets then count as the root cgroup's.
    V1Networking,
    /// A hook of ours would be refused, or would keep this other program from running.
    Neighbour {
        hook: &'static str,
        cgroup: PathBuf,
    },
    Refused(String),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoHierarchy => f.write_str("the root of the cgroup v2 hierarchy is out of reach"),
            Self::InRoot => f.write_str("the process has no cgroup of its own"),
            Self::V1Networking => {
                f.write_str("this kernel skips cgroup hooks for a process in a net_cls or net_prio cgroup")
            }
            Self::Neighbour { hook, cgroup } => {
                write!(f, "another program holds the {hook} hook of cgroup /{} and does not share it", cgroup.display())
            }
            Self::Refused(why) => write!(f, "the kernel refused a cgroup hook ({why})"),
        }
    }
}

/// A cgroup that has the hooks, or should have.
struct Site {
    /// The cgroup itself, then each one above it.
    lineage: Vec<(PathBuf, File)>,
    hooks: Result<Links, Obstacle>,
    next_try: Moment,
    unused_since: Option<Moment>,
}

impl Site {
    fn open(hierarchy: &Hierarchy, cgroup: &Path) -> std::io::Result<Self> {
        let lineage = cgroup.ancestors().map(|path| Ok((path.to_owned(), hierarchy.open(path)?)));
        Ok(Self {
            lineage: lineage.collect::<std::io::Result<_>>()?,
            hooks: Err(Obstacle::Refused("not tried".into())),
            next_try: Moment::default(),
            unused_since: None,
        })
    }

    fn neighbour(&self) -> Option<Obstacle> {
        self.lineage.iter().find_map(|(path, directory)| {
            let hook = syscall::exclusive_hook(directory.as_fd())?;
            Some(Obstacle::Neighbour { hook, cgroup: path.clone() })
        })
    }

    /// Returns the hooks that must make way for a neighbour, still attached.
    fn review(&mut self, programs: &mut Programs, now: Moment) -> Option<Links> {
        if let Some(neighbour) = self.neighbour() {
            return std::mem::replace(&mut self.hooks, Err(neighbour)).ok();
        }
        if self.hooks.is_err() && now >= self.next_try {
            self.hooks = programs.hook(&self.lineage[0].1).map_err(|error| {
                self.next_try = now + RETRY_REFUSED;
                Obstacle::Refused(error.root_cause().to_string())
            });
        }
        None
    }
}

pub struct Placement {
    pub(super) programs: Programs,
    hierarchy: Option<Hierarchy>,
    /// Whether a socket keeps its cgroup v2 beside a class or priority from version 1.
    sockets_keep_cgroup: bool,
    sites: BTreeMap<PathBuf, Site>,
    /// Each watched process's site.
    processes: BTreeMap<Pid, Result<PathBuf, Obstacle>>,
    /// While they are wanted: their links and how they see `connect()`, or why they were refused.
    host_wide: Option<Result<(Links, &'static str), String>>,
    /// Processes that were seen to start, and have closed no unused socket yet.
    starting: BTreeSet<Pid>,
    refusals_watched_until: Moment,
    reviewed: Moment,
}

impl Placement {
    pub fn new(programs: Programs, layout: &Layout) -> Self {
        Self {
            programs,
            hierarchy: Hierarchy::find(),
            sockets_keep_cgroup: layout.sockets_keep_cgroup,
            sites: BTreeMap::new(),
            processes: BTreeMap::new(),
            host_wide: None,
            starting: BTreeSet::new(),
            refusals_watched_until: Moment::default(),
            reviewed: Moment::default(),
        }
    }

    /// Sees to it that a process's connections are seen from now on.
    pub fn cover(&mut self, pid: Pid, now: Moment) {
        let site = self.site_of(pid);
        self.processes.insert(pid, site);
        self.review(now);
    }

    pub fn moved(&mut self, pid: Pid, now: Moment) {
        if self.processes.contains_key(&pid) {
            self.cover(pid, now);
        }
    }

    pub fn forget(&mut self, pid: Pid, now: Moment) {
        self.starting.remove(&pid);
        if self.processes.remove(&pid).is_some() {
            self.review(now);
        }
    }

    /// Go closes one unused socket at its start, to learn whether the host has IPv4.
    pub fn starting(&mut self, pid: Pid) {
        self.starting.insert(pid);
    }

    /// A security module may be refusing `connect()`, which happens before any cgroup hook runs.
    pub fn unused_socket(&mut self, pid: Pid, now: Moment) {
        if self.starting.remove(&pid) {
            return;
        }
        self.refusals_watched_until = now + WATCH_REFUSALS;
        if self.host_wide.is_none() {
            self.review(now);
        }
    }

    fn site_of(&mut self, pid: Pid) -> Result<PathBuf, Obstacle> {
        let hierarchy = self.hierarchy.as_ref().ok_or(Obstacle::NoHierarchy)?;
        let cgroup = hierarchy.cgroup_of(pid).ok_or(Obstacle::NoHierarchy)?;
        if cgroup.as_os_str().is_empty() {
            return Err(Obstacle::InRoot);
        }
        if !self.sockets_keep_cgroup && cgroup::uses_v1_networking(pid) {
            return Err(Obstacle::V1Networking);
        }
        // systemd removes a unit's cgroup at a restart, and makes a new one with the same name.
        self.sites.retain(|_, site| cgroup::exists(&site.lineage[0].1));
        if let Some(above) = cgroup.ancestors().take(2).find(|path| self.sites.contains_key(*path)) {
            return Ok(above.to_owned());
        }
        let path = hierarchy.hook_site(&cgroup);
        let site = Site::open(hierarchy, &path).map_err(|error| Obstacle::Refused(error.to_string()))?;
        self.sites.insert(path.clone(), site);
        Ok(path)
    }

    /// When [`Self::review`] is next due.
    pub fn deadline(&self) -> Option<Moment> {
        (!self.sites.is_empty()).then(|| self.reviewed + LOOK_FOR_NEIGHBOURS)
    }

    /// Attaches what is now wanted, and only then detaches what is not.
    pub fn review(&mut self, now: Moment) {
        self.reviewed = now;
        self.drop_unused_sites(now);
        let displaced: Vec<_> =
            self.sites.values_mut().filter_map(|site| site.review(&mut self.programs, now)).collect();
        // With no process watched, nothing says in which cgroup the first will appear.
        let wanted =
            self.processes.is_empty() || self.obstacles().next().is_some() || now < self.refusals_watched_until;
        if !wanted {
            self.host_wide = None;
        } else if self.host_wide.is_none() {
            self.host_wide = Some(self.programs.attach_host_wide().map_err(|error| error.root_cause().to_string()));
        }
        drop(displaced);
    }

    fn drop_unused_sites(&mut self, now: Moment) {
        let mut unused = 0;
        self.sites.retain(|path, site| {
            if self.processes.values().any(|own| own.as_ref() == Ok(path)) {
                site.unused_since = None;
                return true;
            }
            unused += 1;
            unused <= MOST_UNUSED && now.since(*site.unused_since.get_or_insert(now)) < KEEP_UNUSED
        });
    }

    fn obstacles(&self) -> impl Iterator<Item = &Obstacle> {
        self.processes.values().filter_map(|site| match site {
            Ok(path) => self.sites.get(path)?.hooks.as_ref().err(),
            Err(obstacle) => Some(obstacle),
        })
    }

    /// Where the BPF programs are attached now.
    pub fn attached(&self) -> Vec<String> {
        let hooked = self.sites.iter().filter(|(_, site)| site.hooks.is_ok());
        let host_wide = self.host_wide.iter().flatten().map(|(_, way)| format!("host-wide, with {way} for connect()"));
        hooked.map(|(path, _)| format!("cgroup /{}", path.display())).chain(host_wide).collect()
    }

    /// What is not as it should be.
    pub fn limits(&self) -> Vec<String> {
        let refused = self.host_wide.as_ref().and_then(|probes| probes.as_ref().err());
        // In the root cgroup, hooks would run for every process just as the host-wide programs do.
        let notable = self.obstacles().filter(|obstacle| refused.is_some() || **obstacle != Obstacle::InRoot);
        let mut limits = BTreeSet::from_iter(notable.map(|obstacle| match refused {
            None => format!("No cgroup hooks, since {obstacle}. Host-wide probes stand in, and run for every connection on this host"),
            Some(_) => format!("No cgroup hooks, since {obstacle}. New connections are not seen"),
        }));
        limits.extend(refused.map(|why| {
            format!("The kernel refused the host-wide probes ({why}), so a security module's refusal of connect() is not seen")
        }));
        limits.into_iter().collect()
    }
}
