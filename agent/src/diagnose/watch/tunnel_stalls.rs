//! Calls that hang in a tunnel or behind a proxy. They have no connection of their own on this host,
//! so each stands in for a flow, and is judged by how far it has got.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
};

use super::{
    flows::{Ending, FlowFault, FlowNews, GivenUp},
    known::Known,
    label::Label,
    open_calls::OpenCall,
};
use crate::model::{CallId, Closer, Diagnosis, Ends, Moment, Outcome, Pid, Subject, Symptom, TargetNames};

#[derive(Debug, Default)]
pub struct TunnelStalls(BTreeMap<CallId, (Label, FlowFault)>);

impl TunnelStalls {
    pub fn has(&self, id: CallId) -> bool {
        self.0.contains_key(&id)
    }

    pub fn begin(&mut self, id: CallId, label: Label, fault: FlowFault) -> FlowNews {
        self.0.insert(id, (label, fault.clone()));
        FlowNews::Stalled(fault)
    }

    /// `diagnosis` is what the call's whole wait has shown, if it has failed.
    pub fn end(
        &mut self,
        id: CallId,
        outcome: Outcome,
        diagnosis: Option<Diagnosis>,
        at: Moment,
    ) -> Option<(Label, FlowNews)> {
        let (label, stall) = self.0.remove(&id)?;
        let ending = match outcome {
            Outcome::Answered => Ending::Recovered,
            Outcome::Cancelled => Ending::GivenUp(GivenUp::Cancelled),
            Outcome::Rejected | Outcome::AdmittedUnchecked => Ending::GivenUp(GivenUp::Closed(Closer::Process)),
        };
        let subject = stall.diagnosis.subject.clone();
        let diagnosis = diagnosis.map_or(stall.diagnosis, |diagnosis| Diagnosis { subject, ..diagnosis }.into());
        Some((label, FlowNews::Ended(FlowFault { diagnosis, seen: at, until: Some(at), ..stall }, ending)))
    }

    /// For calls whose ends will not be reported.
    pub fn end_where(&mut self, how: GivenUp, now: Moment, is_gone: impl Fn(Pid) -> bool) -> Vec<(Label, FlowNews)> {
        let gone = self.0.extract_if(.., |_, (_, stall)| is_gone(stall.pid));
        let ended = |stall| FlowNews::Ended(FlowFault { seen: now, until: Some(now), ..stall }, Ending::GivenUp(how));
        gone.map(|(_, (label, stall))| (label, ended(stall))).collect()
    }

    pub fn number(&self, id: CallId) -> Option<u64> {
        self.0.get(&id).map(|(_, stall)| stall.flow)
    }

    pub fn labels(&self) -> impl Iterator<Item = &Label> {
        self.0.values().map(|(label, _)| label)
    }
}

/// The stall of an overdue call, with no number yet. `None` for one that has a connection of its own.
pub fn stall_of(call: &OpenCall, known: &Known) -> Option<FlowFault> {
    let (process, server) = (known.scope.process(call.pid)?, call.server.as_ref()?);
    let verdict = call.route.verdict_by_stage(process, Some(server), &server.name(), known.now)?;
    let listed = || known.scope.addresses_of(process, server).first().copied();
    let asked =
        call.route.destination().or_else(listed).unwrap_or(SocketAddr::from((Ipv4Addr::UNSPECIFIED, server.port())));
    let unlisted = || TargetNames {
        target: Some(known.scope.row_name(process.netns, server)),
        service: server.service().cloned(),
        webhooks: vec![call.webhook.clone()],
        ..TargetNames::default()
    };
    let target = known.scope.target_of_server(process.netns, server);
    let names = target.map_or_else(unlisted, |target| target.names(call.route.destination()));
    let subject = Subject { process: Some(process.name()), ends: Ends { dst: Some(asked), ..Ends::default() }, names };
    Some(FlowFault {
        pid: call.pid,
        key: None,
        asked,
        flow: 0,
        source: None,
        symptom: Symptom::Unanswered,
        in_handshake: false,
        since: call.started,
        seen: known.now,
        until: None,
        diagnosis: known.fit_to_pod(verdict.logged(call).about(subject)).into(),
    })
}
