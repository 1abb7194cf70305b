//! Whether addresses, routes and links still lead to each range and target, with no traffic.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;

use super::{
    case::{Case, Habit, Symptom},
    causes,
    directory::Target,
    history::{History, touches},
    scope::Scope,
};
use crate::model::{Change, Details, Event, EventKind, Moment, Names, Netns, Network, Process};

/// One command makes several changes, and the states between them mean nothing.
const SETTLE: Duration = Duration::from_millis(20);
/// Some things move routes with no notification, a sysctl for one.
const RECHECK: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    Range(IpNet),
    Target(Arc<str>, SocketAddr),
}

impl Destination {
    fn address(&self) -> SocketAddr {
        match self {
            Self::Range(range) => representative(*range),
            Self::Target(_, address) => *address,
        }
    }
}

/// An address that stands for a range. The first is often the API's own, with its own route.
pub fn representative(range: IpNet) -> SocketAddr {
    let ip: IpAddr = range.hosts().nth(2).unwrap_or(range.addr());
    SocketAddr::new(ip, 443)
}

/// The verdict on a path with no packet sent, if it is broken, and the device that it uses.
pub fn try_path(
    to: SocketAddr,
    earlier_device: Option<u32>,
    netns: Netns,
    network: &mut dyn Network,
) -> (Option<Details>, Option<u32>) {
    let mut case = Case { earlier_device, ..Case::new(Symptom::Untried, to) };
    case.look_up(netns, network);
    (causes::judge(&case), case.way_out().map(|hop| hop.link.index))
}

/// Rewords a verdict on a range's representative as one on the range.
pub fn for_range(mut verdict: Details, range: IpNet) -> Details {
    let address = representative(range).ip().to_string();
    verdict.summary = verdict.summary.replace(&address, &range.to_string());
    Details { dst: None, range: Some(range), ..verdict }
}

#[derive(Debug, Default)]
pub struct Path {
    pub broken: Option<Details>,
    device: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Paths {
    pub all: BTreeMap<(Netns, Destination), Path>,
    due: Option<Moment>,
}

impl Paths {
    pub fn deadline(&self) -> Option<Moment> {
        self.due
    }

    pub fn recheck_by(&mut self, moment: Moment) {
        self.due = Some(self.due.map_or(moment, |due| due.min(moment)));
    }

    pub fn changed(&mut self, netns: Netns, change: &Change, now: Moment) {
        if self.all.keys().any(|(of, to)| *of == netns && touches(change, to.address().ip())) {
            self.recheck_by(now + SETTLE);
        }
    }

    /// The device that the way to `address` used while it worked.
    pub fn device(&self, netns: Netns, address: SocketAddr) -> Option<u32> {
        let holds = |to: &Destination| match to {
            Destination::Range(range) => range.contains(&address.ip()),
            Destination::Target(_, own) => *own == address,
        };
        self.all.iter().rev().find(|((of, to), _)| *of == netns && holds(to))?.1.device
    }

    pub fn check(
        &mut self,
        scope: &Scope,
        histories: &BTreeMap<Netns, History>,
        now: Moment,
        network: &mut dyn Network,
    ) -> Vec<Event> {
        let (mut earlier, mut events) = (std::mem::take(&mut self.all), Vec::new());
        for process in scope.processes() {
            let history = histories.get(&process.netns);
            for (to, target) in destinations(scope, process, history) {
                let key = (process.netns, to);
                if self.all.contains_key(&key) {
                    continue;
                }
                let was = earlier.remove(&key).unwrap_or_default();
                let (mut verdict, device) = try_path(key.1.address(), was.device, process.netns, network);
                // Go tries each address of a name, so one that works is enough.
                if target.is_some_and(|target| {
                    target.resolved.iter().any(|other| try_path(*other, None, process.netns, network).0.is_none())
                }) {
                    verdict = None;
                }
                let label = |mut details: Details| {
                    details.dst = Some(key.1.address());
                    if let Some(target) = target {
                        target.name_in(&mut details);
                        details.stale = scope.names == Names::Stale;
                    }
                    let details = Details { pid: Some(process.pid), process: Some(process.name.clone()), ..details };
                    if let Destination::Range(range) = key.1 { for_range(details, range) } else { details }
                };
                let broken = match (was.broken, verdict) {
                    (Some(known), Some(verdict)) if known.cause == verdict.cause => Some(known),
                    (_, Some(mut verdict)) => {
                        history.inspect(|history| history.cite(&mut verdict, now));
                        let verdict = label(verdict);
                        events.push(verdict.clone().into_event(EventKind::PathBroken));
                        Some(verdict)
                    }
                    (Some(known), None) => {
                        let note = Details::note(format!("The path to {} works again", key.1.address().ip()));
                        events.push(label(Details { cause: known.cause, ..note }).into_event(EventKind::PathRestored));
                        None
                    }
                    (None, None) => None,
                };
                self.all.insert(key, Path { broken, device: device.or(was.device) });
            }
        }
        self.due = (!self.all.is_empty()).then(|| now + RECHECK);
        events
    }
}

fn destinations<'a>(
    scope: &'a Scope,
    process: &Process,
    history: Option<&History>,
) -> Vec<(Destination, Option<&'a Arc<Target>>)> {
    // A socket load balancer needs no route to a ClusterIP.
    let balanced = |to: &Destination| {
        let range = scope.service_range(process, to.address());
        range.and_then(|range| history?.habits.get(&range)) == Some(&Habit::Balanced)
    };
    let ranges = scope.ranges(process).into_iter().map(|range| (Destination::Range(range), None));
    let targets = scope.directory.targets.iter().filter(|_| scope.is_named(process)).flat_map(|target| {
        let addresses = target.dialled(process.profile.dials_pods).into_iter();
        addresses.map(move |address| (Destination::Target(target.name.clone(), address), Some(target)))
    });
    ranges.chain(targets).filter(|(to, _)| !balanced(to)).collect()
}
