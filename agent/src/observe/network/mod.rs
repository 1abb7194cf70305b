//! Netlink sockets in each network namespace that holds a watched process.

mod changes;
mod conntrack;
mod late_answers;
pub mod netlink_socket;
mod routing;
mod tunnels;
mod waiting;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, btree_map::Entry},
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    sync::Arc,
    task::{Context as TaskContext, Poll},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use futures_util::{FutureExt, future::LocalBoxFuture};
use nix::sched::{CloneFlags, setns};
use rtnetlink::sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE};
use tokio::task::JoinSet;

use self::{changes::Changes, conntrack::Conntrack, late_answers::LateAnswers, netlink_socket::NetlinkSocket};
use crate::model::{Answer, Change, KernelQuery, Netns, Pid, Query, TunnelProtocol};

/// The kernel answers at once, but an answer that the library cannot decode never arrives.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(250);

struct QuerySockets {
    routing: rtnetlink::Handle,
    conntrack: Option<Conntrack>,
    strict: NetlinkSocket,
    /// Only WireGuard needs it. Emulators and sandboxes may lack it, as they may conntrack.
    generic: Option<NetlinkSocket>,
}

struct Namespace {
    sockets: Arc<QuerySockets>,
    changes: Changes,
    /// For other threads to enter it by.
    file: Arc<File>,
    /// The tasks that own the sockets, which close when this is dropped.
    _connections: JoinSet<()>,
}

impl Namespace {
    /// A socket belongs for good to the namespace of the thread that opened it.
    fn open() -> io::Result<Self> {
        let ((connection, routing, _), mut connections) = (rtnetlink::new_connection()?, JoinSet::new());
        connections.spawn(connection);
        let conntrack = Conntrack::open(&mut connections).ok();
        let (strict, generic) = (NetlinkSocket::open(NETLINK_ROUTE)?, NetlinkSocket::open(NETLINK_GENERIC).ok());
        strict.0.set_netlink_get_strict_chk(true)?;
        let file = File::open("/proc/thread-self/ns/net")?.into();
        Ok(Self {
            sockets: Arc::new(QuerySockets { routing, conntrack, strict, generic }),
            file,
            changes: Changes::subscribe()?,
            _connections: connections,
        })
    }
}

impl QuerySockets {
    async fn answer(&self, query: KernelQuery) -> Answer {
        let ask = || waiting::while_running(ANSWER_TIMEOUT, self.ask(query));
        // The time may have gone on loading a kernel module, as for the first look at conntrack.
        let answer = match ask().await {
            None => ask().await,
            answered => answered,
        };
        answer.flatten().unwrap_or(Answer::Unavailable)
    }

    async fn ask(&self, query: KernelQuery) -> Option<Answer> {
        Some(match query {
            KernelQuery::Route { to, sender } => Answer::Route(routing::route(&self.routing, to, sender).await?),
            KernelQuery::MarkedRoutes { to, sender } => {
                Answer::MarkedRoutes(routing::marked_routes(&self.routing, to, sender).await?)
            }
            KernelQuery::Blackhole { address } => Answer::Blackhole(routing::blackhole(&self.strict, address)?),
            KernelQuery::FarNode { device, next_hop, to } => {
                Answer::FarNode(tunnels::far_node(&self.routing, self.generic.as_ref(), device, next_hop, to).await?)
            }
            KernelQuery::Interfaces => Answer::Interfaces(routing::interfaces(&self.routing).await?.into()),
            KernelQuery::Neighbour { device, address } => {
                Answer::NeighbourSilent(routing::neighbour_silent(&self.routing, device, address).await?)
            }
            KernelQuery::Tracking { from, to } => Answer::Tracking(self.conntrack.as_ref()?.tracking(from, to).await?),
            KernelQuery::ConntrackUsage => Answer::ConntrackUsage(self.conntrack.as_ref()?.usage().await?),
        })
    }
}

/// Must be made and used inside a Tokio runtime.
pub struct Networks {
    pub home: Netns,
    open: BTreeMap<Netns, Namespace>,
    /// Many flows share a route, so answers are kept until [`Self::forget_answers`].
    answers: HashMap<(Netns, KernelQuery), Answer>,
    changes: Vec<(Netns, Change)>,
    overflows: u64,
    late: LateAnswers<(Netns, KernelQuery), Answer>,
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
        let open = [(home, Namespace::open().context("cannot open a netlink socket")?)].into();
        Ok(Self {
            home,
            open,
            answers: HashMap::new(),
            changes: Vec::new(),
            overflows: 0,
            late: LateAnswers::default(),
        })
    }

    pub fn join(&mut self, netns: Netns, pid: Pid) -> Result<()> {
        if let Entry::Vacant(place) = self.open.entry(netns) {
            let runtime = tokio::runtime::Handle::current();
            let visit = std::thread::spawn(move || {
                let _inside = runtime.enter();
                enter(pid).and_then(|()| Ok(Namespace::open()?))
            });
            place.insert(visit.join().map_err(|_| anyhow!("the thread died"))??);
        }
        Ok(())
    }

    /// Closes the other namespaces' sockets, which would keep them alive.
    pub fn retain(&mut self, in_use: impl Fn(Netns) -> bool) {
        self.open.retain(|netns, _| *netns == self.home || in_use(*netns));
    }

    /// For a caller that can wait.
    pub async fn answer(&mut self, netns: Netns, query: KernelQuery) -> Answer {
        let answer = self.start_asking(netns, query).await;
        self.remember(netns, query, answer)
    }

    /// `None` if the kernel has not answered at once. [`Self::poll_late_answer`] then gives the answer.
    pub async fn prompt_answer(&mut self, netns: Netns, query: KernelQuery) -> Option<Answer> {
        let asking = self.start_asking(netns, query);
        let answer = self.late.await_briefly((netns, query), asking).await?;
        Some(self.remember(netns, query, answer))
    }

    pub fn poll_late_answer(&mut self, context: &mut TaskContext) -> Poll<(Query, Answer)> {
        self.late.poll(context).map(|((netns, query), answer)| (Query::Kernel(netns, query), answer))
    }

    fn start_asking(&self, netns: Netns, query: KernelQuery) -> LocalBoxFuture<'static, Answer> {
        let sockets = self.open.get(&netns).map(|namespace| namespace.sockets.clone());
        match (self.answers.get(&(netns, query)), sockets) {
            (None, Some(sockets)) => async move { sockets.answer(query).await }.boxed_local(),
            (known, _) => std::future::ready(known.cloned().unwrap_or(Answer::Unavailable)).boxed_local(),
        }
    }

    fn remember(&mut self, netns: Netns, query: KernelQuery, answer: Answer) -> Answer {
        if !matches!(query, KernelQuery::Neighbour { .. } | KernelQuery::Tracking { .. } | KernelQuery::ConntrackUsage)
        {
            self.answers.insert((netns, query), answer.clone());
        }
        answer
    }

    /// The UDP port of each tunnel that is up, or `None` for one that has no port.
    pub async fn tunnel_ports(&mut self) -> BTreeSet<Option<u16>> {
        let mut ports = BTreeSet::new();
        for netns in Vec::from_iter(self.open.keys().copied()) {
            let Answer::Interfaces(interfaces) = self.answer(netns, KernelQuery::Interfaces).await else { continue };
            ports.extend(interfaces.links.iter().filter(|link| link.up).filter_map(|link| {
                Some(match link.tunnel?.protocol {
                    TunnelProtocol::WireGuard => {
                        tunnels::wireguard_port(self.open[&netns].sockets.generic.as_ref()?, link.index)
                    }
                    _ => link.tunnel?.port,
                })
            }));
        }
        ports
    }

    /// What a thread must enter to send packets there. `None` for the agent's own namespace.
    pub fn entrance(&self, netns: Netns) -> Option<Arc<File>> {
        self.open.get(&netns).filter(|_| netns != self.home).map(|namespace| namespace.file.clone())
    }

    pub fn forget_answers(&mut self) {
        self.answers.clear();
    }

    /// Ready when [`Self::take_changes`] has something.
    pub fn poll_changes(&mut self, context: &mut TaskContext) -> Poll<()> {
        for (netns, namespace) in &mut self.open {
            self.overflows += namespace.changes.poll(context, |change| self.changes.push((*netns, change)));
        }
        if self.changes.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    pub async fn take_changes(&mut self) -> Vec<(Netns, Change)> {
        if std::future::poll_fn(|context| Poll::Ready(self.poll_changes(context))).await.is_ready() {
            self.forget_answers();
        }
        std::mem::take(&mut self.changes)
    }

    /// How often changes have come faster than they were read, since the last call.
    pub fn take_overflows(&mut self) -> u64 {
        std::mem::take(&mut self.overflows)
    }
}
