//! Running one round of tests, with as little load on the control plane as will do.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::Mutex;

use crate::{
    diagnose::{
        Round,
        check::{Apiserver, Results},
    },
    model::{Counters, Dial, DialOutcome, DossierRequest, PodPort, Readings, Relay, Relayed, Trust},
    observe::{
        cluster::{Connector, Credentials, apiservers::Apiservers, dossier::Gathered, relay::PodDialler},
        dial,
    },
};

/// The tests of a whole round are spread over a fifth of the interval, and no further apart than this.
const LONGEST_GAP: Duration = Duration::from_millis(50);
/// About so many certificates are fetched in a round. With more pods, each has its turn in some rounds.
const CERTIFICATES_IN_A_ROUND: u32 = 50;

type HandshakeKey = (SocketAddr, String, Trust);

pub struct Tester {
    credentials: Credentials,
    interval: Duration,
    connector: RefCell<Connector>,
    is_connector_stale: Cell<bool>,
    apiservers: Mutex<Apiservers>,
    next_start: Cell<tokio::time::Instant>,
    /// The handshakes that have passed, and until when each stands.
    passed: RefCell<BTreeMap<HandshakeKey, (Instant, DialOutcome)>>,
}

impl Tester {
    pub async fn new(credentials: Credentials, interval: Duration) -> Result<Self> {
        Ok(Self {
            connector: credentials.connector().await?.into(),
            is_connector_stale: false.into(),
            credentials,
            interval,
            apiservers: Mutex::default(),
            next_start: tokio::time::Instant::now().into(),
            passed: RefCell::default(),
        })
    }

    /// They may have expired, and have been renewed in place.
    pub fn read_credentials_again(&self) {
        self.is_connector_stale.set(true);
    }

    pub async fn run(&self, round: Round) -> (Results, Option<Result<Readings, String>>) {
        let mut apiservers = self.apiservers.lock().await;
        tokio::time::sleep_until(self.next_start.get()).await;
        if self.is_connector_stale.get()
            && let Ok(connector) = self.credentials.connector().await
        {
            self.is_connector_stale.set(false);
            self.connector.replace(connector);
            *apiservers = Apiservers::default();
        }
        let connector = self.connector.borrow().clone();

        let endpoints =
            round.cluster.services.values().flatten().flat_map(|service| service.endpoints.iter().flatten());
        let pods = endpoints.count().max(1) as u32;
        self.passed.borrow_mut().retain(|_, (until, _)| *until > Instant::now());
        let tests = Tests {
            tester: self,
            pods: PodDialler::new(Some(&connector), (self.interval / 5 / (2 * pods)).min(LONGEST_GAP)),
            // A target that is tested out of turn has changed, or is in doubt.
            is_whole: round.is_whole,
            handshakes_stand_for: self.interval * (pods / CERTIFICATES_IN_A_ROUND),
        };
        let results = round.test(&tests).await;
        self.next_start.set(tests.pods.next_start());
        drop(tests);
        let readings =
            if round.wants_counters(&results) { Some(apiservers.read(|| connector.client()).await) } else { None };
        (results, readings)
    }
}

struct Tests<'a> {
    tester: &'a Tester,
    pods: PodDialler,
    is_whole: bool,
    handshakes_stand_for: Duration,
}

impl Tests<'_> {
    async fn new_handshake(&self, request: &Dial, pod: Option<&PodPort>) -> DialOutcome {
        // In the cluster, a pod's address is the pod's. A port-forward is needed only if a policy is in the way.
        if pod.is_some() && self.tester.credentials.is_service_account() {
            let outcome = dial::in_background(Dial { timeout: request.timeout / 3, ..request.clone() }).await.0.outcome;
            if !matches!(outcome, DialOutcome::Failed { .. }) {
                return outcome;
            }
        }
        self.pods.handshake(request.clone(), pod).await
    }
}

impl Apiserver for Tests<'_> {
    async fn relay(&self, relay: &Relay) -> Relayed {
        self.pods.relay(relay).await
    }

    async fn handshake(&self, dial: &Dial, pod: Option<&PodPort>) -> DialOutcome {
        let key = (dial.address, dial.server_name.clone(), dial.trust.clone());
        if let Some((_, outcome)) = self.tester.passed.borrow().get(&key).filter(|_| self.is_whole) {
            return outcome.clone();
        }
        let outcome = self.new_handshake(dial, pod).await;
        let mut passed = self.tester.passed.borrow_mut();
        if matches!(outcome, DialOutcome::Passed { .. } | DialOutcome::NotForwarded(_)) {
            // Each at another time, so that their turns do not all come in one round.
            let until = Instant::now() + self.handshakes_stand_for.mul_f32(0.5 + fastrand::f32() / 2.0);
            passed.insert(key, (until, outcome.clone()));
        } else {
            passed.remove(&key);
        }
        outcome
    }

    /// The engine has them read, as it does for an agent.
    async fn dossiers(&self, _: Vec<DossierRequest>) -> Vec<Gathered> {
        Vec::new()
    }

    async fn counters_again(&self, _: &Counters, _: Duration) -> Result<Counters, String> {
        Err("the monitor reads the counters after its tests".into())
    }
}
