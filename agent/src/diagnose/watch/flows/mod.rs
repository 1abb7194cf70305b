//! The flows that are followed. Reports go in, and [`Flows::poll`] gives what they amount to.

mod backend_health;
mod diagnoses;
mod faults;
mod giving_up;
mod request_heuristic;
mod sampling;
mod tracked;
mod wait;

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    sync::Arc,
};

pub use self::faults::{Ending, FlowFault, FlowNews, GivenUp};
use self::{
    backend_health::Backends,
    diagnoses::RecentDiagnoses,
    sampling::SamplingSchedule,
    tracked::{Movement, Next, TrackedFlow},
};
use super::{known::Known, label::Label, messages::Sampling, open_calls::OpenCall};
use crate::{
    diagnose::{
        causes::{self, Verdict},
        lookup::{Contact, Failure, Path},
    },
    model::{
        CallId, CallSocket, Cause, Closer, Diagnosis, Entry, Flow, FlowKey, Moment, Outcome, Phase, Pid, Process,
        Symptom,
    },
};

/// A flow leaves the kernel's table a moment before its end is reported, and in a storm that
/// report may wait its turn.
const MISSES_UNTIL_GONE: u8 = 3;
/// Up to this many, every flow is sampled in every pass.
const FEW_FLOWS: usize = 256;
const MOST_ENDED_FAULTS: usize = 512;

pub enum FlowOutput {
    News(Label, FlowNews),
    /// To be answered with [`Flows::translation_found`].
    LookUpTranslation(Box<Flow>, Box<Path>),
    /// To be answered with [`Flows::facts_found`].
    LookUpFailure(FlowKey, Box<Failure>, Box<Path>),
    /// A report that came during a look-up, to be given to [`Flows::observe`] now.
    Again(Box<Flow>),
}

#[derive(Default)]
pub struct Flows {
    tracked: BTreeMap<FlowKey, Box<TrackedFlow>>,
    numbered: u64,
    schedule: SamplingSchedule,
    backends: BTreeMap<Label, Backends>,
    recent_diagnoses: RecentDiagnoses,
    latest_stall: Option<Arc<Diagnosis>>,
    /// Oldest first.
    ended_faults: VecDeque<FlowFault>,
    /// The flows that are being looked up, with the addresses that they were dialled to.
    lookups: BTreeMap<FlowKey, SocketAddr>,
    outputs: VecDeque<FlowOutput>,
}

impl Flows {
    pub fn poll(&mut self) -> Option<FlowOutput> {
        self.outputs.pop_front()
    }

    pub fn deadline(&self) -> Moment {
        self.schedule.deadline()
    }

    pub fn due_sample(&mut self, known: &Known) -> Option<Sampling> {
        self.schedule.take_due(known.thresholds, known.now)
    }

    /// For a call that will be overdue by then.
    pub fn sample_by(&mut self, due: Option<Moment>) {
        due.into_iter().for_each(|due| self.schedule.sample_by(due));
    }

    pub fn wants_a_sample_of(&self, key: FlowKey) -> bool {
        self.tracked.get(&key).is_none_or(|tracked| tracked.wants_a_sample())
    }

    pub fn network_changed(&mut self) {
        self.recent_diagnoses = RecentDiagnoses::default();
    }

    pub fn is_new(&self, flow: &Flow) -> bool {
        !matches!(flow.phase, Phase::ClosePending | Phase::CloseAcknowledged) && !self.tracked.contains_key(&flow.key)
    }

    pub fn follow(&mut self, flow: &Flow, label: Label, process: Arc<Process>) {
        self.numbered += 1;
        self.tracked.insert(flow.key, TrackedFlow::new(self.numbered, label, process, flow).into());
    }

    /// `would_fold` says whether a failure would get no event of its own.
    pub fn observe(&mut self, flow: Flow, known: &Known, would_fold: impl Fn(&FlowFault) -> bool) {
        let Some(mut tracked) = self.tracked.remove(&flow.key) else { return };
        if tracked.has_moved(&flow) {
            self.schedule.note_activity();
        }
        let backend = self.backends_of(&tracked.label).of(tracked.backend());
        let (Movement { answered, recovered }, next) = tracked.observe(flow, backend, known);
        if let Some(at) = answered {
            self.tell(&tracked, FlowNews::Answered(at));
        }
        self.end_fault(&tracked, recovered, Ending::Recovered);

        // In a storm, a failure that nobody will read about needs no look-up of its own.
        if let Next::Failed(symptom, since) = next
            && let Some(diagnosis) = self.recent_diagnoses.get(&tracked.latest, symptom, known.now)
            && let fault = tracked.fault(symptom, since, diagnosis.clone())
            && would_fold(&fault)
        {
            return self.end_fault(&tracked, Some(fault), Ending::Error);
        }
        self.go_on(tracked, next, known);
    }

    pub fn translation_found(&mut self, key: FlowKey, entry: Option<Entry>, known: &Known) {
        let Some((mut tracked, backlog)) = self.end_lookup(key) else { return };
        tracked.set_first_entry(entry);
        let reports = [tracked.latest.clone()].into_iter().chain(backlog);
        self.go_on(tracked, Next::Idle, known);
        self.outputs.extend(reports.map(|flow| FlowOutput::Again(flow.into())));
    }

    pub fn facts_found(&mut self, key: FlowKey, failure: &Failure, path: &Path, known: &Known) {
        let Some((mut tracked, backlog)) = self.end_lookup(key) else { return };
        let verdict = causes::judge(failure, path);
        if tracked.latest.phase.is_final() {
            let diagnosis = self.diagnosis(&tracked, verdict, failure, path, known);
            self.recent_diagnoses.add(&tracked.latest, failure.symptom, diagnosis.clone(), known.now);
            return self.end_fault(
                &tracked,
                Some(tracked.fault(failure.symptom, failure.since, diagnosis)),
                Ending::Error,
            );
        }
        if verdict.cause != Cause::Unknown || !tracked.next_syn_may_show_more() {
            let mut diagnosis = self.diagnosis(&tracked, verdict, failure, path, known);
            // Thousands of flows may stall at once, and they then share one diagnosis.
            diagnosis =
                self.latest_stall.take().filter(|latest| latest.says_the_same_as(&diagnosis)).unwrap_or(diagnosis);
            self.latest_stall = Some(diagnosis.clone());
            tracked.set_stall(failure.symptom, failure.since, diagnosis.clone());
            self.tell(&tracked, FlowNews::Stalled(tracked.fault(failure.symptom, failure.since, diagnosis)));
        }
        self.go_on(tracked, Next::Waiting, known);
        self.outputs.extend(backlog.into_iter().map(|flow| FlowOutput::Again(flow.into())));
    }

    /// Ends a pass over the kernel's table.
    pub fn sampled(&mut self, known: &Known) {
        let are_many = self.tracked.len() > FEW_FLOWS;
        self.tracked.values_mut().for_each(|tracked| tracked.end_pass(are_many, known.now));
        self.end_where(GivenUp::NotReported, known, |it| it.misses > MISSES_UNTIL_GONE && it.giving_up().is_none());
        for (_, tracked) in Vec::from_iter(self.tracked.extract_if(.., |_, tracked| tracked.giving_up().is_some())) {
            self.go_on(tracked, Next::Waiting, known);
        }
        self.schedule.sampled();
    }

    pub fn process_ended(&mut self, pid: Pid, known: &Known) {
        self.end_where(GivenUp::ProcessEnded, known, |tracked| tracked.latest.pid == pid);
    }

    /// Puts an overdue call on the flow of its socket, and returns that flow's key.
    pub fn assign(&mut self, id: CallId, call: &OpenCall, known: &Known) -> Option<FlowKey> {
        let key = self.of_socket(call.route.own_socket()?).filter(|tracked| tracked.is_free())?.latest.key;
        let mut tracked = self.tracked.remove(&key)?;
        let next = tracked.carry(id, call);
        self.go_on(tracked, next, known);
        Some(key)
    }

    fn of_socket(&self, socket: CallSocket) -> Option<&TrackedFlow> {
        let candidates = socket.possible_keys().into_iter().flat_map(|keys| self.tracked.range(keys));
        candidates.map(|(_, it)| it.as_ref()).find(|it| socket.is_flow(it.latest.key, it.latest.local, it.latest.asked))
    }

    /// For a call that has moved on, perhaps to another connection.
    pub fn release(&mut self, key: FlowKey, id: CallId) {
        self.tracked.get_mut(&key).into_iter().for_each(|tracked| tracked.release(id));
    }

    /// The faults of a socket's flow, oldest first.
    pub fn faults_of(&self, pid: Pid, socket: CallSocket) -> impl Iterator<Item = FlowFault> {
        let is_its =
            move |fault: &&FlowFault| fault.key.is_some_and(|key| socket.is_flow(key, fault.source, fault.asked));
        self.ended_faults(pid).filter(is_its).cloned().chain(self.of_socket(socket).and_then(TrackedFlow::stall))
    }

    /// A number for something that stands in for a flow.
    pub fn next_number(&mut self) -> u64 {
        self.numbered += 1;
        self.numbered
    }

    pub fn call_ended(&mut self, key: FlowKey, id: CallId, outcome: Outcome, at: Moment, known: &Known) {
        let carrying = self.tracked.extract_if(key..=key, |_, tracked| tracked.carries(id)).next();
        let Some((_, mut tracked)) = carrying else { return };
        let recovered = tracked.call_ended(outcome, at);
        self.end_fault(&tracked, recovered, Ending::Recovered);
        self.go_on(tracked, Next::Waiting, known);
    }

    /// Whether a flow to an address is stalled, or is about to be found so.
    pub fn is_waiting_for(&self, pid: Pid, address: SocketAddr) -> bool {
        self.tracked.values().any(|it| (it.latest.pid, it.latest.asked) == (pid, address) && it.is_visibly_waiting())
    }

    pub fn backend_connected(&mut self, label: &Label, backend: SocketAddr, at: Moment) {
        self.backends_of(label).of(backend).connected_at = Some(at);
    }

    pub fn retain_targets(&mut self, is_kept: impl Fn(&Label) -> bool) {
        self.backends.retain(|label, _| is_kept(label));
    }

    /// Whether a flow to that address is being looked up. With no address, whether any is.
    pub fn is_looking_up(&self, address: Option<SocketAddr>) -> bool {
        self.lookups.values().any(|asked| address.is_none_or(|address| *asked == address))
    }

    pub fn stalls(&self, pid: Pid) -> impl Iterator<Item = FlowFault> {
        self.tracked.values().filter(move |flow| flow.latest.pid == pid).filter_map(|flow| flow.stall())
    }

    pub fn ended_faults(&self, pid: Pid) -> impl DoubleEndedIterator<Item = &FlowFault> {
        self.ended_faults.iter().filter(move |fault| fault.pid == pid)
    }

    /// Whether a fault's flow is waiting for its close to be acknowledged.
    pub fn is_giving_up(&self, fault: &FlowFault) -> bool {
        let flow = fault.key.and_then(|key| self.tracked.get(&key));
        flow.is_some_and(|flow| flow.number == fault.flow && flow.giving_up().is_some())
    }

    pub fn labels(&self) -> impl Iterator<Item = &Label> {
        self.tracked.values().map(|flow| &flow.label)
    }

    /// The label of each open connection.
    pub fn open(&self) -> impl Iterator<Item = &Label> {
        let open = self.tracked.values().filter(|flow| flow.misses <= 1 && matches!(flow.latest.phase, Phase::Open(_)));
        open.map(|flow| &flow.label)
    }

    /// Does what a flow has asked for, and puts it back in the table unless it is over.
    fn go_on(&mut self, mut tracked: Box<TrackedFlow>, mut next: Next, known: &Known) {
        if let Some(next_sample) = tracked.giving_up().map(|giving_up| giving_up.next_sample(known.now)) {
            let backend = self.backends_of(&tracked.label).of(tracked.backend());
            next = match tracked.finish_giving_up(backend, known.now) {
                Some(contact) => self.call_given_up(&mut tracked, contact, known),
                None => Next::SampleAt(next_sample),
            };
        }
        match next {
            Next::Idle => {}
            Next::Waiting => self.schedule.note_activity(),
            Next::SampleAt(due) => self.schedule.sample_by(due),
            Next::LookUpTranslation => {
                let output = FlowOutput::LookUpTranslation(
                    tracked.latest.clone().into(),
                    diagnoses::path(&tracked, known).into(),
                );
                self.start_lookup(&mut tracked, output);
            }
            Next::Stalled(symptom, since) | Next::Failed(symptom, since) => {
                let (failure, path) = self.describe(&tracked, symptom, since, known);
                let output = FlowOutput::LookUpFailure(tracked.latest.key, failure.into(), path.into());
                self.start_lookup(&mut tracked, output);
            }
            Next::Over(how) => return self.give_up(&mut tracked, how),
            Next::Abandoned => return self.tell(&tracked, FlowNews::Abandoned),
        }
        self.tracked.insert(tracked.latest.key, tracked);
    }

    /// Ends a stall with the diagnosis that the close calls for. That takes no look-up.
    fn call_given_up(&mut self, tracked: &mut TrackedFlow, contact: Contact, known: &Known) -> Next {
        let how = GivenUp::Closed(Closer::Process);
        if let Some(FlowFault { since, .. }) = tracked.stall() {
            let (failure, path) = self.describe(tracked, Symptom::GivenUp, since, known);
            let failure = Failure { contact, ..failure };
            let diagnosis = self.diagnosis(tracked, causes::judge(&failure, &path), &failure, &path, known);
            tracked.set_stall(Symptom::GivenUp, since, diagnosis);
            self.give_up(tracked, how);
        }
        self.numbered += 1;
        tracked.go_on_as(self.numbered);
        if tracked.latest.phase.is_final() { Next::Over(how) } else { Next::Idle }
    }

    /// A flow that is waiting for a look-up stays, and is missed by later samples.
    fn end_where(&mut self, how: GivenUp, known: &Known, is_gone: impl Fn(&TrackedFlow) -> bool) {
        for (_, mut tracked) in Vec::from_iter(self.tracked.extract_if(.., |_, it| is_gone(it) && it.backlog.is_none()))
        {
            tracked.latest.at = known.now;
            self.give_up(&mut tracked, how);
        }
    }

    fn give_up(&mut self, tracked: &mut TrackedFlow, how: GivenUp) {
        let how = if tracked.was_cancelled() { GivenUp::Cancelled } else { how };
        let stall = tracked.end_stall();
        self.end_fault(tracked, stall, Ending::GivenUp(how));
    }

    fn end_fault(&mut self, tracked: &TrackedFlow, fault: Option<FlowFault>, ending: Ending) {
        let Some(mut fault) = fault else { return };
        fault.until = Some(fault.seen);
        if ending != Ending::GivenUp(GivenUp::Cancelled) {
            self.ended_faults.drain(..(self.ended_faults.len() + 1).saturating_sub(MOST_ENDED_FAULTS));
            self.ended_faults.push_back(fault.clone());
        }
        self.tell(tracked, FlowNews::Ended(fault, ending));
    }

    fn tell(&mut self, tracked: &TrackedFlow, news: FlowNews) {
        self.outputs.push_back(FlowOutput::News(tracked.label.clone(), news));
    }

    fn start_lookup(&mut self, tracked: &mut TrackedFlow, output: FlowOutput) {
        tracked.backlog = Some(Vec::new());
        self.lookups.insert(tracked.latest.key, tracked.latest.asked);
        self.schedule.note_activity();
        self.outputs.push_back(output);
    }

    /// Takes the flow out of the table, with the reports that came meanwhile.
    fn end_lookup(&mut self, key: FlowKey) -> Option<(Box<TrackedFlow>, Vec<Flow>)> {
        self.lookups.remove(&key);
        let backlog = self.tracked.get_mut(&key)?.backlog.take()?;
        Some((self.tracked.remove(&key)?, backlog))
    }

    fn backends_of(&mut self, label: &Label) -> &mut Backends {
        self.backends.entry(label.clone()).or_default()
    }

    fn describe(&mut self, tracked: &TrackedFlow, symptom: Symptom, since: Moment, known: &Known) -> (Failure, Path) {
        diagnoses::describe(tracked, symptom, since, self.backends_of(&tracked.label).of(tracked.backend()), known)
    }

    fn diagnosis(
        &mut self,
        tracked: &TrackedFlow,
        verdict: Verdict,
        failure: &Failure,
        path: &Path,
        known: &Known,
    ) -> Arc<Diagnosis> {
        diagnoses::diagnosis(tracked, verdict, failure, path, self.backends_of(&tracked.label), known).into()
    }
}
