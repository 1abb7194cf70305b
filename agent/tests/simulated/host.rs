//! A master's network. It answers the queries that the kernel, a dial or the apiserver would.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use hookwatch::{
    diagnose::{
        check::{Apiserver, Caller},
        lookup::{Dialler, Kernel},
    },
    model::*,
};
use ipnet::IpNet;

use crate::cluster::{CLUSTER_IP, PODS, SOURCE, WEBHOOK};

/// All of it works until a test changes a member.
#[derive(Default)]
pub struct Host {
    pub unrouted: Vec<IpNet>,
    /// A routing rule refuses this user's packets.
    pub refused_user: Option<u32>,
    pub has_no_carrier: bool,
    /// Its kernel answers no query.
    pub is_silent: bool,
    /// The name of its one device, if not `eth0`.
    pub device: Option<&'static str>,
    pub has_no_service_rule: bool,
    pub dials: BTreeMap<SocketAddr, DialOutcome>,
    /// By the pod's name.
    pub relays: BTreeMap<&'static str, Relayed>,
    /// What the apiserver's counters show at their second reading.
    pub counts: ApiserverCounts,
    /// To a dry-run request.
    pub reply: Option<TestReply>,
    pub calls_made: std::cell::Cell<usize>,
    pub review: Option<PodReview>,
    /// The API's words for a new pod.
    pub refusal: Option<&'static str>,
    pub dossier: Dossier,
}

impl Host {
    fn link(&self) -> Link {
        Link {
            index: 2,
            name: self.device.unwrap_or("eth0").into(),
            up: true,
            carrier: !self.has_no_carrier,
            loopback: false,
            tunnel: None,
        }
    }

    pub fn answer(&self, query: &Query) -> Answer {
        match query {
            Query::Kernel(..) if self.is_silent => Answer::Unavailable,
            Query::Kernel(_, query) => self.answer_as_the_kernel(*query),
            Query::OuterDrop(..) | Query::Probe(..) => Answer::Unavailable,
        }
    }

    fn answer_as_the_kernel(&self, query: KernelQuery) -> Answer {
        match query {
            KernelQuery::Route { to, sender } => Answer::Route(self.route(to, sender)),
            KernelQuery::Interfaces => {
                let addresses = vec![Address { ip: SOURCE.ip(), device: 2, tentative: false }];
                Answer::Interfaces(Arc::new(Interfaces { links: vec![self.link()], addresses }))
            }
            KernelQuery::Tracking { from, to } => {
                let backend = if to == CLUSTER_IP && !self.has_no_service_rule { PODS[0] } else { to };
                Answer::Tracking(Tracking::Entry(Entry { backend, source: from, syn_answered: false }))
            }
            KernelQuery::Neighbour { .. } => Answer::NeighbourSilent(false),
            KernelQuery::MarkedRoutes { .. } => Answer::MarkedRoutes(Vec::new()),
            KernelQuery::Blackhole { .. } | KernelQuery::FarNode { .. } | KernelQuery::ConntrackUsage => {
                Answer::Unavailable
            }
        }
    }

    fn route(&self, to: SocketAddr, sender: Sender) -> Route {
        if to.is_ipv6() || self.unrouted.iter().any(|range| range.contains(&to.ip())) {
            return Route::Refused(Refusal::Missing);
        }
        if sender.uid.is_some() && sender.uid == self.refused_user {
            return Route::Refused(Refusal::Prohibit);
        }
        let via = Some([192, 0, 2, 254].into());
        Route::Found(NextHop { link: self.link(), via, source: Some(SOURCE.ip()), local: to.ip() == SOURCE.ip() })
    }
}

impl Kernel for Host {
    async fn ask(&self, query: Query) -> Answer {
        self.answer(&query)
    }
}

impl Dialler for Host {
    async fn dial(&self, dial: &Dial) -> Dialled {
        Dialled { outcome: self.handshake(dial, None).await, source: Some(SOURCE), flow: None }
    }
}

impl Caller for Host {
    async fn call(&self, _: &Webhook) -> TestCall {
        self.calls_made.update(|count| count + 1);
        let reply = self.reply.clone().unwrap_or(TestReply::Admitted);
        TestCall::Made { request: "a dry run".into(), reply, took: Duration::from_millis(5) }
    }

    async fn review_at(&self, _: &Webhook, _: &PodPort) -> PodReview {
        self.review.unwrap_or(PodReview::Untold)
    }

    async fn refusal_of_a_pod(&self, _: &Workload) -> Option<OutsideText> {
        self.refusal.map(OutsideText::from)
    }
}

impl Apiserver for Host {
    async fn relay(&self, relay: &Relay) -> Relayed {
        self.relays.get(relay.to.pod.as_str()).cloned().unwrap_or(relayed(RelayReply::Answered(404)))
    }

    async fn handshake(&self, dial: &Dial, _: Option<&PodPort>) -> DialOutcome {
        let passed = DialOutcome::Passed { took: Duration::from_millis(2), certificate: valid_for(365), served: None };
        self.dials.get(&dial.address).cloned().unwrap_or(passed)
    }

    async fn dossiers(&self, requests: Vec<DossierRequest>) -> Vec<(Arc<str>, Dossier)> {
        requests.into_iter().map(|request| (request.target, self.dossier.clone())).collect()
    }

    async fn counters_again(&self, _: &Counters, _: Duration) -> Result<Counters, String> {
        Ok(counters(self.counts))
    }
}

pub fn counters(counts: ApiserverCounts) -> Counters {
    let outcomes = [
        (Outcome::Answered, counts.calls - counts.failed()),
        (Outcome::Rejected, counts.rejected),
        (Outcome::AdmittedUnchecked, counts.admitted_unchecked),
    ];
    let tally = Tally::from_iter(outcomes.map(|(outcome, count)| (Figure::Ended(outcome), count)));
    let webhooks = [((WebhookKind::Validating, WEBHOOK.to_owned()), tally)].into();
    Counters { read_at: std::time::Instant::now(), process_start: None, webhooks, failed_tests: 0, rounds_of_tests: 0 }
}

pub fn valid_for(days: u64) -> CertificateVerdict {
    CertificateVerdict::Valid(Validity {
        left: Duration::from_hours(24 * days),
        whole: Duration::from_hours(8760),
        is_an_authoritys: false,
    })
}

pub fn relayed(https: RelayReply) -> Relayed {
    Relayed { https, plain: None, other_port: None, tunnel: None }
}

pub fn failed_dial(symptom: Symptom) -> DialOutcome {
    DialOutcome::Failed { symptom, tcp: None }
}
