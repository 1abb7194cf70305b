//! Netlink sockets in each network namespace that holds a watched process.

mod conntrack;
pub mod netlink;
pub mod routing;

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io,
    net::{IpAddr, SocketAddr},
    os::{fd::BorrowedFd, unix::fs::MetadataExt},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use nix::sched::{CloneFlags, setns};

use self::netlink::Channel;
use crate::model::{Change, Interfaces, Netns, Network, Pid, Route, Tracking, Usage};

/// Datagrams read in one turn, so that a routing daemon's burst cannot delay a verdict.
const CHANGES_PER_TURN: usize = 256;

struct Namespace {
    routing: Channel,
    changes: Channel,
    conntrack: Option<Channel>,
    routes: HashMap<SocketAddr, Route>,
    interfaces: Option<Arc<Interfaces>>,
}

impl Namespace {
    /// A socket belongs for good to the namespace of the thread that opened it.
    fn open() -> io::Result<Self> {
        Ok(Self {
            routing: Channel::open(NETLINK_ROUTE, &[])?,
            changes: Channel::open(NETLINK_ROUTE, routing::GROUPS)?,
            conntrack: Channel::open(NETLINK_NETFILTER, &[]).ok(),
            routes: HashMap::new(),
            interfaces: None,
        })
    }
}

pub struct Networks {
    pub home: Netns,
    open: BTreeMap<Netns, Namespace>,
}

pub fn netns_of(process: &str) -> io::Result<Netns> {
    Ok(Netns(std::fs::metadata(format!("/proc/{process}/ns/net"))?.ino() as u32))
}

/// Moves the calling thread to a process's network namespace.
pub fn enter(pid: Pid) -> Result<()> {
    let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
    setns(namespace, CloneFlags::CLONE_NEWNET).context("entering another network namespace needs CAP_SYS_ADMIN")
}

impl Networks {
    pub fn new() -> Result<Self> {
        let home = netns_of("thread-self").context("cannot read /proc")?;
        Ok(Self { home, open: [(home, Namespace::open().context("cannot open a netlink socket")?)].into() })
    }

    pub fn join(&mut self, netns: Netns, pid: Pid) -> Result<()> {
        if let std::collections::btree_map::Entry::Vacant(place) = self.open.entry(netns) {
            let visit = std::thread::spawn(move || enter(pid).and_then(|()| Ok(Namespace::open()?)));
            place.insert(visit.join().map_err(|_| anyhow!("the thread died"))??);
        }
        Ok(())
    }

    /// Closes the other namespaces' sockets, which would keep them alive.
    pub fn retain(&mut self, in_use: impl Fn(Netns) -> bool) {
        self.open.retain(|netns, _| *netns == self.home || in_use(*netns));
    }

    /// Readable when [`Self::changes`] has something.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.open.values().map(|namespace| namespace.changes.fd())
    }

    /// Answers are kept for one turn of the agent's loop, in which many flows share a route.
    pub fn forget_answers(&mut self) {
        for namespace in self.open.values_mut() {
            namespace.routes.clear();
            namespace.interfaces = None;
        }
    }

    /// The changes since the last call, and how many sockets overflowed. Since nothing is
    /// mirrored, checking every path again is all the resync that an overflow needs.
    pub fn changes(&mut self) -> (Vec<(Netns, Change)>, u64) {
        let (mut changes, mut overflows) = (Vec::new(), 0);
        for (netns, namespace) in &mut self.open {
            for _ in 0..CHANGES_PER_TURN {
                match namespace
                    .changes
                    .receive(|message| changes.extend(routing::change(&message).map(|change| (*netns, change))))
                {
                    Ok(()) => {}
                    Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                        // The kernel reports no further overflow until the queue has been emptied.
                        while namespace.changes.receive(|_| {}).is_ok() {}
                        overflows += 1;
                        changes.push((*netns, Change::Other));
                    }
                    Err(_) => break,
                }
            }
        }
        (changes, overflows)
    }

    fn conntrack(&mut self, netns: Netns) -> Option<&mut Channel> {
        self.open.get_mut(&netns)?.conntrack.as_mut()
    }
}

impl Network for Networks {
    fn route(&mut self, netns: Netns, to: SocketAddr) -> Route {
        let Some(Namespace { routes, routing, .. }) = self.open.get_mut(&netns) else { return Route::Unknown };
        routes.entry(to).or_insert_with(|| routing::route(routing, to)).clone()
    }

    fn interfaces(&mut self, netns: Netns) -> Option<Arc<Interfaces>> {
        let namespace = self.open.get_mut(&netns)?;
        if namespace.interfaces.is_none() {
            namespace.interfaces = routing::interfaces(&mut namespace.routing).map(Arc::new);
        }
        namespace.interfaces.clone()
    }

    fn neighbour_silent(&mut self, netns: Netns, device: u32, address: IpAddr) -> bool {
        self.open
            .get_mut(&netns)
            .is_some_and(|namespace| routing::neighbour_silent(&mut namespace.routing, device, address))
    }

    fn tracking(&mut self, netns: Netns, from: SocketAddr, to: SocketAddr) -> Tracking {
        self.conntrack(netns).map_or(Tracking::Unknown, |channel| conntrack::tracking(channel, from, to))
    }

    fn conntrack_usage(&mut self, netns: Netns) -> Option<Usage> {
        conntrack::usage(self.conntrack(netns)?)
    }
}
