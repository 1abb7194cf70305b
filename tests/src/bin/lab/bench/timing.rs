//! How long things take.

use std::{net::SocketAddr, time::SystemTime};

use hookwatch_lab::{
    Agent, Cluster, Dialer, Family, Hook, Net,
    api::Reply,
    hook::{Behaviour, Tls},
    net::filter,
    sleep_ms,
    stand_in::StandIn,
    until,
};
use serde_json::json;

use super::{Sample, print_programs};

fn ms(from: SystemTime, to: SystemTime) -> f64 {
    to.duration_since(from).unwrap_or_default().as_secs_f64() * 1000.0
}

/// From telling the dialer to connect until the verdict has been read from the agent's pipe.
pub fn delay_ms(agent: &Agent, dialer: &mut Dialer, to: SocketAddr) -> f64 {
    let began = SystemTime::now();
    dialer.dial(to);
    ms(began, agent.verdict(to).read)
}

/// Each call has an address of its own, so that no event is folded.
fn time_verdicts(net: &Net, calls: u16) -> String {
    let (mut dialer, agent) = (Dialer::apiserver(net), Agent::start(net, &[]));
    net.host.sh("ip -6 route del default");
    let [outright, silent] = [(Family::V6, 0.0), (Family::V4, 250.0)].map(|(family, threshold)| {
        let dial = |number| {
            sleep_ms(fastrand::u64(5..30));
            let began = SystemTime::now();
            dialer.dial(family.cluster_ip(number));
            (family.cluster_ip(number), began)
        };
        let dialled: Vec<_> = (0..calls).map(dial).collect();
        sleep_ms(400);
        Sample(dialled.into_iter().map(|(to, began)| ms(began, agent.verdict(to).read) - threshold).collect())
    });
    let (resident, [outright_99, silent_99]) =
        (agent.daemon.status("VmRSS") as f64 / 1024.0, [&outright, &silent].map(|sample| sample.percentile(99)));
    format!(
        "outright {outright:.2} ms, p99 {outright_99:.2}; silent SYN {silent:.2} ms past the threshold, p99 {silent_99:.2}; {resident:.1} MiB"
    )
}

pub fn latency() {
    println!("{}", time_verdicts(&Net::create(), 250));
}

pub fn tables() {
    for size in [0, 10_000, 100_000] {
        let net = Net::create();
        net.service(Family::V4, 999);
        let routes: String = (0..size)
            .map(|n| format!("route add 172.{}.{}.{}/32 via 192.0.2.254\n", 16 + n / 65_536, n / 256 % 256, n % 256))
            .collect();
        net.host.sh(&format!("ip -batch {}", net.write("routes", routes).display()));
        net.host.sysctl("netfilter/nf_conntrack_udp_timeout", "600");
        net.host.enter(|| {
            let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
            (0..size).for_each(|n: u32| _ = socket.send_to(&[], (std::net::Ipv4Addr::from(0x7f01_0000 + n), 9)));
        });
        println!(
            "{size} routes and {} conntrack entries: {}",
            net.host.sh("conntrack -C").trim(),
            time_verdicts(&net, 100)
        );
    }
}

pub fn start() {
    let net = Net::create();
    let mut dialer = Dialer::apiserver(&net);
    dialer.ask("pairs 5000");
    let once = |_| {
        let (began, agent) = (SystemTime::now(), Agent::start(&net, &[]));
        (ms(began, agent.all()[0].read), agent.daemon.status("VmHWM") as f64 / 1024.0)
    };
    let (times, peaks) = (0..21).map(once).unzip();
    println!(
        "to `started`, beside a process with 10,000 sockets: {} ms, with a peak of {} MiB",
        Sample(times),
        Sample(peaks)
    );
}

pub fn apiserver() {
    let cluster = Cluster::start();
    let (hook, mut medians) = (Hook::deploy(&cluster, Family::V4), [Sample::default(), Sample::default()]);
    for round in 0..22 {
        let _agent = (round % 2 == 1).then(|| Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]));
        sleep_ms(300);
        medians[round % 2]
            .0
            .push(Sample((0..200).map(|_| hook.call().took.as_secs_f64() * 1000.0).collect()).percentile(50));
    }
    println!("a request that calls a webhook: bare {:.3} ms, with hookwatch {:.3} ms", medians[0], medians[1]);
}

/// What the probes add to a call.
pub fn calls() {
    let net = Net::create();
    let (mut apiserver, mut times) = (StandIn::start(&net), [Sample::default(), Sample::default()]);
    apiserver.ask("time 1");
    for round in 0..22 {
        let _agent = (round % 2 == 1).then(|| Agent::start(&net, &[]));
        sleep_ms(100);
        let batches = (0..20).map(|_| (apiserver.ask("time 500").parse().unwrap(), sleep_ms(5)).0);
        times[round % 2].0.push(Sample(batches.collect()).percentile(50));
    }
    println!("one call on a pooled connection: bare {} ns, with hookwatch {} ns", times[0], times[1]);

    let agent = Agent::start(&net, &[]);
    print_programs("such a call", &agent.daemon, 500, || drop(apiserver.ask("time 500")));
    drop(agent);

    let cluster = Cluster::start();
    time_in_programs(&cluster, &Agent::start(&cluster.net, &[]));
}

/// How long after its caller hears of a failure the event comes.
pub fn failures() {
    let cluster = Cluster::start();
    let agent = Agent::start(&cluster.net, &[]);
    for (name, behaviour, cause) in [
        ("an answer of 500", Behaviour::Error500, "bad_response"),
        ("a timeout", Behaviour::Hang, "slow_response"),
        ("a timeout on a dead network", Behaviour::Hang, "peer_silent"),
    ] {
        // Each call has a webhook of its own, so that no event is folded.
        let delay = |_| {
            let hook = Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 1}));
            hook.behave(behaviour);
            let call = hook.start_call(Default::default());
            if name.ends_with("network") {
                sleep_ms(200);
                filter(&cluster.net.router, "forward", &format!("tcp dport {} drop", hook.backend.port()));
            }
            let reply = call.join().unwrap();
            ms(reply.sent + reply.took, agent.failed_call(&hook.webhook()).expect(cause).read)
        };
        let delays = Sample((0..10).map(delay).collect());
        println!("to `call_failed` after {name}: {delays:.1} ms, at most {:.1}", delays.percentile(100));
    }
}

/// By the kernel's own statistics, which leave out the cost of entering a uprobe.
fn time_in_programs(cluster: &Cluster, agent: &Agent) {
    const REQUESTS: u32 = 1000;
    let (hook, path) = (Hook::go(cluster), "/apis/busy.example.com/v1/things");
    hook.aggregate(cluster, "busy.example.com");
    until("the aggregated API", || cluster.api.get(path).is_ok());
    let kinds: [(&str, &dyn Fn() -> Reply); 2] =
        [("an admission call", &|| hook.call()), ("a request to an aggregated API", &|| cluster.api.get(path).ok())];
    for (name, request) in kinds {
        print_programs(name, &agent.daemon, REQUESTS, || (0..REQUESTS).for_each(|_| drop(request())));
    }
    hook.remove();
}
