//! Control planes that scenarios take turns on, since starting one costs more than most scenarios do.
//!
//! A scenario has its cluster to itself. Afterwards its objects, its filters and the apiserver's counts are removed.
//! The next scenario gets that cluster only if it then looks as it did when it was new. Any other is stopped.

use std::{
    collections::BTreeSet,
    ops::Deref,
    path::PathBuf,
    sync::{Mutex, Once, mpsc},
    time::Duration,
};

use serde_json::Value;

use crate::{Cluster, cgroup, etcd, holds_within, net::unfilter, until};

/// An idle control plane takes a few percent of a core.
const MOST_IDLE: usize = 4;
/// After this long, starting another cluster is quicker than waiting for this one to come to rest.
const TIME_TO_SETTLE: Duration = Duration::from_secs(2);
/// The apiserver renews these by itself.
const RENEWED: [&str; 2] = ["/registry/masterleases/", "/registry/leases/kube-system/apiserver-"];
/// Objects of these kinds change how the apiserver works, for a while even after they are gone.
const LASTING: [&str; 5] = [
    "/registry/apiextensions.k8s.io/",
    "/registry/apiregistration.k8s.io/",
    "/registry/flowschemas/",
    "/registry/prioritylevelconfigurations/",
    "/registry/servicecidrs/",
];

static IDLE: Mutex<Vec<Reusable>> = Mutex::new(Vec::new());

/// It gives no mutable access, so a scenario that stops or replaces a part of the control plane starts its own.
pub struct SharedCluster(Option<Reusable>);

impl Cluster {
    /// Like [`Self::start`], but the control plane may have served other scenarios before.
    pub fn shared() -> SharedCluster {
        crate::turns::await_turn();
        let idle = IDLE.lock().unwrap().pop();
        SharedCluster(Some(idle.unwrap_or_else(Reusable::start)))
    }
}

impl SharedCluster {
    /// Removes what the scenario has left, and says what keeps the cluster from being as new.
    pub fn reset(&self) -> Result<(), Trace> {
        self.0.as_ref().unwrap().reset()
    }
}

impl Deref for SharedCluster {
    type Target = Cluster;
    fn deref(&self) -> &Cluster {
        &self.0.as_ref().unwrap().cluster
    }
}

impl Drop for SharedCluster {
    fn drop(&mut self) {
        let used = self.0.take().unwrap();
        if std::thread::panicking() || IDLE.lock().unwrap().len() >= MOST_IDLE {
            return;
        }
        match used.reset() {
            Ok(()) => IDLE.lock().unwrap().push(used),
            Err(trace) => println!("The cluster is not used again, for its {trace:?}."),
        }
    }
}

/// What a scenario may leave behind that keeps its cluster from being used again.
#[derive(Debug, PartialEq, Eq)]
pub enum Trace {
    RequestsUnderWay,
    Network,
    Objects,
    ProxyRules,
    Counts,
    Kubeconfig,
}

/// A cluster, and how it looked when it was new.
struct Reusable {
    cluster: Cluster,
    api_handles: usize,
    network: String,
    objects: etcd::Revisions,
    proxy_rules: BTreeSet<String>,
    files: BTreeSet<PathBuf>,
    kubeconfig: Vec<u8>,
    /// Its programs die with the thread that started them, which waits until this is dropped.
    _keeps_the_parent_thread: mpsc::Sender<()>,
}

impl Reusable {
    fn start() -> Self {
        stop_the_idle_at_exit();
        let (hand_over, started) = mpsc::channel();
        let (keep, kept) = mpsc::channel();
        std::thread::spawn(move || {
            hand_over.send(Cluster::start()).unwrap();
            let _ = kept.recv();
        });
        let cluster = started.recv().expect("the cluster did not start");
        until("kube-proxy's rules for IPv6", || cluster.rules().contains("table ip6 kube-proxy"));
        Self {
            api_handles: cluster.api.handles(),
            network: network(&cluster),
            objects: objects(&cluster),
            proxy_rules: proxy_rules(&cluster),
            files: files(&cluster),
            kubeconfig: std::fs::read(&cluster.kubeconfig).unwrap(),
            _keeps_the_parent_thread: keep,
            cluster,
        }
    }

    fn reset(&self) -> Result<(), Trace> {
        let (cluster, net) = (&self.cluster, &self.cluster.net);
        [&net.host, &net.router, &net.pod].into_iter().for_each(unfilter);
        settle(Trace::RequestsUnderWay, || cluster.api.handles() == self.api_handles && !has_open_calls(cluster))?;
        require(Trace::Network, network(cluster) == self.network)?;
        require(Trace::Kubeconfig, std::fs::read(&cluster.kubeconfig).is_ok_and(|now| now == self.kubeconfig))?;
        self.delete_new_objects()?;
        settle(Trace::ProxyRules, || proxy_rules(cluster) == self.proxy_rules)?;

        cluster.api.request("DELETE", "/metrics", &Value::Null);
        let metrics = cluster.api.get("/metrics");
        require(Trace::Counts, metrics.is_ok() && !metrics.body.contains("\napiserver_admission_webhook_"))?;

        for netns in [&net.host, &net.router] {
            netns.sh("conntrack -F; ip tcp_metrics flush; ip -4 route flush cache; ip -6 route flush cache
                      ip neighbour flush nud failed nud incomplete");
        }
        for file in files(cluster).difference(&self.files) {
            // One that stays does no harm: it is in the way only of a scenario that then fails on it.
            let _ = if file.is_dir() { std::fs::remove_dir_all(file) } else { std::fs::remove_file(file) };
        }
        cgroup::remove(&net.cgroup.directory(&net.cgroup.name));
        cluster.number_from_one();
        Ok(())
    }

    fn delete_new_objects(&self) -> Result<(), Trace> {
        let (old, new): (etcd::Revisions, etcd::Revisions) =
            objects(&self.cluster).into_iter().partition(|(key, _)| self.objects.contains_key(key));
        require(Trace::Objects, old == self.objects && !new.keys().any(|key| is_below(key, &LASTING)))?;
        new.keys().for_each(|key| etcd::delete(&self.cluster.net.host, key));
        require(Trace::Objects, objects(&self.cluster) == self.objects)
    }
}

fn require(trace: Trace, is_gone: bool) -> Result<(), Trace> {
    if is_gone { Ok(()) } else { Err(trace) }
}

fn settle(trace: Trace, is_gone: impl Fn() -> bool) -> Result<(), Trace> {
    require(trace, holds_within(TIME_TO_SETTLE, is_gone))
}

fn is_below(key: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| key.starts_with(prefix))
}

fn objects(cluster: &Cluster) -> etcd::Revisions {
    etcd::revisions(&cluster.net.host).into_iter().filter(|(key, _)| !is_below(key, &RENEWED)).collect()
}

fn has_open_calls(cluster: &Cluster) -> bool {
    let beyond_loopback = "ss -Htn state established state syn-sent '( not dst 127.0.0.1 and not dst [::1] )'";
    !cluster.net.host.sh(beyond_loopback).is_empty()
}

/// Links, addresses, routes, tables of rules, listening ports and settings, in each namespace.
fn network(cluster: &Cluster) -> String {
    let script = "ip -details link; ip -brief address; tc qdisc; nft list tables; cat /proc/thread-self/net/*_tables_names || true
                  for family in -4 -6; do ip $family rule; ip $family route show table all; done
                  ss -Hltun | awk '{print $5}' | sort
                  grep -rs . /proc/sys/net/ipv4 /proc/sys/net/ipv6/conf || true";
    let net = &cluster.net;
    [&net.host, &net.router, &net.pod].map(|netns| netns.sh(script)).concat()
}

/// kube-proxy empties the chains of a deleted Service at once, and removes them only later.
fn proxy_rules(cluster: &Cluster) -> BTreeSet<String> {
    cluster.rules().lines().map(str::trim).filter(|line| !line.starts_with("chain ")).map(String::from).collect()
}

fn files(cluster: &Cluster) -> BTreeSet<PathBuf> {
    std::fs::read_dir(cluster.net.folder()).unwrap().flatten().map(|entry| entry.path()).collect()
}

/// A static is never dropped, so the folders and cgroups of the last clusters would stay behind.
fn stop_the_idle_at_exit() {
    extern "C" fn stop() {
        IDLE.lock().unwrap().clear();
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: `stop` takes no argument, and uses only a static, which outlives it.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(stop) });
}
