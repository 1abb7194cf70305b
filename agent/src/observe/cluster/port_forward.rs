//! Fetching a pod's certificate: through `pods/portforward`, or else straight from this machine.

use std::{cell::Cell, time::Instant};

use kube::{Client, api::Portforwarder};
use tokio::{sync::Semaphore, time::timeout};

use crate::{
    model::{CertificateFault, Dial, DialOutcome, PodPort},
    observe::dial,
};

/// Each takes a connection to the API.
const AT_ONCE: usize = 4;
/// After so many in a row that get no answer, the way to the kubelets is taken to be dead.
const MOST_TIMEOUTS: usize = 2 * AT_ONCE;

pub struct PortForwards {
    client: Client,
    places: Semaphore,
    timeouts: Cell<usize>,
}

impl PortForwards {
    pub fn new(client: Client) -> Self {
        Self { client, places: Semaphore::new(AT_ONCE), timeouts: Cell::new(0) }
    }

    pub async fn handshake(&self, request: Dial, to: &PodPort) -> DialOutcome {
        let why = match self.forward(request.clone(), to).await {
            Ok(outcome) => return outcome,
            Err(why) => why,
        };
        let direct = Dial { timeout: request.timeout / 3, ..request };
        match dial::in_background(direct).await.0.outcome {
            // Seen from here, the pod's address may be some other machine's.
            DialOutcome::BadCertificate(fault, served) if fault != CertificateFault::WrongName => {
                DialOutcome::BadCertificate(fault, served)
            }
            passed @ DialOutcome::Passed { .. } => passed,
            _ => DialOutcome::NotForwarded(format!("{why}, and this machine does not reach the pod")),
        }
    }

    async fn forward(&self, request: Dial, to: &PodPort) -> Result<DialOutcome, &'static str> {
        const FAILED: &str = "the port-forward failed";
        let _place = self.places.acquire().await;
        if self.timeouts.get() >= MOST_TIMEOUTS {
            return Err(FAILED);
        }
        let began = Instant::now();
        let opened = timeout(2 * request.timeout, open(&self.client, to)).await;
        self.timeouts.update(|count| if opened.is_err() { count + 1 } else { 0 });
        match opened {
            Ok(Ok((forwarder, socket))) => {
                let outcome = tokio::task::spawn_blocking(move || dial::over(&request, &socket, began)).await;
                forwarder.abort();
                Ok(outcome.unwrap_or_else(|error| DialOutcome::NotTried(error.to_string())))
            }
            Ok(Err(error)) if is_forbidden(&error) => Err("these credentials may not get and create pods/portforward"),
            _ => Err(FAILED),
        }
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
