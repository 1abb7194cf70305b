//! Timing one name on each name server. The resolver would hide a dead one behind a delay.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};

use crate::model::NameAnswer;

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Resolver {
    servers: Vec<SocketAddr>,
    search: Vec<String>,
}

impl Resolver {
    pub fn of_host() -> Self {
        let (config, _) =
            resolv_conf::Config::parse_with_errors(&std::fs::read("/etc/resolv.conf").unwrap_or_default());
        let servers = config.nameservers.iter().map(|server| SocketAddr::new(server.into(), 53)).collect();
        Self { servers, search: config.get_last_search_or_domain().cloned().collect() }
    }

    /// Asks every server at once. `None` for a name that no server is asked for.
    pub fn ask_each(&self, host: &str) -> Option<Vec<(SocketAddr, NameAnswer)>> {
        (!is_local(host)).then(|| {
            std::thread::scope(|scope| {
                let threads: Vec<_> =
                    self.servers.iter().map(|&server| scope.spawn(move || (server, self.ask(server, host)))).collect();
                threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
            })
        })
    }

    fn ask(&self, server: SocketAddr, host: &str) -> NameAnswer {
        let began = Instant::now();
        let names = [host.to_owned()].into_iter().chain(self.search.iter().map(|domain| format!("{host}.{domain}")));
        for name in names {
            match has_address(server, &name, began + TIMEOUT) {
                Ok(true) => return NameAnswer::Found(began.elapsed()),
                Ok(false) => {}
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut) => {
                    return NameAnswer::Failed(format!("did not answer in {} s", TIMEOUT.as_secs()));
                }
                Err(error) => return NameAnswer::Failed(format!("failed: {error}")),
            }
        }
        NameAnswer::NoSuchName
    }
}

/// A name's addresses, as the apiserver would get them: none if there is no such name. `None` if no
/// name server gave an answer.
pub async fn resolve(host: &str) -> Option<Vec<IpAddr>> {
    match tokio::time::timeout(Duration::from_secs(20), tokio::net::lookup_host((host, 0))).await.ok()? {
        Ok(found) => Some(found.map(|address| address.ip()).collect::<BTreeSet<_>>().into_iter().collect()),
        // The standard library keeps only the text of EAI_AGAIN.
        Err(error) if error.to_string().contains("Temporary failure") || error.to_string().contains("Try again") => {
            None
        }
        Err(_) => Some(Vec::new()),
    }
}

/// No name server is asked for these.
fn is_local(host: &str) -> bool {
    let hosts = std::fs::read_to_string("/etc/hosts").unwrap_or_default();
    let mut names =
        hosts.lines().flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace().skip(1));
    host.parse::<IpAddr>().is_ok() || host == "localhost" || names.any(|name| name.eq_ignore_ascii_case(host))
}

/// Asks for both families at once, as Go does, and like Go waits for both answers.
fn has_address(server: SocketAddr, name: &str, deadline: Instant) -> io::Result<bool> {
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(server)?;
    let first = fastrand::u16(..u16::MAX);
    let mut awaited = vec![first, first + 1];
    for (id, kind) in awaited.iter().zip([TYPE::A, TYPE::AAAA]) {
        let mut query = Packet::new_query(*id);
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        query.questions.push(Question::new(
            Name::new(name).map_err(io::Error::other)?,
            kind.into(),
            CLASS::IN.into(),
            false,
        ));
        socket.send(&query.build_bytes_vec().map_err(io::Error::other)?)?;
    }
    let (mut buffer, mut found, mut refusal) = ([0; 4096], false, None);
    while !awaited.is_empty() {
        socket
            .set_read_timeout(Some(deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))))?;
        let length = socket.recv(&mut buffer)?;
        let Ok(answer) = Packet::parse(&buffer[..length]) else { continue };
        if awaited.extract_if(.., |id| *id == answer.id()).count() == 0 {
            continue;
        }
        match answer.rcode() {
            RCODE::NoError | RCODE::NameError => {
                found |= !answer.answers.is_empty() || answer.has_flags(PacketFlag::TRUNCATION)
            }
            code => refusal = Some(io::Error::other(format!("it answers {code:?}"))),
        }
    }
    refusal.filter(|_| !found).map_or(Ok(found), Err)
}
