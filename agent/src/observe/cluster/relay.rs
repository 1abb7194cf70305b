//! Asking the apiserver to dial a pod: through `pods/proxy` for the way there, and through
//! `pods/portforward` for its certificate. Both are GETs, and no review is sent.

use std::time::{Duration, Instant};

use futures_util::future::{join_all, maybe_done};
use http_body_util::{BodyExt, Limited};
use kube::{Client, api::Portforwarder, core::Status};
use tokio::{sync::OnceCell, time::timeout};

use crate::{
    model::{CertificateFault, Dial, DialOutcome, ErrorKind, OTHER_PORTS, PodPort, Relay, RelayReply, Relayed},
    observe::{dial, go_errors},
};

/// The apiserver gives a TLS handshake 10 s. Only that timeout tells a frozen pod from a filtered port.
const LONGEST_WAIT: Duration = Duration::from_millis(12_500);
const WAIT_FOR_OTHER_WAYS: Duration = Duration::from_secs(5);

const FAILED_DIAL: &str = "error trying to reach service: ";
const MOST_READ: usize = 16 * 1024;

pub struct PodDialler {
    /// `None` if the API has not answered.
    client: Option<Client>,
    /// Whether the apiserver dials through Konnectivity. All relays share one reading.
    has_tunnel: OnceCell<bool>,
}

impl PodDialler {
    pub fn new(client: Option<Client>) -> Self {
        Self { client, has_tunnel: OnceCell::new() }
    }

    pub async fn relay(&self, request: &Relay) -> Relayed {
        let Some(client) = &self.client else {
            return Relayed {
                https: RelayReply::Inconclusive("the API did not answer".into()),
                plain: None,
                other_port: None,
            };
        };
        let mut relayed = ask_in_each_way(client, request).await;
        // A Konnectivity agent reports a silent pod after 5 s. With no word at all, no agent got the request.
        if (&relayed.https, &relayed.plain, relayed.other_port)
            == (&RelayReply::Silence, &Some(RelayReply::Silence), None)
            && *self.has_tunnel.get_or_init(|| super::metrics::has_grpc_tunnel(client)).await
        {
            relayed.https = RelayReply::TunnelFailed;
        }
        relayed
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
    if let Some(https) = https.as_mut().output_mut().filter(|reply| **reply != RelayReply::DialTimedOut) {
        return Relayed { https: https.clone(), plain: None, other_port: None };
    }
    let others = OTHER_PORTS.into_iter().filter(|port| *port != to.port);
    let others = join_all(
        others.map(async |port| ask("http", port, WAIT_FOR_OTHER_WAYS).await.is_from_the_pod().then_some(port)),
    );
    let ((), plain, others) = tokio::join!(&mut https, ask("http", to.port, WAIT_FOR_OTHER_WAYS), others);
    let https = https.take_output().unwrap_or(RelayReply::Silence);
    Relayed { https, plain: Some(plain), other_port: others.into_iter().flatten().next() }
}

async fn ask(client: &Client, PodPort { namespace, pod, .. }: &PodPort, scheme: &str, port: u16) -> RelayReply {
    // No webhook has a handler for this path.
    let request =
        http::Request::get(format!("/api/v1/namespaces/{namespace}/pods/{scheme}:{pod}:{port}/proxy/hookwatch-check"));
    let Ok(request) = request.body(Vec::new().into()) else {
        return RelayReply::Inconclusive("the pod's name is not valid".into());
    };
    let Ok(response) = client.send(request).await else {
        return RelayReply::Inconclusive("the API did not answer".into());
    };
    let code = response.status().as_u16();
    let body =
        Limited::new(response.into_body(), MOST_READ).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    serde_json::from_slice(&body).map_or(RelayReply::Answered(code), |status| interpret(code, &status, port))
}

/// The status may be the apiserver's, or that of an aggregated API in the pod.
fn interpret(code: u16, status: &Status, port: u16) -> RelayReply {
    let is_about_pods = status.details.as_ref().is_some_and(|details| details.kind == "pods");
    let Some((_, error)) = status.message.split_once(FAILED_DIAL) else {
        return match code {
            403 if is_about_pods => RelayReply::Forbidden,
            404 if is_about_pods => RelayReply::Inconclusive("an endpoint's pod does not exist".into()),
            400 if status.message.contains("address not allowed") => {
                RelayReply::Inconclusive("an endpoint's pod has no address".into())
            }
            429 => RelayReply::Inconclusive("the API is overloaded".into()),
            _ => RelayReply::Answered(code),
        };
    };
    match go_errors::classify(error).kind {
        ErrorKind::Proxy => {
            RelayReply::Inconclusive("the apiserver sends its requests for pods to an HTTPS_PROXY".into())
        }
        ErrorKind::Dial { address: Some(to), errno: Some(libc::ECONNREFUSED) } if to.port() == port => {
            RelayReply::Refused
        }
        ErrorKind::Dial { errno: Some(libc::EHOSTUNREACH | libc::ENETUNREACH | libc::EACCES), .. } => {
            RelayReply::Unreachable
        }
        ErrorKind::Egress(_) => RelayReply::TunnelFailed,
        ErrorKind::HandshakeTimeout => RelayReply::HandshakeTimedOut,
        ErrorKind::DialTimeout => RelayReply::DialTimedOut,
        ErrorKind::NotTls => RelayReply::NotTls,
        ErrorKind::Closed | ErrorKind::Tls | ErrorKind::BadResponse(_) => RelayReply::HungUp,
        _ => RelayReply::Inconclusive(
            "the apiserver's error is not known to hookwatch; try `kubectl get --raw` on the pod's proxy".into(),
        ),
    }
}

/// A TLS handshake through a port-forward, or else straight from this machine.
async fn forward(client: &Client, request: Dial, to: &PodPort) -> DialOutcome {
    let (began, own) = (Instant::now(), request.clone());
    let why = match timeout(2 * request.timeout, open(client, to)).await {
        Ok(Ok((forwarder, socket))) => {
            let outcome = tokio::task::spawn_blocking(move || dial::over(&own, &socket, began)).await;
            forwarder.abort();
            return outcome.unwrap_or(DialOutcome::TlsFailed);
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
