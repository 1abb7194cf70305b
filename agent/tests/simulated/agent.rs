//! The engine of `run`, with a clock that the test moves.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use hookwatch::{
    diagnose::{Engine, Input, Output, Setup},
    model::*,
};
use serde_json::{Value, json};
use strum::VariantArray;

use crate::{
    cluster::{self, APISERVER, SOURCE},
    host::Host,
};

pub const SECOND: Duration = Duration::from_secs(1);

pub struct Agent {
    pub host: Host,
    pub now: Moment,
    engine: Engine,
    pub recorded: Recorded,
    pub dossiers_read: usize,
    pub flows_sampled: usize,
    /// The connections that each sample reports.
    pub open_flows: BTreeMap<FlowKey, Flow>,
    numbered: u64,
}

/// What its state folder would hold.
#[derive(Default)]
pub struct Recorded {
    pub node: String,
    pub records: Vec<Record>,
    pub open_incidents: Vec<Incident>,
}

/// A call that has started.
pub struct Call {
    pub id: CallId,
    webhook: WebhookName,
    started: Moment,
}

impl Agent {
    /// With no kubeconfig.
    pub fn start(apiserver: Process) -> Self {
        let mut agent = Self {
            host: Host::default(),
            now: Moment(1000 * SECOND),
            engine: Engine::new(Setup::default()),
            recorded: Recorded::default(),
            dossiers_read: 0,
            flows_sampled: 0,
            open_flows: BTreeMap::new(),
            numbered: 0,
        };
        agent.restart(apiserver);
        agent
    }

    /// As after a SIGKILL.
    pub fn restart(&mut self, apiserver: Process) {
        self.engine = Engine::new(Setup::default());
        self.give(Input::Clock(self.time()));
        self.give(Input::Resume(self.recorded.open_incidents.clone()));
        self.give(Input::ProcessFound(apiserver));
        self.report(CallStep::Watching(WebhookKind::VARIANTS.to_vec()));
    }

    pub fn time(&self) -> WallTime {
        WallTime::from_epoch(1_800_000_000 * SECOND + self.now.0)
    }

    pub fn watching(cluster: Cluster) -> Self {
        let mut agent = Self::start(cluster::apiserver());
        agent.see(cluster);
        agent
    }

    pub fn see(&mut self, cluster: Cluster) {
        self.give(Input::Cluster(cluster.into(), CacheFreshness::Current));
        self.wait(SECOND / 100);
    }

    pub fn give(&mut self, input: Input) {
        self.engine.handle(input, self.now);
        while let Some(output) = self.engine.poll() {
            match output {
                Output::Event(event) => {
                    let (seq, node) = (Some(self.recorded.records.len() as u64), self.recorded.node.clone());
                    self.recorded.records.push(Record { schema: SCHEMA, seq, time: self.time(), node, event: *event });
                }
                Output::SaveIncidents(incidents) => self.recorded.open_incidents = incidents,
                Output::Query(query) => self.give(Input::Answer(query.clone(), self.host.answer(&query))),
                Output::Sample(_) => self.sample(),
                Output::ReadDossier(request) => {
                    self.dossiers_read += 1;
                    self.give(Input::Dossier(request.target, self.host.dossier.clone().into()));
                }
                Output::Watch(_) => {}
            }
        }
    }

    fn sample(&mut self) {
        for flow in self.open_flows.clone().into_values() {
            if self.engine.wants_a_sample_of(flow.key) {
                self.flows_sampled += 1;
                self.give(Input::Flow(aged(flow, self.now)));
            }
        }
        self.give(Input::Sampled);
    }

    /// Serves each of the engine's deadlines on the way.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while self.engine.deadline() <= end {
            self.now = self.now.max(self.engine.deadline());
            self.give(Input::Deadline);
        }
        self.now = end;
    }

    /// A new connection, which stays in this phase until it is given another.
    pub fn connect(&mut self, to: SocketAddr, phase: Phase) -> FlowKey {
        self.numbered += 1;
        let key = FlowKey(self.numbered);
        let flow = Flow {
            key,
            at: self.now,
            started: Some(self.now),
            pid: APISERVER,
            netns: Netns(0),
            asked: to,
            peer: to,
            local: Some(SOURCE),
            sent_to: None,
            mark: 0,
            dropped: None,
            phase,
        };
        self.open_flows.insert(key, flow);
        self.advance(key, phase);
        key
    }

    pub fn advance(&mut self, key: FlowKey, phase: Phase) {
        let flow = self.open_flows.get_mut(&key).unwrap();
        (flow.at, flow.phase) = (self.now, phase);
        let flow = flow.clone();
        match phase {
            Phase::Closed { .. } | Phase::ClosePending => {
                self.open_flows.get_mut(&key).unwrap().phase = Phase::ClosePending
            }
            _ if phase.is_final() => drop(self.open_flows.remove(&key)),
            _ => {}
        }
        self.give(Input::Flow(flow));
    }

    pub fn report(&mut self, step: CallStep) {
        self.give(Input::Call(CallReport { pid: APISERVER, at: self.now, step }));
    }

    pub fn start_call(&mut self, webhook: &Webhook) -> Call {
        self.numbered += 1;
        let id = CallId(self.numbered);
        self.report(CallStep::Started { id, webhook: webhook.id.clone(), server: Some(webhook.server.clone()) });
        Call { id, webhook: webhook.id.clone(), started: self.now }
    }

    /// Moves a call on to a stage, in a tunnel that has been asked for `pod`.
    pub fn tunnel(&mut self, call: &Call, stage: CallStage, pod: Option<SocketAddr>) {
        let way = CallWay { stage, since: self.now, socket: None, tunnelled_to: pod };
        self.report(CallStep::Progressed { id: call.id, way });
    }

    /// Sends a call on a pooled connection to an address.
    pub fn send(&mut self, call: &Call, to: SocketAddr, flow: Option<FlowKey>) {
        let socket = Some(CallSocket::Open { asked: to, flow, local: SOURCE, peer: to });
        let stage = CallStage::Sent { protocol: Protocol::Http1, is_new: false };
        self.report(CallStep::Progressed {
            id: call.id,
            way: CallWay { stage, since: self.now, socket, tunnelled_to: None },
        });
    }

    pub fn show_certificate(&mut self, call: &Call, certificate: CertificateDates) {
        self.report(CallStep::Certificate { id: call.id, certificate });
    }

    pub fn end_call(&mut self, Call { id, webhook, started }: Call, result: CallResult) {
        self.report(CallStep::Ended { id, webhook, took: self.now.since(started), result });
    }

    /// Moves the clock as if the agent were stopped meanwhile.
    pub fn skip(&mut self, time: Duration) {
        self.now = self.now + time;
    }

    /// A call that ends at once.
    pub fn call(&mut self, webhook: &Webhook, result: CallResult) {
        let call = self.start_call(webhook);
        self.end_call(call, result);
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        let events = self.recorded.records.iter().map(|record| &record.event);
        events.filter(|event| event.kind().to_string() == kind).map(|event| json!(event)).collect()
    }

    #[track_caller]
    pub fn only(&self, kind: &str) -> Value {
        let [event] = &self.events(kind)[..] else { panic!("not one {kind}: {:#?}", self.recorded.records) };
        event.clone()
    }

    pub fn status(&self) -> Value {
        json!(self.engine.status(self.now))
    }
}

/// A flow as a later sample shows it, if nothing has moved.
fn aged(mut flow: Flow, now: Moment) -> Flow {
    if let Phase::Open(tcp) = &mut flow.phase {
        for age in [&mut tcp.send_age, &mut tcp.receive_age, &mut tcp.ack_age, &mut tcp.busy_age] {
            *age += now.since(flow.at);
        }
    }
    Flow { at: now, ..flow }
}

pub fn rejected(kind: ErrorKind) -> CallResult {
    CallResult::Rejected(CallError { kind, text: "the apiserver's reason".into() })
}

/// A connection whose request has just been written, and acknowledged.
pub fn request_sent() -> Tcp {
    Tcp {
        acked: 2900,
        segments_out: 5,
        received: 2100,
        segments_in: 2,
        mss: 1448,
        window: 65_000,
        spoke_last: true,
        ..Tcp::default()
    }
}
