//! Asking the apiserver to dial a pod: through `pods/proxy` for the way there, and through
//! `pods/portforward` for its certificate. Both are GETs, and no review is sent.

use std::time::Duration;

use futures_util::{
    FutureExt,
    future::{join_all, maybe_done, select},
};
use http_body_util::{BodyExt, Limited};
use kube::Client;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::timeout,
};

use super::{
    Connector,
    pace::Pace,
    port_forward::PortForwards,
    relay_reply::{self, PATH},
};
use crate::{
    model::{Dial, DialOutcome, OTHER_PORTS, PodPort, Relay, RelayReply, Relayed, TunnelError, TunnelKind},
    observe::dial,
};

/// The apiserver gives a TLS handshake 10 s. Only that timeout tells a frozen pod from a filtered port.
const LONGEST_WAIT: Duration = Duration::from_millis(12_500);
const WAIT_FOR_OTHER_WAYS: Duration = Duration::from_secs(5);
const WAIT_FOR_THE_API: Duration = Duration::from_secs(5);
const MOST_READ: usize = 16 * 1024;
const MOST_CONNECTIONS: usize = 7;
/// A test makes up to six requests at once, and a connection carries a hundred.
const TESTS_ON_A_CONNECTION: usize = 16;
/// The apiserver may use a connection that it has kept from an earlier test. So many random letters in a header fill
/// a whole packet on that one too, however they are compressed.
const PADDING: usize = 2400;
/// It keeps connections by their address as text. A port with zeros in front therefore gets a new one.
const MOST_ZEROS: usize = 40;
const NO_ANSWER: &str = "the API did not answer";
const OVERLOADED: &str = "the API is overloaded";

/// It is opened only once those before it are full.
struct Connection {
    client: Client,
    has_opened: OnceCell<bool>,
    places: Semaphore,
}

impl Connection {
    async fn is_answered(&self) -> bool {
        let answer = timeout(WAIT_FOR_THE_API, self.client.apiserver_version()).await;
        matches!(answer, Ok(Ok(_) | Err(kube::Error::Api(_))))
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
            has_opened: OnceCell::new(),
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

    pub async fn relay(&self, request: &Relay) -> Relayed {
        let _place = self.places.acquire().await;
        let relayed = self.pace.run(async { Box::pin(self.relay_now(request)).await }).await;
        relayed.unwrap_or_else(|| RelayReply::Inconclusive(OVERLOADED.into()).into())
    }

    async fn relay_now(&self, request: &Relay) -> Relayed {
        let free = self.connections.iter().find_map(|it| Some((it, it.places.try_acquire().ok()?)));
        let Some((connection, _place)) = free else { return RelayReply::NotPossible(NO_ANSWER.into()).into() };
        if !*connection.has_opened.get_or_init(|| connection.is_answered()).await {
            return RelayReply::Inconclusive(NO_ANSWER.into()).into();
        }
        let mut relayed = self.ask_in_each_way(&connection.client, request).await;
        // The silence may be the apiserver's own.
        if relayed.https == RelayReply::Silence && !connection.is_answered().await {
            return RelayReply::Inconclusive(NO_ANSWER.into()).into();
        }
        let was_dialled = !matches!(relayed.https, RelayReply::NotPossible(_) | RelayReply::Inconclusive(_));
        if was_dialled && (!relayed.https.is_from_the_pod() || relayed.plain.is_some()) {
            relayed.tunnel = *self.tunnel.get_or_init(|| super::metrics::tunnel(&connection.client)).await;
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

    async fn ask_in_each_way(&self, client: &Client, Relay { to, patience }: &Relay) -> Relayed {
        let ask = async |scheme, port, limit| {
            timeout(limit, self.ask(client, to, scheme, port, 0)).await.unwrap_or(RelayReply::Silence)
        };
        let mut https =
            std::pin::pin!(maybe_done(ask("https", to.port, LONGEST_WAIT.max(*patience + WAIT_FOR_OTHER_WAYS))));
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
        let others = OTHER_PORTS.into_iter().filter(|port| *port != to.port);
        let others = join_all(
            others.map(async |port| ask("http", port, WAIT_FOR_OTHER_WAYS).await.is_from_the_pod().then_some(port)),
        );
        let anew = timeout(LONGEST_WAIT, self.ask(client, to, "https", to.port, fastrand::usize(1..=MOST_ZEROS)));
        let deciding = async {
            let mut anew = std::pin::pin!(maybe_done(anew));
            // Both run until the first has its reply.
            let _ = select(&mut https, Box::pin(anew.as_mut().then(|()| std::future::pending::<()>()))).await;
            if let Some(reply) = https.take_output().filter(|reply| *reply != RelayReply::Silence) {
                return reply;
            }
            // Only a new connection tells a frozen pod, or an MTU fault, from a filtered port.
            anew.as_mut().await;
            match anew.take_output() {
                Some(Ok(reply @ (RelayReply::HandshakeTimedOut | RelayReply::Answered(_)))) => reply,
                _ => RelayReply::Silence,
            }
        };
        let (https, plain, others) = tokio::join!(deciding, ask("http", to.port, WAIT_FOR_OTHER_WAYS), others);
        Relayed { https, plain: Some(plain), other_port: others.into_iter().flatten().next(), tunnel: None }
    }

    async fn ask(
        &self,
        client: &Client,
        PodPort { namespace, pod, .. }: &PodPort,
        scheme: &str,
        port: u16,
        zeros: usize,
    ) -> RelayReply {
        let zeros = "0".repeat(zeros);
        let mut request =
            http::Request::get(format!("/api/v1/namespaces/{namespace}/pods/{scheme}:{pod}:{zeros}{port}/proxy{PATH}"));
        if scheme == "https" {
            request = request.header("x-padding", String::from_iter((0..PADDING).map(|_| fastrand::alphanumeric())));
        }
        let Ok(request) = request.body(Vec::new().into()) else {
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
        relay_reply::interpret(head.status.as_u16(), head.headers.get_all("audit-id").iter().count(), &body, port)
    }
}
