//! `hookwatch trace`.

use std::process::Command;

use hookwatch_lab::{
    Agent, Cluster, Family, Fault, Hook, Net,
    agent::Place,
    cluster::ProxyMode,
    hook::Tls,
    net::{filter, unfilter},
    overlay::Overlay,
    program,
};
use serde_json::Value;

/// Its exit status, its JSON, and the first step that failed.
fn trace(command: &mut Command) -> (i32, Value, String) {
    let output = command.output().unwrap();
    let traced: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    let failed = traced["steps"].as_array().unwrap().iter().find(|step| step["result"] == "failed");
    let failed = failed.map_or("", |step| step["step"].as_str().unwrap()).to_owned();
    (output.status.code().unwrap(), traced, failed)
}

#[test]
fn it_draws_the_whole_way_through_a_tunnel() {
    let net = Net::create();
    Overlay::Vxlan.lay(&net);
    let cluster = Cluster::start_with(net, ProxyMode::Nftables, |_| {});
    let (hook, place) = (Hook::go(&cluster), Place::new(&cluster.net));
    let command =
        |target: &str, format: &str| place.command(&["trace", target, &cluster.kubeconfig_flag(), "-o", format]);
    let text = String::from_utf8(command(&hook.webhook(), "text").output().unwrap().stdout).unwrap();
    println!("{text}");
    hookwatch_lab::assert_fits_80_columns(&text);
    let steps = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("  ✓ ")?.split(' ').next()));
    assert_eq!(steps, ["address", "route", "translation", "rules", "tunnel", "hops", "TLS"]);
    for words in [
        "10.96.7.1:443 to 10.244.1.10:8443",
        "kube-proxy",
        "VXLAN to 198.51.100.2, UDP 8472",
        "192.0.2.254 answers",
        "is valid for guard-1.default.svc",
    ] {
        assert!(hookwatch_lab::unwrapped(&text.replace('│', "")).contains(words), "{words}");
    }
    let unused = Hook::service(&cluster, Family::V4, Tls::GO);
    for target in [hook.target(), unused.target(), hook.cluster_ip.to_string(), hook.backend.to_string()] {
        let (status, traced, _) = trace(&mut command(&target, "json"));
        assert!(status == 0 && traced["findings"] == Value::Array(Vec::new()), "{traced}");
    }

    let net = &cluster.net;
    for (netns, hook_name, rule, step, words) in [
        (&net.host, "output", "tcp dport 8443 drop", "rules", "handle 2 of chain output"),
        (&net.host, "input", "tcp sport 8443 drop", "rules", "handle 2 of chain input"),
        (&net.host, "output", "udp dport 8472 drop", "tunnel", "handle 2 of chain output"),
        (&net.router, "forward", "udp dport 8472 drop", "tunnel", "Allow UDP 8472"),
        (&net.pod, "input", "tcp dport 8443 drop", "hops", "this port is filtered"),
    ] {
        filter(netns, hook_name, rule);
        let (status, traced, failed) = trace(&mut command(&hook.webhook(), "json"));
        assert!(status == 1 && failed == step && traced["findings"].to_string().contains(words), "{rule}: {traced}");
        unfilter(netns);
    }
    assert!(!net.host.sh("nft list ruleset").contains("nftrace"));
}

#[test]
fn it_stops_at_the_step_of_each_fault() {
    use Fault::*;
    let mut cluster = Cluster::start();
    for (fault, step) in [
        (LinkLocalOnly, "address"),
        (NoDefaultRoute, "route"),
        (NoKubeProxy, "translation"),
        (NoEndpoints, "translation"),
        (HostFirewall, "rules"),
        (PodPortFiltered, "hops"),
        (PortClosed, "hops"),
        (Mtu, "hops"),
        (FrozenWebhook, "tls"),
        (ExpiredCertificate, "tls"),
    ] {
        let mut hook = Hook::deploy(&cluster, if fault == LinkLocalOnly { Family::V6 } else { Family::V4 });
        fault.stage(&mut cluster, &mut hook);
        let (status, traced, failed) =
            trace(&mut Place::new(&cluster.net).command(&["trace", &hook.webhook(), &cluster.kubeconfig_flag()]));
        assert!(
            status == 1 && failed == step && traced["findings"][0]["cause"] == fault.story().1,
            "{fault:?}: {traced}"
        );
        hook.remove();
        fault.mend(&mut cluster);
    }
}

#[test]
fn it_works_from_the_agents_last_view_and_without_root() {
    let cluster = Cluster::shared();
    let (hook, agent) = (Hook::go(&cluster), Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]));
    agent.await_cached(&hook.backend.to_string());
    assert_eq!(trace(&mut agent.place.command(&["trace", &hook.webhook()])).0, 0);

    for (place, target, words) in [
        (&agent.place, "guard", "those like it are: guard-1.example.com"),
        (&Place::new(&cluster.net), "guard", "give --kubeconfig"),
    ] {
        let output = place.command(&["trace", target]).output().unwrap();
        assert!(
            output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }

    filter(&cluster.net.router, "forward", "tcp dport 8443 drop");
    let copy = cluster.net.fresh("hookwatch");
    hookwatch_lab::netns::output(Command::new("cp").arg(program("hookwatch")).arg(&copy));
    let mut nobody = cluster.net.host.command("setpriv");
    nobody
        .args(["--reuid=65534", "--regid=65534", "--clear-groups"])
        .arg(copy)
        .args(["trace", &hook.backend.to_string()]);
    let (status, traced, failed) = trace(agent.place.apply(&mut nobody));
    assert!(status == 1 && failed == "hops" && traced.to_string().contains("needs CAP_NET_ADMIN"), "{traced}");
}
