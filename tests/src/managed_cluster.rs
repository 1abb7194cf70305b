//! The real cluster as a provider would run it: three apiservers behind a balancer, which reach the pods through a tunnel.

use serde_json::{Value, json};

use crate::{
    Daemon,
    agent::Events,
    api::Api,
    balancer, cluster,
    counts::{self, ApiserverCounts, FailureCounts},
    eventually,
    netns::output,
    overlay::{MASTER, WORKER},
    program,
    real_cluster::RealCluster,
    source,
    tunnel::Tunnel,
    until,
};

const BALANCER_PORT: u16 = 6440;

/// The first is the static pod's.
const PORTS: [u16; 3] = [6443, 6444, 6445];

pub const NAMESPACE: &str = "monitoring";
const MONITOR: &str = "deployment/hookwatch-monitor";

pub struct ManagedCluster {
    pub apis: [Api; 3],
    pub tunnel: Tunnel,
    counts: [ApiserverCounts; 3],
    further_apiservers: [Daemon; 2],
    pub real: RealCluster,
}

impl ManagedCluster {
    pub fn start() -> Self {
        let mut tunnel = None;
        let real = RealCluster::start_with(&[], |net, plane| {
            net.router.sh(&format!("ip route add 10.244.0.0/24 via {MASTER}; ip route add 10.244.1.0/24 via {WORKER}"));
            let (new, flag) = Tunnel::in_folder(&plane.folder, "GRPC");
            tunnel.insert(new).start(net);
            plane.flags.extend([flag, "--enable-aggregator-routing".into()]);
        });
        let further_apiservers = [PORTS[1], PORTS[2]].map(|port| start_apiserver(&real, port));
        balancer::start(&real.net.host, ([0, 0, 0, 0], BALANCER_PORT).into(), PORTS.into());
        let apis = PORTS.map(|port| real.api.at_port(port));
        let counts = apis.each_ref().map(|api| {
            await_ready(api);
            let counts = ApiserverCounts::default();
            counts.read_from(api);
            counts
        });
        real.await_webhook();
        Self { apis, tunnel: tunnel.unwrap(), counts, further_apiservers, real }
    }

    /// Kills the last apiserver, and starts another in its place.
    pub fn replace_an_apiserver(&mut self) {
        self.counts[2].carry_over();
        let apiserver = &mut self.further_apiservers[1];
        let _ = (apiserver.child.kill(), apiserver.wait());
        *apiserver = start_apiserver(&self.real, PORTS[2]);
        await_ready(&self.apis[2]);
    }

    /// Installs the chart's monitor, in a namespace that enforces the restricted Pod Security level. Its pod is on
    /// the master's node, away from the faults that are staged on the worker. Returns its events.
    pub fn install_monitor(&self) -> (Events, Daemon) {
        let RealCluster { api, net, kubeconfig, .. } = &self.real;
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        api.create("/api/v1/namespaces", &json!({"metadata": {"name": NAMESPACE, "labels": labels}}));
        let monitor = json!({
            "enabled": true, "interval": "3s", "apiServer": format!("https://{MASTER}:{BALANCER_PORT}"),
            "nodeSelector": {"kubernetes.io/hostname": "cp"}, "tolerations": [{"operator": "Exists"}],
        });
        let values = net.write("values.json", json!({"agents": {"enabled": false}, "monitor": monitor}).to_string());
        let flags = ["--namespace", NAMESPACE, "--values", values.to_str().unwrap()];
        cluster::install_chart(net, kubeconfig, &source("deploy/chart"), &flags);
        self.real.await_rollout(NAMESPACE, MONITOR);
        // The kubelet's log is asked for through the apiserver, so `tail` would be cut with the tunnel.
        let pod = &self.pod()["metadata"];
        let folder = format!("{NAMESPACE}_{}_{}", pod["name"].as_str().unwrap(), pod["uid"].as_str().unwrap());
        let log = self.real.master.pod_logs().join(folder).join("hookwatch/0.log");
        let mut follow = net.host.command("sh");
        follow.args(["-c", "tail -n +1 --pid=$$ -f \"$0\" | sed -un 's/^[^ ]* stdout F //p'"]).arg(log);
        let mut follower = Daemon::piped(&mut follow, net.folder());
        let events = Events::collect(follower.child.stdout.take().unwrap());
        events.first(|event| event.is("started"));
        (events, follower)
    }

    fn pod(&self) -> Value {
        self.real.api.get(&format!("/api/v1/namespaces/{NAMESPACE}/pods")).ok().json()["items"][0].take()
    }

    pub fn monitor_status(&self) -> Value {
        let mut status = self.real.kubectl(&["-n", NAMESPACE, "exec", MONITOR, "--", "hookwatch", "status"]);
        eventually("the monitor's status", || serde_json::from_slice(&status.output().unwrap().stdout).ok())
    }

    /// The sum of the three apiservers' counts of failed calls.
    pub fn failed_calls(&self) -> FailureCounts {
        let mut sum = FailureCounts::new();
        for (key, count) in self.counts.iter().flat_map(|counts| counts.read().unwrap()) {
            *sum.entry(key).or_default() += count;
        }
        sum
    }

    pub fn await_equal_counts(&self) {
        let name = self.pod()["metadata"]["name"].take();
        let path = format!("/api/v1/namespaces/{NAMESPACE}/pods/{}:9447/proxy/metrics", name.as_str().unwrap());
        until("the monitor's counts to equal the apiservers' sum", || {
            let mut counted = counts::of_agent(&output(&mut self.real.kubectl(&["get", "--raw", &path])));
            counted.retain(|_, count| *count > 0);
            counted == self.failed_calls()
        });
    }
}

/// It gets a host name of its own, in a namespace of its own, since that names its Lease.
fn start_apiserver(real: &RealCluster, port: u16) -> Daemon {
    let mut command = real.net.host.command("unshare");
    command.args(["--uts", "sh", "-c", &format!("echo cp-{port} > /proc/sys/kernel/hostname; exec \"$0\" \"$@\"")]);
    command.arg(program("kube-apiserver")).env("GOGC", "400").current_dir(&real.plane.folder).args(&real.plane.flags);
    command.args([&format!("--secure-port={port}"), "--endpoint-reconciler-type=none"]);
    Daemon::start(&mut command, real.net.folder())
}

fn await_ready(api: &Api) {
    until("an apiserver", || api.try_request("GET", "/readyz", &Value::Null).is_ok_and(|reply| reply.is_ok()));
}
