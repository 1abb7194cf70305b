//! The cause of a failed call: from its error where that says enough, and otherwise from its flow.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::{
    accounting::Accounting,
    availability,
    carrier::Carrier,
    flows::{FlowFault, Flows},
    known::Known,
    open_calls::EndedCall,
};
use crate::{
    diagnose::{
        causes::{self, Verdict, by_error, egress, proxy, unknown, webhook},
        lookup::{Failure, Observer, Path},
        targets::Target,
    },
    model::{
        AnswerFault, CLOCK_SLACK, CallError, CallId, CallStage, Cause, Command, Diagnosis, Egress, Ends, ErrorKind,
        Evidence, Moment, Subject, Symptom, TlsFault, TunnelError, WebhookAddress, fix,
    },
};

/// A call that timed out waits this long for the verdict on its flow's close.
const WAIT_FOR_FLOW: Duration = Duration::from_millis(40);
/// Once that close has been seen, it waits for as long as a far backend may take to acknowledge.
const LONGEST_WAIT: Duration = Duration::from_millis(600);
/// The apiserver gives this long to a webhook that has no timeout of its own.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const LOOK_AGAIN: Duration = Duration::from_millis(10);
/// Each so many calls that wait make every one of them wait that much longer for its next look.
const CALLS_FOR_EACH_DELAY: usize = 128;
/// While no more calls than this are waiting, each is looked at after every report, and not only when it is due.
const FEW: usize = 16;
/// Of the flows that are like a call's own, only so many are compared.
const MOST_COMPARED: usize = 64;

#[derive(Debug)]
pub struct UnexplainedCall {
    pub call: EndedCall,
    pub error: CallError,
    pub id: CallId,
}

pub enum Explained {
    By(Box<Diagnosis>),
    /// Its dial went to an address that was not watched yet.
    AfterLookUp(Box<Failure>, Box<Path>),
}

/// When to try again, since a flow may yet explain the call.
struct NotBefore(Moment);

#[derive(Debug, Default)]
pub struct FailedCalls {
    /// By when each is next to be looked at.
    waiting: BTreeMap<(Moment, CallId), UnexplainedCall>,
}

impl FailedCalls {
    pub fn add(&mut self, call: UnexplainedCall) {
        self.waiting.insert((call.call.ended, call.id), call);
    }

    /// When [`Self::explain`] is next due.
    pub fn deadline(&self) -> Option<Moment> {
        self.waiting.keys().next().map(|(due, _)| *due)
    }

    /// Takes out the calls that need wait no longer.
    pub fn explain(
        &mut self,
        flows: &Flows,
        accounting: &Accounting,
        known: &Known,
    ) -> Vec<(UnexplainedCall, Explained)> {
        let delay = LOOK_AGAIN * (self.waiting.len() / CALLS_FOR_EACH_DELAY) as u32;
        let later = if self.waiting.len() > FEW {
            self.waiting.split_off(&(known.now, CallId(u64::MAX)))
        } else {
            BTreeMap::new()
        };
        let mut explained = Vec::new();
        for failed in std::mem::replace(&mut self.waiting, later).into_values() {
            match (Inquiry { failed: &failed, call: &failed.call, flows, accounting, known }).explain() {
                Ok(explanation) => explained.push((failed, explanation)),
                Err(NotBefore(moment)) => drop(self.waiting.insert((moment + delay, failed.id), failed)),
            }
        }
        explained
    }
}

/// One failed call, with all that may explain it.
struct Inquiry<'a> {
    failed: &'a UnexplainedCall,
    call: &'a EndedCall,
    flows: &'a Flows,
    accounting: &'a Accounting,
    known: &'a Known,
}

impl Inquiry<'_> {
    fn explain(&self) -> Result<Explained, NotBefore> {
        let EndedCall { process, server, route, webhook, ended, .. } = self.call;
        // A flow that is being looked up may be the one that explains it.
        if self.flows.is_looking_up(route.destination()) {
            return Err(NotBefore(self.known.now + LOOK_AGAIN));
        }
        let ran_out = self.call.took() + CLOCK_SLACK >= webhook.timeout().unwrap_or(DEFAULT_TIMEOUT);
        let by_the_proxy = |status| proxy::call_failed(&process.profile, server.as_ref(), &self.who(), status);
        let verdict = match self.failed.error.kind {
            ErrorKind::DialTimeout | ErrorKind::Dial { .. } if route.egress().is_indirect() => {
                return self.tunnel_failed();
            }
            ErrorKind::Deadline | ErrorKind::Timeout | ErrorKind::DialTimeout | ErrorKind::HandshakeTimeout => {
                return self.timed_out();
            }
            // As a call is given up, the webhook may still get in an empty answer or a close.
            // And the error of a conversion often cannot be read.
            ErrorKind::BadResponse(_)
            | ErrorKind::UnusableAnswer(AnswerFault::Conversion)
            | ErrorKind::Closed
            | ErrorKind::Other
                if ran_out =>
            {
                return self.timed_out();
            }
            ErrorKind::BadResponse(Some(503)) if route.carrier == Carrier::Aggregator => {
                return Ok(self.aggregator_refused());
            }
            ErrorKind::ApiUnavailable => return Ok(self.aggregator_refused()),
            ErrorKind::Dial { address, errno } => return Ok(self.dial_failed(address, errno)),
            ErrorKind::Tunnel(_) => return self.tunnel_failed(),
            ErrorKind::Closed | ErrorKind::NotTls if egress::is_late_error(route.egress(), route.stage(*ended)) => {
                egress::backend_unreachable(route.egress(), self.who())
            }
            ErrorKind::Closed => return Ok(self.closed()),
            ErrorKind::Proxy => by_the_proxy(None),
            ErrorKind::ProxyRefused(status) => by_the_proxy(Some(status)),
            ErrorKind::ServiceMissing | ErrorKind::NoEndpoints | ErrorKind::UnusableAnswer(AnswerFault::Conversion) => {
                self.fault_of_the_service().unwrap_or_else(|| self.by_error())
            }
            _ => self.by_error(),
        };
        Ok(self.by_verdict(verdict))
    }

    fn timed_out(&self) -> Result<Explained, NotBefore> {
        let (now, ended) = (self.known.now, self.call.ended);
        match self.best_flow(|fault| self.was_held_up_by(fault)) {
            // A close that came as the call was given up is the webhook's reaction, and not the cause.
            Some(fault) if fault.diagnosis.cause == Cause::Reset && !fault.in_handshake => {
                Ok(self.by_verdict(webhook::given_up(self.who())))
            }
            Some(fault) => {
                // Whether the webhook was slow or the network died shows only in the close.
                let awaits_the_close = fault.symptom == Symptom::Unanswered && fault.until.is_none();
                let patience = || if self.flows.is_giving_up(&fault) { LONGEST_WAIT } else { WAIT_FOR_FLOW };
                if awaits_the_close && now < ended + patience() {
                    return Err(NotBefore(now + LOOK_AGAIN));
                }
                Ok(self.by_flow(&fault))
            }
            None if now < ended + WAIT_FOR_FLOW => Err(NotBefore(ended + WAIT_FOR_FLOW)),
            None => {
                let EndedCall { process, server, route, .. } = self.call;
                let by_stage = || route.verdict_by_stage(process, server.as_ref(), &self.who(), ended);
                Ok(self.by_verdict(self.fault_of_the_service().or_else(by_stage).unwrap_or_else(|| self.unexplained())))
            }
        }
    }

    fn dial_failed(&self, address: Option<SocketAddr>, errno: Option<i32>) -> Explained {
        let is_its_dial = |fault: &FlowFault| {
            fault.symptom.while_connecting()
                && self.saw_the_end_of(fault)
                && address.is_none_or(|address| fault.asked == address)
        };
        match (self.best_flow(is_its_dial), address.zip(errno)) {
            (Some(fault), _) if fault.diagnosis.cause != Cause::Unknown || errno.is_none() => self.by_flow(&fault),
            (_, Some((address, errno))) => {
                let failure = Failure::new(symptom_of_dial(address, errno), Observer::Nobody);
                Explained::AfterLookUp(failure.into(), self.known.path(&self.call.process, address).into())
            }
            _ => self.by_verdict(self.unexplained()),
        }
    }

    /// For an error that a tunnel has given, or that has come of dialling it.
    fn tunnel_failed(&self) -> Result<Explained, NotBefore> {
        let (route, error) = (&self.call.route, &self.failed.error);
        let is_the_tunnels_address = match error.kind {
            _ if route.way.is_some() => route.way.is_some_and(|way| way.stage == CallStage::Dialling),
            ErrorKind::Dial { address, .. } => address.is_none_or(|address| address.ip().is_loopback()),
            _ => false,
        };
        if is_the_tunnels_address && !matches!(error.kind, ErrorKind::Tunnel(_)) {
            return Ok(self.by_verdict(egress::tunnel_failed(route.egress(), self.who()).quoting(Some(&error.text))));
        }
        // A proxy on this host says only that its own dial failed, and that dial is a flow.
        let is_on_this_host = matches!(route.egress(), Egress::Proxy(_) | Egress::OwnProxy);
        if is_on_this_host
            && matches!(error.kind, ErrorKind::Tunnel(TunnelError::PodUnreachable | TunnelError::PodSilent))
        {
            match self.best_flow(|fault| self.saw_the_end_of(fault)) {
                Some(fault) => return Ok(self.by_flow(&fault)),
                None if self.known.now < self.call.ended + WAIT_FOR_FLOW => {
                    return Err(NotBefore(self.known.now + LOOK_AGAIN));
                }
                None => {}
            }
        }
        Ok(self.by_verdict(self.fault_of_the_service().unwrap_or_else(|| self.by_error())))
    }

    fn closed(&self) -> Explained {
        let is_the_close = |fault: &FlowFault| {
            matches!(fault.symptom, Symptom::PeerClosed | Symptom::PeerReset) && self.saw_the_end_of(fault)
        };
        let in_handshake = self.call.route.way.is_some_and(|way| way.stage == CallStage::Handshaking);
        match self.best_flow(is_the_close) {
            Some(fault) if !fault.in_handshake || fault.diagnosis.cause != Cause::Reset => self.by_flow(&fault),
            fault if fault.is_some() || in_handshake => {
                self.by_verdict(causes::tls::tls_failed(self.who(), self.call.webhook.kind, &TlsFault::HungUp))
            }
            _ if self.call.route.egress().is_tunnel() => {
                let who = format!("{}, or the tunnel to it,", self.who());
                self.by_verdict(webhook::ended_early(who, "closed"))
            }
            _ => self.by_verdict(self.by_error()),
        }
    }

    /// The aggregator answers 503 for an API that it cannot reach, with no dial for this call.
    fn aggregator_refused(&self) -> Explained {
        let (process, flows, known) = (&self.call.process, self.flows, self.known);
        let by_its_test = |target| {
            availability::diagnosis(target, flows, known)
                .or_else(|| availability::latest_fault(process, target, flows, known))
        };
        match (self.fault_of_the_service(), self.target().and_then(by_its_test)) {
            (Some(verdict), _) => self.by_verdict(verdict),
            (None, Some(diagnosis)) => Explained::By(diagnosis.into()),
            (None, None) if self.call.route.carrier == Carrier::Aggregator => self.by_verdict(self.by_error()),
            (None, None) => self.by_verdict(causes::availability::api_unavailable(&self.call.webhook.name)),
        }
    }

    fn target(&self) -> Option<&Target> {
        self.call.target(&self.known.scope)
    }

    fn pod(&self) -> Option<&str> {
        self.target()?.endpoint(self.call.backend?)?.pod.as_deref()
    }

    /// The server, with its pod if that is known.
    fn who(&self) -> String {
        let server = self.call.server_name();
        self.pod().map_or(server.clone(), |pod| format!("{server} (pod {pod})"))
    }

    fn by_error(&self) -> Verdict {
        let EndedCall { webhook, server, route, .. } = self.call;
        let listed = self
            .known
            .scope
            .called(webhook, server.as_ref())
            .filter(|it| it.served_by.is_none() && self.target().is_some());
        let error = listed.map_or_else(
            || self.failed.error.clone(),
            |listed| by_error::made_exact(&self.failed.error, listed, self.known.time),
        );
        by_error::verdict(&error, webhook.kind, server.as_ref(), &self.who(), route.egress())
            .unwrap_or_else(|| self.unexplained())
    }

    /// What the cluster's current view says is wrong.
    fn fault_of_the_service(&self) -> Option<Verdict> {
        let target = self.target().filter(|target| !target.stale)?;
        causes::fault_of_the_target(target, &[&self.call.process.profile])
    }

    fn unexplained(&self) -> Verdict {
        self.fault_of_the_service().unwrap_or_else(|| unknown::unexplained(self.who(), &self.failed.error.text))
    }

    fn by_verdict(&self, mut verdict: Verdict) -> Explained {
        let backends = self.accounting.siblings_that_work(self.call);
        if !backends.is_empty() {
            verdict = verdict.with(Evidence::OthersAnswer { backends });
            let service = self.call.server.as_ref().and_then(WebhookAddress::service);
            if let Some((service, pod)) = service.zip(self.pod()) {
                let logs = Command::kubectl_in(service.parts().0, "logs").arg(pod);
                verdict = verdict.first(fix!["Only this pod fails: see ", logs, ", and replace it if need be"]);
            }
        }
        let names = self.target().map(|target| target.names(self.call.backend)).unwrap_or_default();
        let ends = Ends { backend: self.call.backend, dst: self.call.route.destination(), ..Ends::default() };
        let subject = Subject { process: Some(self.call.process.name()), ends, names };
        let verdict = verdict.logged((&self.call.webhook, &self.failed.error, self.call.took()));
        Explained::By(self.known.fit_to_pod(verdict.about(subject)).into())
    }

    fn by_flow(&self, fault: &FlowFault) -> Explained {
        let (webhook, error) = (&self.call.webhook.name, &self.failed.error);
        tracing::debug!(
            "a call to {webhook} takes the verdict {} of flow {}; facts: {error:?}",
            fault.diagnosis.cause,
            fault.flow
        );
        Explained::By(fault.own_diagnosis().into())
    }

    fn saw_the_end_of(&self, fault: &FlowFault) -> bool {
        fault.until.is_some_and(|until| (self.call.started..=self.call.ended + CLOCK_SLACK).contains(&until))
    }

    /// Whether a fault lasted for a fair part of the call.
    fn was_held_up_by(&self, fault: &FlowFault) -> bool {
        let EndedCall { started, ended, .. } = *self.call;
        let overlap = fault.until.unwrap_or(ended).min(ended).since(fault.since.max(started));
        overlap >= self.call.took() / 4
    }

    /// That of the call's own flow. Failing that, flows to its server are alike, unless they lead to
    /// another pod: the one is taken whose fault began closest to the call's start.
    fn best_flow(&self, fits: impl Fn(&FlowFault) -> bool) -> Option<FlowFault> {
        let EndedCall { process, server, route, backend, started, .. } = self.call;
        let own = route.own_socket().and_then(|socket| self.flows.faults_of(process.pid, socket).find(&fits));
        if own.is_some() {
            return own;
        }
        let listed =
            || server.as_ref().map(|server| self.known.scope.addresses_of(process, server)).unwrap_or_default();
        let addresses = route.destination().map_or_else(listed, |address| vec![address]);
        let is_alike = |fault: &FlowFault| {
            let far_end = fault.diagnosis.subject.ends.backend.unwrap_or(fault.asked);
            addresses.contains(&fault.asked) && backend.is_none_or(|backend| backend == far_end) && fits(fault)
        };
        let ended = self.flows.ended_faults(process.pid).rev().filter(|fault| is_alike(fault)).take(MOST_COMPARED);
        let stalled = self.flows.stalls(process.pid).filter(is_alike).take(MOST_COMPARED);
        ended.cloned().chain(stalled).min_by_key(|fault| fault.since.0.abs_diff(started.0))
    }
}

fn symptom_of_dial(address: SocketAddr, errno: i32) -> Symptom {
    match errno {
        libc::ECONNREFUSED => Symptom::SynReset,
        libc::EHOSTUNREACH | libc::ENETUNREACH => Symptom::SynError(errno),
        // ICMPv6's "administratively prohibited" gives this too.
        libc::EACCES if address.is_ipv6() => Symptom::SynError(errno),
        _ => Symptom::NeverSent,
    }
}
