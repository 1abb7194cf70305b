//! `hookwatch check` against a cluster and against name servers.

use std::process::Command;

use base64::{Engine, prelude::BASE64_STANDARD};
use hookwatch_lab::{
    Agent, Cluster, Event, Family, Fault, Hook, Net,
    agent::{Place, check},
    api::TOKEN,
    cluster::kubeconfig,
    name_server::name_server,
    net::filter,
    netns::output,
    pki::Authority,
    program, source,
};
use serde_json::json;
use simple_dns::RCODE;

fn check_cluster(cluster: &Cluster) -> (i32, Vec<Event>) {
    check(&mut Place::new(&cluster.net).command(&["check", &cluster.kubeconfig_flag(), "--timeout=700ms"]))
}

#[test]
fn it_names_the_faults_that_a_handshake_can_show() {
    let mut cluster = Cluster::start();
    use Fault::*;
    for fault in [
        LinkLocalOnly,
        NoDefaultRoute,
        NoKubeProxy,
        PodPortFiltered,
        PortClosed,
        Mtu,
        FrozenWebhook,
        NoEndpoints,
        StaleBackend,
    ] {
        let mut hook = Hook::deploy(&cluster, if fault == LinkLocalOnly { Family::V6 } else { Family::V4 });
        let (status, findings) = check_cluster(&cluster);
        assert!(status == 0 && findings.is_empty(), "{findings:?}");
        fault.stage(&mut cluster, &mut hook);
        let (status, findings) = check_cluster(&cluster);
        let own = findings
            .iter()
            .find(|finding| finding["service"] == hook.target())
            .unwrap_or_else(|| panic!("{fault:?}: {findings:?}"));
        assert_eq!(
            (status, own.text("severity"), own.text("cause")),
            (1, "error", fault.story().1),
            "{fault:?}: {own}"
        );
        hook.remove();
        fault.mend(&mut cluster);
    }
}

#[test]
fn it_judges_certificates_as_the_apiserver_does() {
    let cluster = Cluster::shared();
    let folder = cluster.net.folder();
    let self_signed = |name: &str| {
        let path = cluster.net.fresh("self-signed");
        let request = format!(
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=DNS:{name} -keyout - -out - 2>/dev/null"
        );
        std::fs::write(&path, output(Command::new("sh").args(["-c", &request]))).unwrap();
        path
    };
    for case in [
        "has expired",
        "not valid for the name",
        "not signed by an authority",
        "self-signed elsewhere",
        "self-signed in the bundle",
    ] {
        let mut hook = Hook::service(&cluster, Family::V4, Default::default());
        let (names, mut config) = ([format!("{}.default.svc", hook.name)], hook.client_config(&cluster));
        hook.certificate = match case {
            "has expired" => {
                cluster.authority.issue(folder, &names, |params| params.not_after = rcgen::date_time_ymd(2020, 1, 1))
            }
            "not valid for the name" => cluster.authority.issue(folder, &["other.default.svc".into()], |_| {}),
            "not signed by an authority" => Authority::create("stranger").issue(folder, &names, |_| {}),
            _ => self_signed(&names[0]),
        };
        if case == "self-signed in the bundle" {
            config["caBundle"] = BASE64_STANDARD
                .encode(output(Command::new("openssl").args(["x509", "-in"]).arg(&hook.certificate)))
                .into();
        }
        hook.server = None;
        hook.server = Some(hook.serve(&cluster, hook.backend));
        hook.register(&cluster, &json!({"clientConfig": config}));

        let (status, findings) = check_cluster(&cluster);
        assert_eq!(status == 0, hook.caller()(Default::default()).is_ok(), "{case}: {findings:?}");
        let words = if case.starts_with("self-signed") { "not signed by an authority" } else { case };
        assert!(
            findings
                .iter()
                .all(|finding| finding["cause"] == "certificate_invalid" && finding.text("summary").contains(words)),
            "{case}: {findings:?}"
        );
        hook.remove();
    }
}

#[test]
fn it_needs_no_root_and_with_no_dial_it_sends_nothing() {
    let mut cluster = Cluster::start();
    let mut hook = Hook::deploy(&cluster, Family::V4);
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag()]);
    agent.await_cached(&hook.backend.to_string());
    Fault::PodPortFiltered.stage(&mut cluster, &mut hook);

    let copy = cluster.net.fresh("hookwatch");
    output(Command::new("cp").arg(program("hookwatch")).arg(&copy));
    let mut as_nobody = cluster.net.host.command("setpriv");
    let (status, findings) = check(
        as_nobody
            .args(["--reuid=65534", "--regid=65534", "--clear-groups"])
            .arg(copy)
            .args(["check", &cluster.kubeconfig_flag()])
            .env("HOOKWATCH_CGROUP", &cluster.net.cgroup.name),
    );
    assert_eq!(status, 1);
    findings.into_iter().find(|finding| finding.is_to(hook.backend)).unwrap().expect("syn_unanswered");

    // In a namespace of its own, where any packet would be its.
    let quiet = Net::create();
    quiet.host.sh("ip route add blackhole 10.244.0.0/16");
    filter(&quiet.host, "output", "meta l4proto { tcp, udp } counter");
    let mut place = Place::new(&quiet);
    place.state.clone_from(&agent.place.state);
    let (status, findings) = check(
        place
            .command(&["check", "--no-dial", &cluster.kubeconfig_flag(), "--from"])
            .arg(source("tests/fixtures/install-config.yaml")),
    );
    assert_eq!((status, findings[0].text("cause"), findings[0].text("service")), (1, "no_route", &*hook.target()));
    assert!(quiet.host.sh("nft list ruleset").contains("packets 0 "));
}

#[test]
fn it_times_the_apis_name_on_each_name_server() {
    let cluster = Cluster::shared();
    let net = &cluster.net;
    name_server(net, "198.51.100.1", 0, RCODE::NoError);
    name_server(net, "198.51.100.2", 1300, RCODE::NoError);
    name_server(net, "198.51.100.3", 0, RCODE::ServerFailure);
    name_server(net, "198.51.100.4", 0, RCODE::NameError);
    name_server(net, "198.51.100.5", 0, RCODE::NoError);
    filter(&net.router, "input", "ip daddr 198.51.100.5 drop");
    let by_name = format!(
        "--kubeconfig={}",
        net.write("by-name", kubeconfig("https://api.lab.test:6443", &cluster.authority, TOKEN)).display()
    );
    let install = format!("--from={}", source("tests/fixtures/install-config.yaml").display());
    let with_servers = |servers: &[u8], flag: &str| {
        let resolv = net.write(
            "resolv.conf",
            servers.iter().map(|last| format!("nameserver 198.51.100.{last}\n")).collect::<String>(),
        );
        let (status, findings) = check(
            net.host
                .command_after(&format!("mount --bind {} /etc/resolv.conf", resolv.display()), program("hookwatch"))
                .args(["check", flag])
                .env("HOOKWATCH_CGROUP", &net.cgroup.name),
        );
        (
            status,
            findings
                .into_iter()
                .map(|finding| finding.expect("dns_failed").text("summary").to_owned())
                .collect::<Vec<_>>()
                .join("\n"),
        )
    };
    assert_eq!(with_servers(&[1], &by_name), (0, String::new()));
    assert_eq!(
        with_servers(&[1, 5], &by_name),
        (1, "Asked for api.lab.test, the name server 198.51.100.5 did not answer in 2 s".into())
    );
    assert_eq!(with_servers(&[4], &install), (0, "api-int.demo.lab.test does not resolve on this host".into()));
    let (status, said) = with_servers(&[2, 3, 1], &install);
    assert!(
        status == 1
            && said.contains("198.51.100.2 ")
            && said.contains("198.51.100.3 failed")
            && !said.contains("198.51.100.1 "),
        "{said}"
    );
}
