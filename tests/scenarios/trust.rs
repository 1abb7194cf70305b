//! Whom `--cluster` believes, what someone on the way can do with its traffic, and what a host's agent may do.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::MetadataExt,
    sync::{Arc, Mutex},
};

use hookwatch_lab::{Agent, Cluster, Hook, Netns, agent::Place, netns::output, program, responder::Responder};
use serde_json::{Value, json};

use crate::workarounds::{verdict_on_a_call, write_passes};

const KEY: &str = "the-readers-key-of-the-lab";

/// The requests that a server has had, each with its answer.
type Exchanges = Arc<Mutex<Vec<(Vec<u8>, Vec<u8>)>>>;

/// Listens at a port of the master, and answers each request as it is told to.
fn serve(netns: &Netns, port: u16, answer: impl Fn(&[u8]) -> Vec<u8> + Send + 'static) -> Exchanges {
    let (listener, exchanges) = (netns.enter(|| TcpListener::bind(("0.0.0.0", port)).unwrap()), Exchanges::default());
    let noted = exchanges.clone();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut request = vec![0; 8192];
            let length = client.read(&mut request).unwrap_or(0);
            request.truncate(length);
            let answer = answer(&request);
            noted.lock().unwrap().push((request, answer.clone()));
            let _ = client.write_all(&answer);
        }
    });
    exchanges
}

fn send_to_agent(place: &Place, request: &[u8]) -> Vec<u8> {
    let mut agent = place.netns.enter(|| TcpStream::connect(("127.0.0.1", place.port)).unwrap());
    let mut answer = Vec::new();
    agent.write_all(request).and_then(|()| agent.read_to_end(&mut answer)).unwrap();
    answer
}

/// Makes a pod with the chart's label and its reader's Secret, which is served at a port of the master.
fn add_pod(cluster: &Cluster, namespace: &str, account: &str, port: u16) {
    let base = format!("/api/v1/namespaces/{namespace}");
    cluster.api.request("POST", "/api/v1/namespaces", &json!({"metadata": {"name": namespace}}));
    cluster.api.create(&format!("{base}/serviceaccounts"), &json!({"metadata": {"name": account}}));
    let secret = json!({"metadata": {"name": "hookwatch-reader"}, "stringData": {"key": KEY}});
    cluster.api.request("POST", &format!("{base}/secrets"), &secret);
    let spec = json!({
        "nodeName": "cp", "serviceAccountName": account,
        "containers": [{"name": "hookwatch", "image": "hookwatch", "ports": [{"containerPort": port}]}],
        "volumes": [{"name": "reader", "secret": {"secretName": "hookwatch-reader"}}],
    });
    let metadata = json!({"name": account, "labels": {"app.kubernetes.io/name": "hookwatch"}});
    cluster.api.create(&format!("{base}/pods"), &json!({"metadata": metadata, "spec": spec}));
    cluster.api.patch(&format!("{base}/pods/{account}/status"), &json!({"status": {"podIP": "192.0.2.1"}}));
}

/// An agent that has a verdict.
fn agent_in_an_outage(cluster: &Cluster) -> (Agent, Hook) {
    let key = format!("--reader-key={}", cluster.net.write("key", KEY).display());
    let (agent, mut hook) = (Agent::start(&cluster.net, &[&cluster.kubeconfig_flag(), &key]), Hook::go(cluster));
    hook.server = None;
    verdict_on_a_call(&agent, &hook);
    (agent, hook)
}

fn agents_in_status(cluster: &Cluster, flags: &[&str]) -> Vec<Value> {
    let mut command = Place::new(&cluster.net).command(&["status", "--cluster", &cluster.kubeconfig_flag()]);
    let status: Value = serde_json::from_slice(&command.args(flags).output().unwrap().stdout).unwrap();
    status["agents"].as_array().unwrap().clone()
}

#[test]
fn a_tenants_pod_is_never_asked_and_displaces_nothing() {
    let cluster = Cluster::shared();
    let (agent, _hook) = agent_in_an_outage(&cluster);
    let place = agent.place.clone();
    serve(&cluster.net.host, 7001, move |request| send_to_agent(&place, request));
    add_pod(&cluster, "monitoring", "hookwatch", 7001);
    let responder = cluster.responder();
    responder
        .run("kubectl create clusterrolebinding hookwatch --clusterrole=view --serviceaccount=monitoring:hookwatch");
    responder.run("kubectl label clusterrolebinding hookwatch app.kubernetes.io/name=hookwatch");

    let asked = serve(&cluster.net.host, 7002, |_| Vec::new());
    add_pod(&cluster, "a-tenant", "hookwatch", 7002);
    add_pod(&cluster, "monitoring", "another-product", 7002);
    let agents = agents_in_status(&cluster, &[]);
    assert_eq!((agents.len(), &agents[0]["verdicts"][0]["cause"]), (1, &json!("refused")), "{agents:?}");
    let incidents = output(&mut agent.place.command(&["incidents", "--cluster", &cluster.kubeconfig_flag()]));
    assert!(incidents.contains("refused"), "{incidents}");
    assert_eq!(asked.lock().unwrap().len(), 0);
}

#[test]
fn someone_on_the_way_can_neither_read_nor_replay_nor_forge() {
    let cluster = Cluster::shared();
    let (agent, hook) = agent_in_an_outage(&cluster);
    let place = agent.place.clone();
    let overheard = serve(&cluster.net.host, 7001, move |request| send_to_agent(&place, request));
    add_pod(&cluster, "kube-system", "hookwatch", 7001);
    assert_eq!(agents_in_status(&cluster, &[])[0]["verdicts"][0]["cause"], "refused");
    output(&mut agent.place.command(&["incidents", "--cluster", &cluster.kubeconfig_flag()]));

    let overheard = overheard.lock().unwrap().clone();
    let answered = Vec::from_iter(overheard.iter().filter(|(_, answer)| answer.starts_with(b"HTTP/1.1 200")));
    assert!(answered.len() >= 3, "the verdicts twice, and the events");
    for (request, answer) in &answered {
        assert!(!String::from_utf8_lossy(answer).contains(&hook.name));
        assert!(send_to_agent(&agent.place, request).starts_with(b"HTTP/1.1 403"));
    }

    let plain = agent.place.status().to_string();
    let plain = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{plain}", plain.len()).into_bytes();
    for (port, forgery) in [(7002, answered[0].1.clone()), (7003, plain)] {
        let namespace = format!("forged-{port}");
        serve(&cluster.net.host, port, move |_| forgery.clone());
        add_pod(&cluster, &namespace, "hookwatch", port);
        let forged = agents_in_status(&cluster, &["--namespace", &namespace]).remove(0);
        assert!(forged["answers"] == false && forged["error"].to_string().contains("not sealed"), "{forged}");
    }
}

#[test]
fn one_command_gives_a_hosts_agent_credentials_that_can_only_read() {
    let cluster = Cluster::shared();
    let (net, etc) = (&cluster.net, cluster.net.fresh("etc"));
    std::fs::create_dir_all(etc.join("kubernetes")).unwrap();
    std::fs::copy(&cluster.kubeconfig, etc.join("kubernetes/admin.conf")).unwrap();
    let on_the_master = |name| net.host.command_after(&format!("mount --bind {} /etc", etc.display()), program(name));
    let printed = [(); 2].map(|()| output(on_the_master("hookwatch").arg("credentials")));
    let made = etc.join("hookwatch/kubeconfig");
    let content: Value = serde_json::from_slice(&std::fs::read(&made).unwrap()).unwrap();
    assert!(!printed.concat().contains(content["users"][0]["user"]["token"].as_str().unwrap()));
    assert_eq!(made.metadata().unwrap().mode() & 0o777, 0o600);

    let as_the_agent = Responder { net, kubeconfig: &made, api: &cluster.api };
    as_the_agent.run("kubectl get validatingwebhookconfigurations,services -A");
    for forbidden in ["get secrets -A", "create configmap one", "delete services --all"] {
        let refusal = as_the_agent.try_command(&format!("kubectl {forbidden}"));
        assert!(String::from_utf8_lossy(&refusal.stderr).contains("forbidden"), "{refusal:?}");
    }

    let (place, mut hook) = (Place::new(net), Hook::go(&cluster));
    let agent = place.start_command(place.apply(on_the_master("hookwatch").arg("run")));
    hook.server = None;
    let verdict = verdict_on_a_call(&agent, &hook);
    assert!(!agent.daemon.log().contains("may not"), "{}", agent.daemon.log());
    output(
        on_the_master("sh").env("HOME", net.folder()).args(["-c", verdict["workaround"]["command"].as_str().unwrap()]),
    );
    hookwatch_lab::until("writes to pass", || write_passes(&hook));

    let over_another = on_the_master("hookwatch").args(["credentials", "--to=/etc/kubernetes/admin.conf"]).output();
    assert_eq!(over_another.unwrap().status.code(), Some(2));
    assert_eq!(std::fs::read(etc.join("kubernetes/admin.conf")).unwrap(), std::fs::read(&cluster.kubeconfig).unwrap());
}
