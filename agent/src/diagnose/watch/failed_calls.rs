//! The cause of a failed call: from its error where that says enough, and otherwise from its flow.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::{
    flows::{CallAddresses, FlowFault, Flows},
    known::Known,
    open_calls::EndedCall,
};
use crate::{
    diagnose::{
        causes::{Verdict, configuration, egress, endpoints, proxy, unknown, webhook},
        lookup::{Failure, Observer, Path},
        targets::Target,
    },
    model::{
        CLOCK_SLACK, CallError, CallId, Cause, Egress, ErrorKind, Finding, Moment, Subject, Symptom, TlsFault,
        WebhookAddress,
    },
};

/// A call that timed out waits this long for the verdict on its flow's close.
const WAIT_FOR_FLOW: Duration = Duration::from_millis(40);
/// Once that close has been seen, it waits for as long as a far backend may take to acknowledge.
const LONGEST_WAIT: Duration = Duration::from_millis(600);
/// The apiserver gives every conversion this long.
const CONVERSION_TIMEOUT: Duration = Duration::from_secs(30);
/// The aggregator refuses calls with no dial of their own, so a flow that failed this lately explains them.
const FAULT_EXPLAINS_FOR: Duration = Duration::from_secs(30);
const LOOK_AGAIN: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct UnexplainedCall {
    pub call: EndedCall,
    pub error: CallError,
    /// The number of the flow that carried it.
    pub flow: Option<u64>,
}

pub enum Explained {
    By(Box<Finding>),
    /// Its dial went to an address that was not watched yet.
    AfterLookUp(Box<Failure>, Box<Path>),
}

/// When to try again, since a flow may yet explain the call.
struct NotBefore(Moment);

#[derive(Debug, Default)]
pub struct FailedCalls {
    waiting: BTreeMap<CallId, UnexplainedCall>,
    due: Option<Moment>,
}

impl FailedCalls {
    pub fn add(&mut self, id: CallId, call: UnexplainedCall) {
        self.due = Some(call.call.ended);
        self.waiting.insert(id, call);
    }

    /// When [`Self::explain`] is next due.
    pub fn deadline(&self) -> Option<Moment> {
        self.due
    }

    /// Takes out the calls that need wait no longer.
    pub fn explain(&mut self, flows: &Flows, known: &Known) -> Vec<(UnexplainedCall, Explained)> {
        let mut explained = Vec::new();
        self.due = None;
        for (id, failed) in std::mem::take(&mut self.waiting) {
            match (Inquiry { failed: &failed, call: &failed.call, flows, known }).explain() {
                Ok(explanation) => explained.push((failed, explanation)),
                Err(NotBefore(moment)) => {
                    self.due = Some(self.due.map_or(moment, |due| due.min(moment)));
                    self.waiting.insert(id, failed);
                }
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
    known: &'a Known,
}

impl Inquiry<'_> {
    fn explain(&self) -> Result<Explained, NotBefore> {
        let (who, server) = (self.call.server_name(), self.call.server.as_ref());
        let host = || server.map_or(who.clone(), WebhookAddress::host);
        let ran_out = self.call.took() + CLOCK_SLACK >= self.call.webhook.timeout().unwrap_or(CONVERSION_TIMEOUT);
        let verdict = match self.failed.error.kind {
            ErrorKind::Timeout | ErrorKind::DialTimeout | ErrorKind::HandshakeTimeout => return self.timed_out(),
            // As a call is given up, the webhook may still get in an empty answer or a close.
            // And the error of a conversion often cannot be read.
            ErrorKind::BadResponse(_) | ErrorKind::Closed | ErrorKind::Other if ran_out => return self.timed_out(),
            ErrorKind::BadResponse(Some(503)) if self.is_relayed() => return Ok(self.aggregator_refused()),
            ErrorKind::Dial { address, errno } => return Ok(self.dial_failed(address, errno)),
            ErrorKind::Egress(address) => return self.egress_failed(address),
            ErrorKind::Closed => return Ok(self.closed()),
            ErrorKind::Certificate(ref fault) => configuration::certificate_invalid(&who, &host(), fault),
            ErrorKind::NotTls => webhook::not_tls(&who),
            ErrorKind::Tls => webhook::tls_failed(&who, None),
            ErrorKind::BadResponse(status) => webhook::bad_response(&who, status, &self.failed.error.text),
            ErrorKind::Dns => configuration::name_unresolved(&host()),
            ErrorKind::ServiceMissing => match (self.fault_of_the_service(), server) {
                (None, Some(server)) => configuration::service_lacking(server, "does not exist, or lacks that port"),
                _ => self.unexplained(),
            },
            ErrorKind::NoEndpoints => match (self.fault_of_the_service(), server.and_then(WebhookAddress::service)) {
                (None, Some(service)) => endpoints::service_empty(service),
                _ => self.unexplained(),
            },
            ErrorKind::ServiceUnusable => configuration::service_unusable(&who),
            ErrorKind::Proxy => proxy::call_failed(&self.call.process.profile, &who),
            ErrorKind::Other => self.unexplained(),
        };
        Ok(self.by_verdict(verdict))
    }

    fn timed_out(&self) -> Result<Explained, NotBefore> {
        let (now, ended) = (self.known.now, self.call.ended);
        match self.best_flow(|fault| self.was_held_up_by(fault)) {
            // A close that came as the call was given up is the webhook's reaction, and not the cause.
            Some(fault) if fault.finding.cause == Cause::Reset && !fault.in_handshake => {
                Ok(self.by_verdict(webhook::given_up(self.call.server_name())))
            }
            Some(fault) => {
                // Whether the webhook was slow or the network died shows only in the close.
                let awaits_the_close = fault.symptom == Symptom::Unanswered && fault.until.is_none();
                let patience = || if self.flows.is_giving_up(fault.flow) { LONGEST_WAIT } else { WAIT_FOR_FLOW };
                if awaits_the_close && now < ended + patience() {
                    return Err(NotBefore(now + LOOK_AGAIN));
                }
                Ok(self.by_flow(&fault))
            }
            None if now < ended + WAIT_FOR_FLOW => Err(NotBefore(ended + WAIT_FOR_FLOW)),
            None if self.egress() == Egress::Tunnel => Ok(self.by_verdict(egress::timed_out(&self.call.server_name()))),
            None => Ok(self.by_verdict(self.unexplained())),
        }
    }

    fn dial_failed(&self, address: Option<SocketAddr>, errno: Option<i32>) -> Explained {
        let from_the_far_end = address.filter(|address| !address.ip().is_loopback());
        match (self.egress(), from_the_far_end) {
            (Egress::Direct | Egress::Unreadable, _) => {}
            (Egress::Tunnel, Some(pod)) if errno == Some(libc::ECONNREFUSED) => {
                return self.by_verdict(webhook::not_listening(pod));
            }
            (Egress::Tunnel, Some(pod)) => {
                return self.by_verdict(egress::unreachable_from_agent(pod, &self.failed.error.text));
            }
            (egress, _) => return self.by_verdict(egress::tunnel_failed(egress, &self.call.server_name())),
        }
        let fault = match address {
            Some(address) => self.last_ended(address, |fault| fault.symptom.while_connecting()).cloned(),
            None => self.best_flow(|fault| fault.symptom.while_connecting() && self.saw_the_end_of(fault)),
        };
        match (fault, address.zip(errno)) {
            (Some(fault), _) if fault.finding.cause != Cause::Unknown || errno.is_none() => self.by_flow(&fault),
            (_, Some((address, errno))) => {
                let failure = Failure::new(symptom_of_dial(address, errno), Observer::Nobody);
                Explained::AfterLookUp(failure.into(), self.known.path(&self.call.process, address).into())
            }
            _ => self.by_verdict(self.unexplained()),
        }
    }

    /// A proxy on this host says only that its own dial failed, and that dial is a flow.
    fn egress_failed(&self, address: Option<SocketAddr>) -> Result<Explained, NotBefore> {
        let egress = self.call.process.profile.egress;
        match address.and_then(|address| self.last_ended(address, |_| true)) {
            Some(fault) => Ok(self.by_flow(fault)),
            None if address.is_some()
                && egress != Egress::Tunnel
                && self.known.now < self.call.ended + WAIT_FOR_FLOW =>
            {
                Err(NotBefore(self.known.now + LOOK_AGAIN))
            }
            None => Ok(self.by_verdict(egress::tunnel_failed(egress, &self.call.server_name()))),
        }
    }

    fn closed(&self) -> Explained {
        let is_the_close = |fault: &FlowFault| {
            matches!(fault.symptom, Symptom::PeerClosed | Symptom::PeerReset) && self.saw_the_end_of(fault)
        };
        match self.best_flow(is_the_close) {
            Some(fault) if fault.in_handshake && fault.finding.cause == Cause::Reset => {
                self.by_verdict(webhook::tls_failed(self.call.server_name(), Some(&TlsFault::HungUp)))
            }
            Some(fault) => self.by_flow(&fault),
            None => self.by_verdict(webhook::ended_early(self.call.server_name(), "closed")),
        }
    }

    /// Whether the call went through the apiserver itself, to an aggregated API.
    fn is_relayed(&self) -> bool {
        let mut namesakes = self.known.scope.webhooks_named(&self.call.webhook.name);
        namesakes.any(|listed| listed.served_by.is_some() && listed.id.is(&self.call.webhook))
    }

    /// The aggregator answers 503 for an API that it cannot reach, and the last flow to that says why.
    fn aggregator_refused(&self) -> Explained {
        let is_recent =
            |fault: &FlowFault| fault.until.is_none_or(|until| self.call.ended.since(until) < FAULT_EXPLAINS_FOR);
        match (self.fault_of_the_service(), self.best_flow(is_recent)) {
            (None, Some(fault)) => self.by_flow(&fault),
            _ => self.by_verdict(self.unexplained()),
        }
    }

    /// An egress selector applies to Services, and not to a webhook's own URL.
    fn egress(&self) -> Egress {
        let is_for_a_url = self.call.server.as_ref().is_some_and(|server| server.service().is_none());
        if is_for_a_url { Egress::Direct } else { self.call.process.profile.egress }
    }

    fn target(&self) -> Option<&Target> {
        self.known.scope.target_of_server(self.call.process.netns, self.call.server.as_ref()?).map(AsRef::as_ref)
    }

    /// What the cluster's current view says is wrong.
    fn fault_of_the_service(&self) -> Option<Verdict> {
        let target = self.target().filter(|target| !target.stale)?;
        let is_proxied = proxy::carries_url(&self.call.process.profile, &target.server);
        configuration::service_missing(target)
            .or_else(|| configuration::host_without_address(target).filter(|_| !is_proxied))
            .or_else(|| endpoints::no_endpoints(target))
    }

    fn unexplained(&self) -> Verdict {
        self.fault_of_the_service()
            .unwrap_or_else(|| unknown::unexplained(self.call.server_name(), &self.failed.error.text))
    }

    fn by_verdict(&self, verdict: Verdict) -> Explained {
        let subject = self.target().map_or_else(Subject::default, Target::subject);
        Explained::By(verdict.logged((&self.call.webhook, &self.failed.error, self.call.took())).about(subject).into())
    }

    fn by_flow(&self, fault: &FlowFault) -> Explained {
        let (webhook, error) = (&self.call.webhook.name, &self.failed.error);
        tracing::debug!(
            "a call to {webhook} takes the verdict {} of flow {}; facts: {error:?}",
            fault.finding.cause,
            fault.flow
        );
        Explained::By(fault.own_finding().into())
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

    /// The latest fault of a flow to an address that ended during the call.
    fn last_ended(&self, address: SocketAddr, fits: impl Fn(&FlowFault) -> bool) -> Option<&FlowFault> {
        let mut faults = self.flows.ended_faults(self.call.process.pid);
        faults.rfind(|fault| fault.asked == address && self.saw_the_end_of(fault) && fits(fault))
    }

    /// The flow that carried the call, or else the one to its webhook whose fault began closest to its start.
    fn best_flow(&self, fits: impl Fn(&FlowFault) -> bool) -> Option<FlowFault> {
        let EndedCall { process, server, started, .. } = self.call;
        let ended = self.flows.ended_faults(process.pid).filter(|fault| fits(fault)).cloned();
        let mut faults = Vec::from_iter(ended.chain(self.flows.stalls(process.pid).filter(&fits)));
        if let Some(own) = faults.iter().rposition(|fault| Some(fault.flow) == self.failed.flow) {
            return Some(faults.swap_remove(own));
        }
        let addresses = CallAddresses::new(&self.known.scope, process, server.as_ref(), *started);
        faults.retain(|fault| addresses.admits(fault.asked, fault.since));
        if addresses.is_in_doubt(faults.iter().map(|fault| fault.asked)) {
            return None;
        }
        faults.into_iter().min_by_key(|fault| fault.since.0.abs_diff(started.0))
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
