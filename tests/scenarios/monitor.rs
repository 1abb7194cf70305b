//! `monitor`, with a kubeconfig and no privilege.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use hookwatch_lab::{
    Agent, Cluster, Daemon, Hook, agent::Place, balancer, callers::Callers, cluster::kubeconfig, faults::Fault,
    hook::Ask, netns::output, until,
};

use crate::workarounds::write_passes;

fn monitor(cluster: &Cluster, kubeconfig_flag: &str) -> Agent {
    Place::new(&cluster.net).start_monitor(&[kubeconfig_flag, "--interval=2s"])
}

fn with_a_pod(cluster: &Cluster) -> Hook {
    let hook = Hook::go(cluster);
    hook.add_ready_pod(10);
    hook
}

fn await_more_rounds(monitor: &Agent, more: u64) {
    let rounds = || monitor.place.status()["monitor"]["rounds"].as_u64().unwrap();
    let goal = rounds() + more;
    until("more rounds", || rounds() >= goal);
}

#[test]
fn faults_are_found_before_any_call_and_their_way_out_works() {
    let mut cluster = Cluster::start();
    let faults = [
        Fault::PortClosed,
        Fault::NoEndpoints,
        Fault::ExpiredCertificate,
        Fault::FrozenWebhook,
        Fault::PodPortFiltered,
    ];
    let (mut hooks, healthy) = (faults.map(|_| with_a_pod(&cluster)), with_a_pod(&cluster));
    let monitor = monitor(&cluster, &cluster.kubeconfig_flag());
    monitor.await_metric("target_up", &[], 6);
    faults.iter().zip(&mut hooks).for_each(|(fault, hook)| fault.stage(&mut cluster, hook));
    for (fault, hook) in faults.iter().zip(&hooks) {
        let verdict = monitor.first(|event| event.is("target_down") && event["target"] == hook.target());
        let verdict = verdict.expect(fault.story().1);
        cluster.responder().prove_workaround(&verdict, || write_passes(hook));
    }
    assert_eq!(monitor.metric("target_up", &[&healthy.target()]), 1);
    assert!(monitor.place.text(&["status"]).contains("way out"));
    until("the counts", || monitor.has_equal_counts());

    hooks[0].restart(&cluster);
    // The silent pods make each round long, and the one under way may have tested it already.
    await_more_rounds(&monitor, 2);
    monitor.first(|event| event.is("incident_closed") && event["target"] == hooks[0].target());
    let incidents = monitor.place.incidents(&["--webhook", &hooks[0].webhook()]);
    let rejected = cluster.net.counts.read().unwrap()[&(hooks[0].webhook(), "rejected")];
    assert_eq!((incidents.len(), &incidents[0]["rejected"]), (1, &rejected.into()));
    assert!(
        monitor.place.history(&[]).iter().all(|event| event["target"] != healthy.target() || event["event"] == "risk")
    );
}

#[test]
fn an_api_that_is_down_is_one_finding_and_its_restart_loses_no_later_call() {
    let mut cluster = Cluster::start();
    let (healthy, mut broken) = (with_a_pod(&cluster), with_a_pod(&cluster));
    broken.server = None;
    let monitor = monitor(&cluster, &cluster.kubeconfig_flag());
    let fail_calls = |count| {
        let callers = Callers::start(&broken, 4, Ask::default());
        callers.await_failed(count);
        callers.stop();
        until("the counts", || monitor.has_equal_counts());
    };
    fail_calls(40);
    cluster.net.counts.carry_over();
    let _ = cluster.plane.apiserver.child.kill();
    monitor.first(|event| event.is("target_down") && event["cause"] == "apiserver_unreachable");
    assert_eq!(monitor.metric("monitor_api_up", &[]), 0);
    assert_eq!(monitor.place.find_metric("target_up", &[&healthy.target()]), None);

    cluster.plane.restart(&cluster.net);
    fail_calls(10);
    monitor.await_metric("target_up", &[&healthy.target()], 1);
    assert_eq!(monitor.matching(|event| event.is("target_down") && event["target"] == healthy.target()).len(), 0);
}

#[test]
fn with_few_permissions_it_does_what_it_can_and_says_what_it_cannot_see() {
    let cluster = Cluster::shared();
    let (untested, empty) = (with_a_pod(&cluster), with_a_pod(&cluster));
    let responder = cluster.responder();
    responder.run("kubectl create serviceaccount few");
    responder.run("kubectl create clusterrole few --verb=list,watch --resource=validatingwebhookconfigurations,services,endpointslices");
    responder.run("kubectl create clusterrolebinding few --clusterrole=few --serviceaccount=default:few");
    let token = output(cluster.kubectl().args(["create", "token", "few"]));
    let file = cluster.net.write("few", kubeconfig("https://127.0.0.1:6443", &cluster.authority, token.trim()));
    let monitor = monitor(&cluster, &format!("--kubeconfig={}", file.display()));
    empty.set_endpoints(&cluster, &[]);
    monitor.first(|event| event.is("target_down") && event["target"] == empty.target()).expect("no_endpoints");
    let status = monitor.place.status();
    let limits = status["limits"].to_string();
    assert!(
        limits.contains("/metrics") && limits.contains("pods/proxy") && status["calls_watched"] == false,
        "{status}"
    );
    assert_eq!(monitor.place.find_metric("target_up", &[&untested.target()]), None);
}

#[test]
fn it_waits_as_long_as_an_overloaded_api_asks_and_blames_no_webhook() {
    const RETRY_AFTER: Duration = Duration::from_secs(3);
    let cluster = Cluster::shared();
    let _hook = with_a_pod(&cluster);
    let mut proxy = Daemon::start(cluster.kubectl().args(["proxy", "--port=7001"]), cluster.net.folder());
    proxy.await_ready("kubectl proxy", |proxy| proxy.log().contains("Starting"));

    // It sheds the tests of pods as an apiserver would, and passes on all else.
    let (front, netns) =
        (cluster.net.host.enter(|| TcpListener::bind("127.0.0.1:7002").unwrap()), cluster.net.host.clone());
    let refusals = Arc::<Mutex<Vec<Instant>>>::default();
    let noted = refusals.clone();
    std::thread::spawn(move || {
        for mut client in front.incoming().flatten() {
            let (mut server, noted) = (netns.enter(|| TcpStream::connect("127.0.0.1:7001").unwrap()), noted.clone());
            balancer::pass_on(&server, &client);
            std::thread::spawn(move || {
                let mut request = [0; 8192];
                while let Ok(length @ 1..) = client.read(&mut request) {
                    let _ = if String::from_utf8_lossy(&request[..length]).contains("/proxy") {
                        // The round's last test has then begun, so the wait falls to the next round.
                        hookwatch_lab::sleep_ms(100);
                        noted.lock().unwrap().push(Instant::now());
                        let headers = format!(
                            "Retry-After: {}\r\nX-Kubernetes-Pf-Flowschema-Uid: 1\r\nContent-Length: 43",
                            RETRY_AFTER.as_secs()
                        );
                        client.write_all(format!("HTTP/1.1 429 Too Many Requests\r\n{headers}\r\n\r\nToo many requests, please try again later.\n").as_bytes())
                    } else {
                        server.write_all(&request[..length])
                    };
                }
            });
        }
    });
    let file =
        cluster.net.write("front", kubeconfig("http://127.0.0.1:7002", &cluster.authority, hookwatch_lab::api::TOKEN));
    let monitor = monitor(&cluster, &format!("--kubeconfig={}", file.display()));
    await_more_rounds(&monitor, 1);
    let refusals = refusals.lock().unwrap().clone();
    let gaps = Vec::from_iter(refusals.windows(2).map(|pair| pair[1] - pair[0]));
    assert!(!gaps.is_empty() && gaps.iter().all(|gap| *gap >= RETRY_AFTER), "{gaps:?}");
    assert_eq!(monitor.matching(|event| event.is("target_down")).len(), 0);
    assert!(monitor.place.status()["limits"].to_string().contains("overloaded"));
}
