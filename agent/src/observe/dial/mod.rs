//! One TCP and TLS handshake, as the apiserver would make it. No request follows.

mod certificate;
pub mod go_x509;
#[cfg(target_os = "linux")]
mod tcp_info;

use std::{
    io::{self, BufRead, Read, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use rustls::{ClientConfig, ClientConnection, pki_types::ServerName};
use socket2::{Domain, Socket, Type};

use self::certificate::HandshakeWitness;
#[cfg(target_os = "linux")]
use self::tcp_info::state;
use crate::model::{CertificateVerdict, Dial, DialOutcome, Dialled, Symptom, TLS_ALERTS, Tcp, TlsFault, Trust};

/// In TLS 1.3 a server refuses a client that has no certificate only after the client's side of the handshake is over.
const WAIT_FOR_REFUSAL: Duration = Duration::from_secs(1);
const MOST_PROXY_HEADERS: u64 = 16 * 1024;

struct SocketState {
    has_sent: bool,
    has_heard: bool,
    tcp: Tcp,
}

#[cfg(not(target_os = "linux"))]
fn state(_: &Socket) -> SocketState {
    SocketState { has_sent: true, has_heard: true, tcp: Tcp::default() }
}

/// Also returns the socket. While it is held, its conntrack and neighbour entries can be looked up.
pub async fn in_background(request: Dial) -> (Dialled, Option<Socket>) {
    tokio::task::spawn_blocking(move || dial(&request)).await.expect("a dial is never cancelled, and does not panic")
}

fn dial(dial: &Dial) -> (Dialled, Option<Socket>) {
    let socket = match Socket::new(Domain::for_address(dial.address), Type::STREAM, None) {
        Ok(socket) => socket,
        Err(error) => {
            return (Dialled { outcome: DialOutcome::NotTried(error.to_string()), source: None, flow: None }, None);
        }
    };
    let outcome = attempt(dial, &socket);
    // A failed socket forgets its address, and keeps its port.
    let source = socket.local_addr().ok().and_then(|address| address.as_socket()).filter(|source| source.port() != 0);
    let has_failed = matches!(outcome, DialOutcome::Failed { .. });
    (Dialled { outcome, source, flow: None }, has_failed.then_some(socket))
}

fn attempt(dial: &Dial, socket: &Socket) -> DialOutcome {
    let began = Instant::now();
    let connected = socket.connect_timeout(&dial.address.into(), dial.timeout);

    if let Err(error) = connected {
        let state = state(socket);
        let symptom = match error.raw_os_error() {
            None => Symptom::SynSilent,
            Some(libc::EADDRNOTAVAIL) => Symptom::NoPort,
            _ if !state.has_sent => Symptom::NeverSent,
            Some(libc::ECONNREFUSED) if state.has_heard => Symptom::SynReset,
            Some(errno) => Symptom::SynError(errno),
        };
        return DialOutcome::Failed { symptom, tcp: None };
    }
    if let Some(authority) = &dial.through_proxy_to {
        match ask_proxy(socket, authority, dial.timeout) {
            Some(200..300) => {}
            status => return DialOutcome::ProxyRefused(status),
        }
    }
    if dial.trust == Trust::NoTls {
        return DialOutcome::Passed { took: began.elapsed(), certificate: CertificateVerdict::NotNeeded, served: None };
    }
    over(dial, socket, began)
}

/// Sends an HTTP CONNECT, and returns the status of its answer.
fn ask_proxy(mut socket: &Socket, authority: &str, timeout: Duration) -> Option<u16> {
    socket.set_read_timeout(Some(timeout)).ok()?;
    socket.write_all(format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n").as_bytes()).ok()?;
    // Nothing follows the headers of a success, since in TLS the client speaks first.
    let mut lines = io::BufReader::new(socket.take(MOST_PROXY_HEADERS)).lines().map_while(Result::ok);
    let status = lines.next()?.split(' ').nth(1)?.parse().ok()?;
    lines.find(String::is_empty);
    Some(status)
}

/// The TLS handshake alone, over a stream that is connected.
pub fn over(dial: &Dial, socket: &Socket, began: Instant) -> DialOutcome {
    let witness = Arc::new(HandshakeWitness::default());
    let result = handshake(dial, socket, &witness);
    match (witness.verdict(dial), result) {
        (Some(CertificateVerdict::Invalid(fault)), _) => DialOutcome::BadCertificate(fault, witness.details()),
        (Some(certificate), Ok(ended)) => {
            DialOutcome::Passed { took: ended - began, certificate, served: witness.served() }
        }
        (None, Ok(_)) => DialOutcome::TlsFailed(TlsFault::Other("it showed no certificate".into())),
        (_, Err(error)) if is_timeout(&error) => {
            let tcp = state(socket).tcp;
            let symptom = if tcp.missing > 0 {
                Symptom::Gap
            } else if tcp.queued() > 0 {
                Symptom::Unacknowledged
            } else {
                Symptom::HelloUnanswered
            };
            DialOutcome::Failed { symptom, tcp: Some(tcp) }
        }
        (_, Err(_)) if witness.was_asked_for_a_certificate() => {
            DialOutcome::TlsFailed(TlsFault::WantsClientCertificate)
        }
        (_, Err(error)) => match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            Some(rustls::Error::InvalidMessage(_)) => DialOutcome::NotTls,
            Some(rustls::Error::PeerIncompatible(rustls::PeerIncompatible::ServerDoesNotSupportTls12Or13)) => {
                DialOutcome::TlsFailed(TlsFault::NoCommonVersion)
            }
            Some(rustls::Error::AlertReceived(alert)) => {
                let known = TLS_ALERTS.into_iter().find(|(number, ..)| *number == u8::from(*alert));
                DialOutcome::TlsFailed(known.map_or_else(|| TlsFault::Other(error.to_string()), |(.., fault)| fault))
            }
            None if error.kind() != io::ErrorKind::InvalidData => DialOutcome::TlsFailed(TlsFault::HungUp),
            _ => DialOutcome::TlsFailed(TlsFault::Other(error.to_string())),
        },
    }
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut)
}

/// Returns when the client's side of it ended.
fn handshake(dial: &Dial, mut socket: &Socket, witness: &Arc<HandshakeWitness>) -> io::Result<Instant> {
    let invalid = |error: &dyn std::fmt::Display| io::Error::new(io::ErrorKind::InvalidData, error.to_string());
    let builder =
        ClientConfig::builder_with_provider(certificate::provider().into()).with_safe_default_protocol_versions();
    let mut config = builder
        .map_err(|error| invalid(&error))?
        .dangerous()
        .with_custom_certificate_verifier(witness.clone())
        .with_client_cert_resolver(witness.clone());
    // The apiserver's hello is over 1,500 bytes, and finds MTU faults that a short one
    // passes. Protocols that nobody speaks make ours as long.
    let padding = (b'a'..=b'e').map(|letter| vec![letter; 250]);
    config.alpn_protocols = [b"http/1.1".to_vec(), b"h2".to_vec()].into_iter().chain(padding).collect();
    let name = ServerName::try_from(dial.server_name.clone()).map_err(|error| invalid(&error))?;
    let mut tls = ClientConnection::new(Arc::new(config), name).map_err(|error| invalid(&error))?;
    let deadline = Instant::now() + dial.timeout;
    while tls.is_handshaking() {
        exchange(&mut tls, socket, deadline)?;
    }
    let ended = Instant::now();
    if witness.was_asked_for_a_certificate() && tls.protocol_version() == Some(rustls::ProtocolVersion::TLSv1_3) {
        // Silence means that the server does without one.
        let error =
            std::iter::repeat_with(|| exchange(&mut tls, socket, ended + WAIT_FOR_REFUSAL)).find_map(Result::err);
        if let Some(refusal) = error.filter(|error| !is_timeout(error)) {
            return Err(refusal);
        }
    }
    tls.send_close_notify();
    while tls.wants_write() && tls.write_tls(&mut socket).is_ok() {}
    Ok(ended)
}

/// Sends what is due, and takes in one read of the server's.
fn exchange(tls: &mut ClientConnection, mut socket: &Socket, deadline: Instant) -> io::Result<()> {
    while tls.wants_write() {
        tls.write_tls(&mut socket)?;
    }
    let left = deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
    socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
    if tls.read_tls(&mut socket)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    tls.process_new_packets().map(drop).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
