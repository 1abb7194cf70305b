//! Through each kind of tunnel and proxy, `run` and `check` tell the tunnel, the way to the pod and the webhook apart.

use hookwatch_lab::{
    Agent, Cluster, Family, Hook, Net,
    agent::{self, Place},
    cluster::ProxyMode,
    hook::{Ask, Behaviour, Tls},
    laptop::Laptop,
    net::filter,
    pki::Authority,
    third_party::{SQUID, squid},
    tunnel::{Tunnel, TunnelMode, egress_flag},
};
use serde_json::json;

use crate::calls::{accounts_for, with_and_without_names};

/// A cluster behind a tunnel, with all that judges it.
struct Judged {
    agents: [Agent; 2],
    laptop: Laptop,
    tunnel: Tunnel,
    cluster: Cluster,
}

impl Judged {
    fn start(protocol: &str) -> Self {
        let (cluster, tunnel) = Tunnel::with_a_cluster(protocol);
        Self {
            agents: with_and_without_names(&cluster),
            laptop: Laptop::join(&cluster.net, &cluster.authority),
            tunnel,
            cluster,
        }
    }

    fn hook(&self) -> Hook {
        let hook = Hook::deploy_with(&self.cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 8}));
        hook.add_ready_pod(10);
        self.agents[0].await_names(&hook.target());
        hook
    }

    /// Makes one call that must fail, and runs `check` from a laptop meanwhile. Returns what they all said.
    fn expect(&self, hook: Hook, cause: &str, in_check: Option<&str>) -> String {
        println!("{}: {cause}", hook.name);
        let call = hook.start_call(Ask::default());
        let mut said = String::new();
        if let Some(cause) = in_check {
            let (status, findings) = self.laptop.check(&["--ignore=single_replica"]);
            said.extend(findings.iter().map(ToString::to_string));
            assert!(status == 1 && findings.len() == 1 && findings[0]["cause"] == cause, "not {cause}: {said}");
        }
        let reply = call.join().unwrap();
        for agent in &self.agents {
            let failed = accounts_for(agent, &hook, 1 + u64::from(in_check.is_some()), cause);
            if reply.took.as_secs() >= 4 {
                let stall = agent.first(|event| event.is("flow_stalled") && event["flow"] == failed["flow"]);
                assert!(stall["seq"].as_u64() < failed["seq"].as_u64() && agent.end_of(&stall).is("flow_failed"));
            }
            said += &failed.to_string();
        }
        hook.remove();
        said.to_lowercase()
    }

    fn drop_packets_to(&self, hook: &Hook) {
        filter(&self.cluster.net.pod, "input", &format!("tcp dport {} drop", hook.backend.port()));
    }
}

fn each_fault_through(protocol: &str, closed_port: &str) -> Judged {
    let mut lab = Judged::start(protocol);
    let healthy = lab.hook();
    (0..5).for_each(|_| drop(healthy.call()));
    lab.agents[0].await_metric("backend_calls_total", &["guard-1-10", "answered"], 5);
    lab.agents[1].await_metric("backend_calls_total", &[&healthy.backend.to_string(), "answered"], 5);
    assert_eq!(lab.laptop.check(&[]).0, 0);
    assert!(lab.agents.iter().all(|agent| agent.alarms().len() == 1 && agent.alarms()[0].contains("tunnelled")));
    healthy.remove();

    let mut hook = lab.hook();
    hook.server = None;
    assert!(lab.expect(hook, closed_port, Some(closed_port)).contains(r#""pod":"guard-2-10""#));
    let hook = lab.hook();
    lab.drop_packets_to(&hook);
    lab.expect(hook, "syn_unanswered", Some("syn_unanswered"));
    let hook = lab.hook();
    hook.behave(Behaviour::Hang);
    lab.expect(hook, "slow_response", None);

    let mut said = String::new();
    for mode in [TunnelMode::NoAgent, TunnelMode::Cut] {
        lab.tunnel.set(mode);
        said += &lab.expect(lab.hook(), "tunnel_failed", Some("tunnel_failed"));
    }
    lab.tunnel.server = None;
    said += &lab.expect(lab.hook(), "tunnel_failed", Some("tunnel_failed"));
    assert_eq!(said.contains("konnectivity"), protocol == "GRPC", "{said}");
    assert!(lab.agents.iter().all(|agent| agent.matching(|event| event.is("path_broken")).is_empty()));
    lab
}

#[test]
fn through_grpc() {
    each_fault_through("GRPC", "refused");
}

#[test]
fn through_http_connect() {
    let mut lab = each_fault_through("HTTPConnect", "backend_unreachable");
    lab.tunnel.start(&lab.cluster.net);
    for mode in [TunnelMode::Envoy, TunnelMode::ConnectedBeforeTheDial] {
        lab.tunnel.set(mode);
        let hook = lab.hook();
        lab.drop_packets_to(&hook);
        lab.expect(hook, "backend_unreachable", Some("backend_unreachable"));
    }
}

#[test]
fn an_envoy_that_is_down_is_not_taken_for_the_webhook() {
    let (net, authority) = (Net::create(), Authority::create("envoy"));
    let certificate = authority.issue(net.folder(), &["client".into()], |_| {});
    let tls = json!({"caBundle": net.write("envoy-ca.pem", authority.pem()), "clientCert": certificate, "clientKey": certificate});
    let transport = json!({"tcp": {"url": "https://192.0.2.254:9443", "tlsConfig": tls}});
    let flag = egress_flag(net.folder(), &json!({"proxyProtocol": "HTTPConnect", "transport": transport}));
    let cluster = Cluster::start_with(net, ProxyMode::Nftables, |apiserver| _ = apiserver.arg(flag));
    let (agents, hook) = (with_and_without_names(&cluster), Hook::go(&cluster));
    hook.add_ready_pod(10);
    assert!(!hook.caller()(Ask::default()).is_ok());
    for agent in &agents {
        assert!(!accounts_for(agent, &hook, 1, "tunnel_failed").to_string().contains("onnectivity"));
    }
    let (status, findings) = Laptop::join(&cluster.net, &cluster.authority).check(&[]);
    assert_eq!((status, findings[0].text("cause")), (1, "tunnel_failed"));
}

#[test]
fn on_a_worker_the_tunnels_own_dials_are_followed_with_no_ranges() {
    let (cluster, _tunnel) = Tunnel::with_a_cluster("GRPC");
    let mut place = Place::new(&cluster.net);
    place.netns = cluster.net.router.clone();
    let worker = place.start(&["--process=proxy-agent"]);
    assert_eq!(worker.all()[0]["limits"], json!([]));
    Hook::go(&cluster).call();
    worker.assert_silent();
    let hook = Hook::go(&cluster);
    filter(&cluster.net.pod, "input", &format!("tcp dport {} drop", hook.backend.port()));
    assert!(!hook.caller()(Ask::default()).is_ok());
    assert_eq!(worker.verdict(hook.backend).expect("syn_unanswered")["process"], "proxy-agent");
}

#[test]
fn a_live_squid_refuses_the_connect_or_passes_it_on() {
    let cluster = Cluster::start_with(Net::create(), ProxyMode::Nftables, |apiserver| {
        apiserver.env("HTTPS_PROXY", format!("http://user:hunter2@{SQUID}"));
    });
    let (agents, net) = (with_and_without_names(&cluster), &cluster.net);
    let check = || agent::check(&mut Place::new(net).command(&["check", &cluster.kubeconfig_flag()]));
    // With no address for the Service's name, it answers 500.
    for (access, status) in [("deny all", 403), ("allow all", 500)] {
        let (_squid, hook) =
            (squid(net, access, ""), Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": 10})));
        assert!(!hook.caller()(Ask::default()).is_ok());
        let (code, mut findings) = check();
        assert!(code == 1 && findings.len() == 1 && findings[0]["severity"] == "error", "{findings:?}");
        findings.extend(agents.iter().map(|agent| accounts_for(agent, &hook, 2, "proxy_intercepts")));
        for finding in findings.into_iter().map(|finding| finding.expect("proxy_intercepts")) {
            assert!(
                finding.evidence("http_status")["status"] == status && !finding.to_string().contains("hunter2"),
                "{finding}"
            );
        }
        hook.remove();
    }

    let hook = Hook::go(&cluster);
    net.router.sh(&format!(
        "nft 'add table ip services; add chain ip services out {{ type nat hook output priority -100; }}; add rule ip services out tcp dport 443 dnat to {}'",
        hook.backend
    ));
    let _squid = squid(net, "allow all", &format!("{} {}.default.svc\n", hook.backend.ip(), hook.name));
    // A real call would leave a connection in the pool, on which a hang cannot be told.
    assert_eq!(agent::check(&mut Place::new(net).command(&["check", "--no-call", &cluster.kubeconfig_flag()])).0, 0);
    hook.behave(Behaviour::Hang);
    assert!(!hook.caller()(Ask::default()).is_ok());
    for agent in &agents {
        let failed = accounts_for(agent, &hook, 1, "slow_response");
        agent.first(|event| event.is("flow_stalled") && event["flow"] == failed["flow"]);
    }
}
