//! A real kubelet and containerd, in a network namespace of the lab.
//!
//! A node has its own mounts and its own process IDs, so all its pods end with it.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::{Daemon, Net, Netns, cgroup, program, source};

pub const LAB_IMAGE: &str = "localhost/lab:latest";

pub struct Node {
    pub daemon: Daemon,
    /// Static pods go here.
    pub manifests: PathBuf,
    /// Its part of each cgroup v1 hierarchy. That of version 2 goes with the lab's.
    cgroups: Vec<PathBuf>,
}

pub struct NodeSetup<'a> {
    pub name: &'a str,
    pub address: &'a str,
    /// Its pods are in 10.244.NUMBER.0/24.
    pub number: u8,
    pub kubeconfig: &'a Path,
    pub images: &'a [PathBuf],
}

impl Node {
    pub fn start(net: &Net, netns: &Netns, setup: &NodeSetup) -> Self {
        let NodeSetup { name, address, number, kubeconfig, images } = *setup;
        let (folder, cgroup) = (net.fresh(name), format!("{}/{name}", net.cgroup.name));
        let write = |file: &str, content: String| {
            std::fs::create_dir_all(folder.join(file).parent().unwrap()).unwrap();
            std::fs::write(folder.join(file), content).unwrap();
        };
        let ranges = json!([
            [{"subnet": format!("10.244.{number}.0/24"), "rangeStart": format!("10.244.{number}.20")}],
            [{"subnet": format!("fd00:244:{}::/64", 100 + number)}],
        ]);
        let ipam = json!({"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}]});
        write(
            "cni/10-lab.conflist",
            json!({"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "ptp", "mtu": 1450, "ipam": ipam}]})
                .to_string(),
        );
        write(
            "containerd.toml",
            format!(
                r#"version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{LAB_IMAGE}"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{}/cni" }}
"#,
                folder.display()
            ),
        );
        let manifests = folder.join("manifests");
        std::fs::create_dir(&manifests).unwrap();
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock", "staticPodPath": manifests,
            "cgroupDriver": "cgroupfs", "cgroupRoot": cgroup, "enforceNodeAllocatable": [],
            "failSwapOn": false, "oomScoreAdj": 0, "resolvConf": "", "featureGates": {"KubeletInUserNamespace": true},
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"},
            "evictionHard": {"memory.available": "1Mi"}, "imageGCHighThresholdPercent": 100, "makeIPTablesUtilChains": false,
            "nodeStatusUpdateFrequency": "2s",
        });
        write("kubelet.json", kubelet.to_string());

        let mut command = netns.command("unshare");
        command
            .args(["--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "bash"])
            .arg(source("tests/src/node.sh"));
        command.current_dir(&folder).env("NODE", name).env("ADDRESS", address).env("CGROUP", &cgroup);
        command.env("KUBELET", program("kubelet")).env("KUBECONFIG", kubeconfig).args(images);
        let cgroups =
            cgroup::own_in_version_1().into_iter().map(|own| own.join(net.cgroup.name.trim_start_matches('/')));
        Self { daemon: Daemon::start(&mut command, net.folder()), manifests, cgroups: cgroups.collect() }
    }

    /// Where the kubelet keeps its pods' logs, which is among the node's own mounts.
    pub fn pod_logs(&self) -> PathBuf {
        format!("/proc/{}/root/var/log/pods", self.daemon.pid()).into()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.daemon.log();
            let errors =
                Vec::from_iter(log.lines().filter(|line| !line.starts_with('I') && !line.contains("level=info")));
            println!("{}", errors[errors.len().saturating_sub(15)..].join("\n"));
        }
        let _ = (self.daemon.child.kill(), self.daemon.child.wait());
        // The kernel ends the namespace's other processes in the background.
        crate::sleep_ms(500);
        self.cgroups.iter().for_each(|cgroup| cgroup::remove(cgroup));
    }
}
