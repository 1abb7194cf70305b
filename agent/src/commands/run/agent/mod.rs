//! The agent's loop: waits for a source or a timer, gives the engine its inputs, and carries out
//! its outputs. Nothing in it waits on a disk, a reader or the API.

mod bpf_reading;
mod egress_proxies;
mod process_lifecycle;

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    os::fd::OwnedFd,
    task::Poll,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use sd_notify::NotifyState;
use strum::VariantArray;
use tokio::{io::unix::AsyncFd, sync::oneshot};

use self::egress_proxies::EgressProxy;
use super::timers::{Pause, Timer, Timers};
use crate::{
    commands::{
        allocator,
        daemon::{ServiceRequests, VERSION},
    },
    diagnose::{COUNTING_INTERVAL, Engine, Input, Output, Sampling, Setup},
    model::{Answer, Change, ClusterView, Event, Incident, Moment, OwnWebhook, Pid, Query, Status, WallTime, listed},
    observe::{
        bpf::Bpf,
        calls::Uprobes,
        cluster::dossier::Gathered,
        network::Networks,
        now,
        processes::{Doubt, Identity, Processes, Reading},
        syn_probe::Prober,
    },
    report::publisher::Publisher,
};

const LONGEST_ADOPTION_PAUSE: Duration = Duration::from_secs(6);
/// The kernel does not announce a change of WireGuard's port.
const TUNNELS_EVERY: Duration = Duration::from_secs(60);
const CLOCK_JUMP: Duration = Duration::from_millis(5);
const FIRST_READING_OF_THE_CLUSTER: Duration = Duration::from_secs(5);
const HOUSEKEEPING: Duration = Duration::from_secs(10);

pub struct Sources {
    pub signals: AsyncFd<OwnedFd>,
    pub bpf: Bpf,
    pub calls: Uprobes,
    pub networks: Networks,
    pub processes: Processes,
    pub requests: ServiceRequests,
    pub prober: Prober,
}

/// What ends the loop's wait.
enum Wake {
    Stop,
    ProcessRead(Identity, Reading),
    ProcessEnded,
    ProxySought {
        apiserver: Pid,
        found: Option<Pid>,
    },
    OwnWebhooks(Pid, Vec<OwnWebhook>),
    /// That of a probe, or a late one from netlink.
    Answered(Query, Answer),
    Cluster,
    Dossier(Box<Gathered>),
    Status(oneshot::Sender<Status>),
    /// A report, a change to the network or a timer. Every turn looks for those.
    Routine,
}

pub struct Agent {
    engine: Engine,
    sources: Sources,
    publisher: Publisher,
    timers: Timers,
    /// The sample that [`Timer::Sample`] is set for.
    sampling: Option<Sampling>,
    sampling_pause: Pause,
    adoption_pause: Pause,
    last_report: Moment,
    /// What the engine takes the wall clock to have shown when the monotonic one began.
    clock_zero: WallTime,
    /// The processes that [`Timer::Recheck`] is set for.
    announced: BTreeSet<Pid>,
    /// The processes that [`Timer::OwnWebhooks`] is set for.
    with_own_webhooks: BTreeSet<Pid>,
    /// By the apiserver that each dials for.
    egress_proxies: BTreeMap<Pid, EgressProxy>,
    has_chosen_ranges: bool,
    /// The last process that was turned down although it has an apiserver's name.
    latest_doubt: Option<(Pid, Doubt)>,
    /// Those that were turned down for their executable, and when a scan may look at each again. Unlike a new process,
    /// these are not followed while their executable is checked, since many of them could fill the flow table.
    impostors: BTreeMap<Pid, Moment>,
    #[cfg(feature = "record")]
    recorder: super::recorder::Recorder,
}

impl Agent {
    pub fn new(setup: Setup, sources: Sources, publisher: Publisher) -> Self {
        Self {
            #[cfg(feature = "record")]
            recorder: super::recorder::Recorder::open(&setup),
            has_chosen_ranges: !setup.ranges.is_empty(),
            engine: Engine::new(setup),
            sources,
            publisher,
            timers: Timers::default(),
            sampling: None,
            sampling_pause: Pause::default(),
            adoption_pause: Pause::default(),
            last_report: Moment::default(),
            clock_zero: WallTime::default(),
            announced: BTreeSet::new(),
            with_own_webhooks: BTreeSet::new(),
            egress_proxies: BTreeMap::new(),
            latest_doubt: None,
            impostors: BTreeMap::new(),
        }
    }

    pub async fn run(mut self, chosen: Vec<Identity>, earlier_incidents: std::io::Result<Vec<Incident>>) -> Result<()> {
        self.follow_clock();
        self.give(earlier_incidents.map_or(Input::CallsLost, Input::Resume));
        // An outage may have begun while the agent was restarting.
        if self.publisher.next_seq() > 1 {
            self.give(Input::CallsLost);
        }
        self.start(chosen).await?;
        let mut wake = Wake::Routine;
        while !matches!(wake, Wake::Stop) && !self.publisher.reader_left() {
            self.turn(wake).await?;
            wake = self.wait().await;
        }
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        self.read_reports().await;
        self.feed(Input::Stopping).await;
        self.publisher.finish();
        Ok(())
    }

    /// Finds the processes and adopts their connections. The engine's first events wait for `started`.
    async fn start(&mut self, chosen: Vec<Identity>) -> Result<()> {
        self.take_cluster();
        chosen.iter().for_each(|process| self.begin_watching(process));
        self.rescan();
        while self.sources.processes.is_reading() {
            let (identity, reading) = poll_fn(|context| self.sources.processes.poll_reading(context)).await;
            self.process_read(identity, reading);
        }
        while self.sources.processes.is_finding_proxy() {
            let (apiserver, found) = poll_fn(|context| self.sources.processes.poll_proxy(context)).await;
            self.proxy_sought(apiserver, found);
        }
        self.watch_tunnels().await?;
        while self.sources.calls.is_attaching() {
            poll_fn(|context| self.sources.calls.poll_attached(context)).await;
        }
        self.sources.bpf.placement.review(now());
        self.sources.bpf.watch(self.engine.filter());
        self.sources.bpf.adopt()?;

        let (Status { processes, limits, .. }, ranges) = (self.status(), Vec::from_iter(self.engine.filter().ranges));
        let summary = if processes.is_empty() {
            format!("hookwatch {VERSION} is waiting for {}", self.sources.processes.selector.names.join(" or "))
        } else {
            format!("hookwatch {VERSION} is watching; ranges: {}", listed(&ranges))
        };
        self.publisher.publish(Event::Started { summary, version: VERSION.into(), processes, ranges, limits });
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        [Timer::Engine, Timer::Count, Timer::Housekeeping].into_iter().for_each(|timer| self.timers.set(timer, now()));
        self.timers.set(Timer::StartIsOver, now() + FIRST_READING_OF_THE_CLUSTER);
        Ok(())
    }

    async fn wait(&mut self) -> Wake {
        let Sources { signals, bpf, calls, networks, processes, requests, prober } = &mut self.sources;
        self.timers.set(Timer::Engine, self.engine.deadline());
        self.timers.set(Timer::Placement, bpf.placement.deadline());
        self.timers.set(Timer::Calls, calls.deadline());
        let is_pausing = self.timers.is_set(Timer::Reports);
        let kernel = poll_fn(|context| {
            if let Poll::Ready((identity, reading)) = processes.poll_reading(context) {
                Poll::Ready(Wake::ProcessRead(identity, reading))
            } else if let Poll::Ready((apiserver, found)) = processes.poll_proxy(context) {
                Poll::Ready(Wake::ProxySought { apiserver, found })
            } else if let Poll::Ready((pid, webhooks)) = processes.poll_own_webhooks(context) {
                Poll::Ready(Wake::OwnWebhooks(pid, webhooks))
            } else if let Poll::Ready((query, answer)) = prober.poll_answer(context) {
                Poll::Ready(Wake::Answered(query, answer))
            } else if let Poll::Ready((query, answer)) = networks.poll_late_answer(context) {
                Poll::Ready(Wake::Answered(query, answer))
            } else if processes.poll_exit(context).is_ready() {
                Poll::Ready(Wake::ProcessEnded)
            } else if calls.poll_attached(context).is_ready()
                || (!is_pausing && (bpf.poll_reports(context).is_ready() || calls.poll_records(context).is_ready()))
            {
                Poll::Ready(Wake::Routine)
            } else {
                networks.poll_changes(context).map(|()| Wake::Routine)
            }
        });
        let pause = self.timers.next().map_or(HOUSEKEEPING, |next| next.since(now()));
        tokio::select! {
            biased;
            _ = signals.readable() => Wake::Stop,
            Ok(()) = requests.cluster.changed() => Wake::Cluster,
            Some(asker) = requests.status.recv() => Wake::Status(asker),
            Some(gathered) = requests.dossiers.recv() => Wake::Dossier(gathered.into()),
            wake = kernel => wake,
            () = tokio::time::sleep(pause) => Wake::Routine,
        }
    }

    /// Changes come before the failures that they explain, and a process's last reports before its end.
    async fn turn(&mut self, wake: Wake) -> Result<()> {
        self.sources.networks.forget_answers();
        self.take_changes().await;
        let mut asker = None;
        match wake {
            Wake::ProcessRead(identity, reading) => self.process_read(identity, reading),
            Wake::ProcessEnded => self.reap().await?,
            Wake::ProxySought { apiserver, found } => self.proxy_sought(apiserver, found),
            Wake::OwnWebhooks(pid, webhooks) => self.give(Input::OwnWebhooks(pid, webhooks)),
            Wake::Answered(query, answer) => self.give(Input::Answer(query, answer)),
            Wake::Cluster => self.take_cluster(),
            Wake::Dossier(gathered) => self.give(Input::Dossier(gathered.0, gathered.1.into())),
            Wake::Status(sender) => {
                self.request_sample(Sampling::Always);
                asker = Some(sender);
            }
            Wake::Routine | Wake::Stop => {}
        }
        self.carry_out().await;
        if !self.timers.is_set(Timer::Reports) {
            self.read_reports().await;
        }
        for &timer in Timer::VARIANTS {
            match timer {
                Timer::Adopt if self.sources.bpf.wants_adoption()? => self.timers.set(timer, self.adoption_pause.until),
                Timer::Engine => self.timers.set(timer, self.engine.deadline()),
                _ => {}
            }
            if self.timers.take_due(timer, now()) {
                self.on_timer(timer).await?;
                self.carry_out().await;
            }
        }
        if let Some(asker) = asker {
            self.count_connections().await?;
            let _ = asker.send(self.status());
        }
        self.sources.bpf.flush_log();
        Ok(())
    }

    async fn on_timer(&mut self, timer: Timer) -> Result<()> {
        let began = now();
        match timer {
            Timer::Reports | Timer::Calls => self.read_reports().await,
            Timer::Recheck => self.recheck_announced(),
            Timer::Rescan => self.rescan(),
            Timer::OwnWebhooks => self.read_own_webhooks_again(),
            Timer::Tunnels => self.watch_tunnels().await?,
            Timer::Placement => self.sources.bpf.placement.review(began),
            Timer::Adopt => {
                self.sources.bpf.adopt()?;
                self.adoption_pause = Pause::after(began, now(), Duration::ZERO..LONGEST_ADOPTION_PAUSE);
            }
            Timer::Engine => self.give(Input::Deadline),
            Timer::Sample => self.sample().await?,
            Timer::Count => {
                self.timers.set(timer, began + (COUNTING_INTERVAL - timer.slack()));
                self.count_connections().await?;
                self.count_losses().await?;
                self.follow_clock();
            }
            Timer::StartIsOver => allocator::release_start_up_code(),
            Timer::Housekeeping => {
                self.timers.set(timer, began + HOUSEKEEPING);
                allocator::release();
                let _ = sd_notify::notify(&[NotifyState::Watchdog]);
            }
        }
        Ok(())
    }

    fn give(&mut self, input: Input) {
        let now = now();
        #[cfg(feature = "record")]
        self.recorder.input(&input, now);
        self.engine.handle(input, now);
    }

    /// Gives the engine an input, and carries out all that follows from it.
    async fn feed(&mut self, input: Input) {
        self.give(input);
        self.carry_out().await;
    }

    async fn carry_out(&mut self) {
        while let Some(output) = self.engine.poll() {
            match output {
                Output::Event(event) => {
                    #[cfg(feature = "record")]
                    self.recorder.event(&event);
                    self.publisher.publish(*event);
                }
                Output::Query(query) => {
                    if let Some(answer) = self.answer(&query).await {
                        self.take_changes().await;
                        self.give(Input::Answer(query, answer));
                    }
                }
                Output::SaveIncidents(incidents) => self.publisher.save(incidents),
                Output::ReadDossier(request) => drop(self.sources.requests.dossier_requests.send(*request)),
                Output::Watch(filter) => self.sources.bpf.watch(filter),
                Output::Sample(sampling) => self.request_sample(sampling),
            }
        }
    }

    /// `None` if the answer will come later.
    async fn answer(&mut self, query: &Query) -> Option<Answer> {
        let Sources { networks, bpf, prober, .. } = &mut self.sources;
        match *query {
            Query::Kernel(netns, query) => networks.prompt_answer(netns, query).await,
            Query::OuterDrop(netns, node) => Some(bpf.outer_drop(netns, node)),
            Query::Probe(netns, ref request) => prober.ask((netns, request.clone()), networks.entrance(netns), now()),
        }
    }

    async fn take_changes(&mut self) {
        for (netns, change) in self.sources.networks.take_changes().await {
            if matches!(&change, Change::Link(link) if link.tunnel.is_some()) {
                self.timers.set_by(Timer::Tunnels, now());
            }
            self.give(Input::Changed(netns, change));
        }
    }

    async fn watch_tunnels(&mut self) -> Result<()> {
        self.timers.set(Timer::Tunnels, now() + TUNNELS_EVERY);
        self.sources.bpf.outer_drops.watch(&self.sources.networks.tunnel_ports().await)
    }

    fn follow_clock(&mut self) {
        let (time, now) = (WallTime::from(SystemTime::now()), now());
        let zero = time - now.0;
        if zero.since(self.clock_zero).max(self.clock_zero.since(zero)) > CLOCK_JUMP {
            self.clock_zero = zero;
            self.give(Input::Clock(time));
        }
    }

    fn take_cluster(&mut self) {
        let ClusterView { cluster, names, .. } = self.sources.requests.cluster.borrow_and_update().clone();
        self.give(Input::Cluster(cluster, names));
    }

    fn status(&self) -> Status {
        let Sources { bpf, calls, .. } = &self.sources;
        let mut status = self.engine.status(now());
        status.limits.extend(bpf.limits().into_iter().chain(self.why_none_is_watched()).chain(calls.limits()));
        self.publisher.complete(Status {
            probes: bpf.placement.attached(),
            calls_watched: calls.are_watched(),
            ..status
        })
    }
}
