//! Asking the apiserver to dial a pod: through `pods/proxy` for the way there, and through
//! `pods/portforward` for its certificate. Both are GETs, and no review is sent.

use std::{cell::Cell, time::Duration};

use futures_util::{
    FutureExt,
    future::{join, join_all, join3, maybe_done, select},
};
use http_body_util::{BodyExt, Limited};
use kube::{Client, client::Body};
use tokio::{
    sync::{OnceCell, Semaphore},
    time::timeout,
};

use super::{Connector, pace::Pace, port_forward::PortForwards, relay_reply, relay_request::Ask};
use crate::{
    model::{Dial, DialOutcome, OTHER_PORTS, PodPort, Relay, RelayReply, Relayed, TunnelError, TunnelKind},
    observe::dial,
};

/// The apiserver gives a TLS handshake 10 s. Only that timeout tells a frozen pod from one that is slow to answer.
const LONGEST_WAIT: Duration = Duration::from_millis(12_500);
const WAIT_FOR_OTHER_WAYS: Duration = Duration::from_secs(5);
/// A SYN is sent again after one second. With the usual patience, the first request has then sent its own three times, and
/// the search for a neighbour has had its 3 s in which to fail.
const WAIT_FOR_A_SYN: Duration = Duration::from_millis(2200);
const WAIT_FOR_THE_API: Duration = Duration::from_secs(5);
const MOST_READ: usize = 16 * 1024;
const MOST_CONNECTIONS: usize = 7;
/// A test makes up to eight requests at once, and a connection carries a hundred.
const TESTS_ON_A_CONNECTION: usize = 12;
const NO_ANSWER: &str = "the API did not answer";
const OVERLOADED: &str = "the API is overloaded";

/// It is opened only once those before it are full.
struct Connection {
    client: Client,
    /// `None` if it could not be opened.
    version: OnceCell<Option<http::Version>>,
    places: Semaphore,
}

impl Connection {
    /// The version of HTTP in which the API answers, if it does.
    async fn ping(&self) -> Option<http::Version> {
        let request = http::Request::get("/version").body(Body::empty()).ok()?;
        let (head, body) = timeout(WAIT_FOR_THE_API, self.client.send(request)).await.ok()?.ok()?.into_parts();
        timeout(WAIT_FOR_THE_API, Limited::new(body, MOST_READ).collect()).await.ok().map(|_| head.version)
    }
}

/// For one round of tests.
pub struct PodDialler {
    /// Empty if the API has not answered.
    connections: Vec<Connection>,
    places: Semaphore,
    forwards: Option<PortForwards>,
    pace: Pace,
    /// The tunnel that the apiserver dials through. All relays share one reading.
    tunnel: OnceCell<Option<TunnelKind>>,
}

impl PodDialler {
    /// `gap` is the least time between two tests.
    pub fn new(connector: Option<&Connector>, gap: Duration) -> Self {
        let connection = |connector: &Connector| Connection {
            client: connector.client(),
            version: OnceCell::new(),
            places: Semaphore::new(TESTS_ON_A_CONNECTION),
        };
        Self {
            connections: connector.into_iter().cycle().take(MOST_CONNECTIONS).map(connection).collect(),
            places: Semaphore::new(MOST_CONNECTIONS * TESTS_ON_A_CONNECTION),
            forwards: connector.map(|connector| PortForwards::new(connector.client_for_upgrades())),
            pace: Pace::new(gap),
            tunnel: OnceCell::new(),
        }
    }

    /// When the API may be asked again. A `Retry-After` can outlast the round in which it came.
    pub fn next_start(&self) -> tokio::time::Instant {
        self.pace.next_start()
    }

    pub async fn relay(&self, request: &Relay) -> Relayed {
        let _place = self.places.acquire().await;
        let relayed = self.pace.run(async { Box::pin(self.relay_now(request)).await }).await;
        relayed.unwrap_or_else(|| RelayReply::Inconclusive(OVERLOADED.into()).into())
    }

    async fn relay_now(&self, request: &Relay) -> Relayed {
        let free = self.connections.iter().find_map(|it| Some((it, it.places.try_acquire().ok()?)));
        let Some((connection, _place)) = free else { return RelayReply::NotPossible(NO_ANSWER.into()).into() };
        if connection.version.get_or_init(|| connection.ping()).await.is_none() {
            return RelayReply::Inconclusive(NO_ANSWER.into()).into();
        }
        let mut relayed = self.ask_in_each_way(connection, request).await;
        // The silence may be the apiserver's own.
        if relayed.https == RelayReply::Silence && connection.ping().await.is_none() {
            return RelayReply::Inconclusive(NO_ANSWER.into()).into();
        }
        let was_dialled = !matches!(relayed.https, RelayReply::NotPossible(_) | RelayReply::Inconclusive(_));
        if was_dialled && (!relayed.https.is_from_the_pod() || relayed.plain.is_some()) {
            relayed.tunnel = self.tunnel(&connection.client).await;
        }
        relayed
    }

    pub async fn handshake(&self, request: Dial, pod: Option<&PodPort>) -> DialOutcome {
        match self.forwards.as_ref().zip(pod) {
            Some((forwards, pod)) => {
                let outcome = self.pace.run(async { Box::pin(forwards.handshake(request, pod)).await }).await;
                outcome.unwrap_or_else(|| DialOutcome::NotForwarded(OVERLOADED.into()))
            }
            None => dial::in_background(request).await.0.outcome,
        }
    }

    async fn tunnel(&self, client: &Client) -> Option<TunnelKind> {
        *self.tunnel.get_or_init(|| super::metrics::tunnel(client)).await
    }

    async fn ask_in_each_way(&self, connection: &Connection, Relay { to, patience }: &Relay) -> Relayed {
        let ask = |what, limit| self.ask_within(&connection.client, to, what, limit);
        let mut https =
            std::pin::pin!(maybe_done(ask(Ask::Https(to.port), LONGEST_WAIT.max(*patience + WAIT_FOR_OTHER_WAYS))));
        let _ = timeout(*patience, &mut https).await;
        let is_silent = |reply: &RelayReply| {
            matches!(
                reply,
                RelayReply::Silence | RelayReply::DialTimedOut | RelayReply::Tunnel(TunnelError::PodSilent, _)
            )
        };
        if let Some(https) = https.as_mut().output_mut().filter(|reply| !is_silent(reply)) {
            return https.clone().into();
        }

        let (other_port, has_a_reply) = (Cell::new(None), Cell::new(false));
        let others = OTHER_PORTS.into_iter().filter(|port| *port != to.port).map(async |port| {
            if ask(Ask::Plain(port), WAIT_FOR_OTHER_WAYS).await.is_from_the_pod() {
                other_port.set(Some(port));
            }
        });
        let deciding = async {
            let mut anew = std::pin::pin!(maybe_done(ask(Ask::HttpsOnANewConnection(to.port), LONGEST_WAIT)));
            // Both run until the first has its reply.
            let _ = select(&mut https, Box::pin(anew.as_mut().then(|()| std::future::pending::<()>()))).await;
            has_a_reply.set(true);
            if let Some(reply) = https.take_output().filter(|reply| *reply != RelayReply::Silence) {
                return reply;
            }
            // Only a new connection tells a frozen pod, or an MTU fault, from a filtered port.
            anew.as_mut().await;
            match anew.take_output() {
                Some(reply @ (RelayReply::HandshakeTimedOut | RelayReply::Answered(_))) => reply,
                _ => RelayReply::Silence,
            }
        };
        let all_ways = join3(deciding, ask(Ask::Plain(to.port), WAIT_FOR_OTHER_WAYS), join_all(others));
        let needs_no_more_time = async {
            // Where no port answers, a tunnel will say whether the pod is silent or the tunnel itself.
            self.has_its_syn_unanswered(connection, to).await
                && (other_port.get().is_some() || self.tunnel(&connection.client).await.is_none())
                && !has_a_reply.get()
        };
        let (https, plain) = tokio::select! {
            (https, plain, _) = all_ways => (https, plain),
            true = needs_no_more_time => (RelayReply::Silence, RelayReply::Silence),
        };
        Relayed { https, plain: Some(plain), other_port: other_port.get(), tunnel: None }
    }

    /// Whether it is certain that the apiserver dials promptly, and does not get a connection.
    async fn has_its_syn_unanswered(&self, connection: &Connection, to: &PodPort) -> bool {
        // Over HTTP/1.1, the apiserver would wait for the rest of a short body.
        if connection.version.get() != Some(&Some(http::Version::HTTP_2)) {
            return false;
        }
        let ask = |what, limit| self.ask_within(&connection.client, to, what, limit);
        let replies = join(ask(Ask::OnlyConnect(to.port), WAIT_FOR_A_SYN), ask(Ask::NoDial, WAIT_FOR_A_SYN / 2)).await;
        matches!(replies, (RelayReply::Silence, RelayReply::Failed(_) | RelayReply::Tunnel(..)))
    }

    async fn ask_within(&self, client: &Client, to: &PodPort, what: Ask, limit: Duration) -> RelayReply {
        timeout(limit, self.ask(client, to, what)).await.unwrap_or(RelayReply::Silence)
    }

    async fn ask(&self, client: &Client, to: &PodPort, what: Ask) -> RelayReply {
        let Some(request) = what.request(to) else {
            return RelayReply::Inconclusive("the pod's name is not valid".into());
        };
        let Ok(response) = client.send(request).await else { return RelayReply::Inconclusive(NO_ANSWER.into()) };
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MOST_READ).collect().await.map(|body| body.to_bytes()).unwrap_or_default();

        // An apiserver that sheds load answers in plain text, so a 429 that looks like the pod's may be its own.
        if let Some(pause) = super::retry_after(head.status, &head.headers) {
            self.pace.hold(pause);
            return RelayReply::Inconclusive(OVERLOADED.into());
        }
        relay_reply::interpret(
            head.status.as_u16(),
            head.headers.get_all("audit-id").iter().count(),
            &body,
            what.port().unwrap_or(to.port),
        )
    }
}
