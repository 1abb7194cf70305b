//! Asking the apiserver to dial a pod: through `pods/proxy` for the way there, and through
//! `pods/portforward` for its certificate. Both are GETs, and no review is sent.

use std::time::{Duration, Instant};

use futures_util::future::{join_all, maybe_done};
use http_body_util::{BodyExt, Limited};
use kube::{Client, api::Portforwarder};
use tokio::{sync::OnceCell, time::timeout};

use super::relay_reply::{self, PATH};
use crate::model::{
    CertificateFault, Counters, Dial, DialOutcome, OTHER_PORTS, PodPort, Relay, RelayReply, Relayed, TunnelError,
    TunnelKind,
};
use crate::observe::dial;

/// The apiserver gives a TLS handshake 10 s. Only that timeout tells a frozen pod from a filtered port.
const LONGEST_WAIT: Duration = Duration::from_millis(12_500);
const WAIT_FOR_OTHER_WAYS: Duration = Duration::from_secs(5);

const MOST_READ: usize = 16 * 1024;

pub struct PodDialler {
    /// `None` if the API has not answered.
    client: Option<Client>,
    /// The tunnel that the apiserver dials through. All relays share one reading.
    tunnel: OnceCell<Option<TunnelKind>>,
}

impl PodDialler {
    pub fn new(client: Option<Client>) -> Self {
        Self { client, tunnel: OnceCell::new() }
    }

    pub async fn relay(&self, request: &Relay) -> Relayed {
        let Some(client) = &self.client else {
            return Relayed {
                https: RelayReply::NotPossible("the API did not answer".into()),
                plain: None,
                other_port: None,
                tunnel: None,
            };
        };
        let mut relayed = ask_in_each_way(client, request).await;
        if !relayed.https.is_from_the_pod() || relayed.plain.is_some() {
            relayed.tunnel = *self.tunnel.get_or_init(|| super::metrics::tunnel(client)).await;
        }
        relayed
    }

    pub async fn counters_again(&self, first: &Counters, pause: Duration) -> Result<Counters, String> {
        super::metrics::counters_again(self.client.as_ref().ok_or("the API did not answer")?, first, pause).await
    }

    pub async fn handshake(&self, request: Dial, pod: Option<&PodPort>) -> DialOutcome {
        match self.client.as_ref().zip(pod) {
            Some((client, pod)) => forward(client, request, pod).await,
            None => dial::in_background(request).await.0.outcome,
        }
    }
}

async fn ask_in_each_way(client: &Client, Relay { to, patience }: &Relay) -> Relayed {
    let ask =
        async |scheme, port, limit| timeout(limit, ask(client, to, scheme, port)).await.unwrap_or(RelayReply::Silence);
    let mut https =
        std::pin::pin!(maybe_done(ask("https", to.port, LONGEST_WAIT.max(*patience + WAIT_FOR_OTHER_WAYS))));
    let _ = timeout(*patience, &mut https).await;
    if let Some(https) = https
        .as_mut()
        .output_mut()
        .filter(|reply| !matches!(reply, RelayReply::DialTimedOut | RelayReply::Tunnel(TunnelError::PodSilent, _)))
    {
        return Relayed { https: https.clone(), plain: None, other_port: None, tunnel: None };
    }
    let others = OTHER_PORTS.into_iter().filter(|port| *port != to.port);
    let others = join_all(
        others.map(async |port| ask("http", port, WAIT_FOR_OTHER_WAYS).await.is_from_the_pod().then_some(port)),
    );
    let ((), plain, others) = tokio::join!(&mut https, ask("http", to.port, WAIT_FOR_OTHER_WAYS), others);
    let https = https.take_output().unwrap_or(RelayReply::Silence);
    Relayed { https, plain: Some(plain), other_port: others.into_iter().flatten().next(), tunnel: None }
}

async fn ask(client: &Client, PodPort { namespace, pod, .. }: &PodPort, scheme: &str, port: u16) -> RelayReply {
    let request = http::Request::get(format!("/api/v1/namespaces/{namespace}/pods/{scheme}:{pod}:{port}/proxy{PATH}"));
    let Ok(request) = request.body(Vec::new().into()) else {
        return RelayReply::Inconclusive("the pod's name is not valid".into());
    };
    let Ok(response) = client.send(request).await else {
        return RelayReply::Inconclusive("the API did not answer".into());
    };
    let (code, audit_ids) = (response.status().as_u16(), response.headers().get_all("audit-id").iter().count());
    let body =
        Limited::new(response.into_body(), MOST_READ).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    relay_reply::interpret(code, audit_ids, &body, port)
}

/// A TLS handshake through a port-forward, or else straight from this machine.
async fn forward(client: &Client, request: Dial, to: &PodPort) -> DialOutcome {
    let (began, own) = (Instant::now(), request.clone());
    let why = match timeout(2 * request.timeout, open(client, to)).await {
        Ok(Ok((forwarder, socket))) => {
            let outcome = tokio::task::spawn_blocking(move || dial::over(&own, &socket, began)).await;
            forwarder.abort();
            return outcome.unwrap_or_else(|error| DialOutcome::NotTried(error.to_string()));
        }
        Ok(Err(error)) if is_forbidden(&error) => "these credentials may not get and create pods/portforward",
        _ => "the port-forward failed",
    };
    let direct = Dial { timeout: request.timeout / 3, ..request };
    match dial::in_background(direct).await.0.outcome {
        // Seen from here, the pod's address may be some other machine's.
        DialOutcome::BadCertificate(fault) if fault != CertificateFault::WrongName => {
            DialOutcome::BadCertificate(fault)
        }
        passed @ DialOutcome::Passed { .. } => passed,
        _ => DialOutcome::NotForwarded(format!("{why}, and this machine does not reach the pod")),
    }
}

fn is_forbidden(error: &kube::Error) -> bool {
    match error {
        kube::Error::Api(status) => status.code == 403,
        kube::Error::UpgradeConnection(kube::client::UpgradeConnectionError::ProtocolSwitch(code)) => *code == 403,
        _ => false,
    }
}

/// The socket is one end of a pair, whose other end is joined to the pod.
async fn open(client: &Client, to: &PodPort) -> kube::Result<(Portforwarder, socket2::Socket)> {
    let failed = |error: std::io::Error| kube::Error::Service(error.into());
    let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(client.clone(), &to.namespace);
    let mut forwarder = pods.portforward(&to.pod, &[to.port]).await?;
    let mut stream = forwarder.take_stream(to.port).ok_or_else(|| failed(std::io::ErrorKind::NotConnected.into()))?;
    let (ours, mut joined) = tokio::net::UnixStream::pair().map_err(failed)?;
    let ours = socket2::Socket::from(ours.into_std().map_err(failed)?);
    ours.set_nonblocking(false).map_err(failed)?;
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut stream, &mut joined).await });
    Ok((forwarder, ours))
}
