//! The chart, the manifest and the packages of `cargo xtask dist`, as their users install them.

use std::{
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
    process::Command,
};

use hookwatch_lab::{
    Cluster, Dialer, Family, Fault, Hook, Net, agent::Place, artefact, cluster::install_chart, hook::CRDS,
    netns::output, program, source,
};
use serde_json::{Value, json};

const DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/hookwatch";

fn unpack(archive: &Path, into: PathBuf) -> PathBuf {
    std::fs::create_dir_all(&into).unwrap();
    output(Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(&into));
    into
}

/// The notices and the SBOM agree, and have nothing that only the tests or the build use.
fn assert_says_what_is_linked_in(root: &Path) {
    let read = |name| std::fs::read_to_string(root.join("usr/share/doc/hookwatch").join(name)).unwrap();
    let (notices, sbom) = (read("NOTICES"), serde_json::from_str::<Value>(&read("sbom.cdx.json")).unwrap());
    let components = sbom["components"].as_array().unwrap();
    let has = |name| components.iter().any(|component| component["name"] == name);
    assert!(["rustls", "aya", "aya-ebpf", "glibc"].map(has) == [true; 4], "{sbom}");
    assert!(["proptest", "rcgen", "serde_derive"].map(has) == [false; 3], "{sbom}");
    for component in components.iter().filter(|it| it["purl"].as_str().unwrap().starts_with("pkg:cargo/")) {
        let (name, version) = (component["name"].as_str().unwrap(), component["version"].as_str().unwrap());
        assert!(notices.contains(&format!("\n{name} {version}: ")), "{name} has no notice");
    }
    assert!(notices.contains("GNU LESSER GENERAL PUBLIC LICENSE") && notices.contains("Permission is hereby granted"));
}

#[test]
fn the_manifest_is_the_charts() {
    let mut helm = Command::new(program("helm"));
    let rendered = output(
        helm.args([
            "template",
            "hookwatch",
            "--namespace=kube-system",
            "--kube-version=1.34.0",
            "--set=reader.createSecret=false",
        ])
        .arg(source("deploy/chart")),
    );
    let lines = |text: &str| {
        text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(
        lines(&std::fs::read_to_string(source("deploy/hookwatch.yaml")).unwrap()),
        lines(&rendered),
        "run `cargo xtask generate`"
    );
    output(Command::new(program("helm")).args(["lint", "--strict"]).arg(source("deploy/chart")));
}

#[test]
fn both_forms_apply_and_the_image_runs_with_their_settings() {
    let mut cluster = Cluster::start();
    output(cluster.kubectl().args(["apply", "--validate=strict", "-f"]).arg(source("deploy/hookwatch.yaml")));
    for forbidden in [["get", "secrets"], ["list", "configmaps"], ["update", "services"]] {
        let answer = cluster
            .kubectl()
            .args(["auth", "can-i", "-A", "--as=system:serviceaccount:kube-system:hookwatch"])
            .args(forbidden)
            .output()
            .unwrap();
        assert_eq!(answer.stdout, b"no\n");
    }
    finds_a_fault_from_a_container(&mut cluster);
    output(cluster.kubectl().args(["delete", "-f"]).arg(source("deploy/hookwatch.yaml")));

    for (group, kind, scope) in [
        ("monitoring.coreos.com", "PodMonitor", "Namespaced"),
        ("monitoring.coreos.com", "PrometheusRule", "Namespaced"),
        ("security.openshift.io", "SecurityContextConstraints", "Cluster"),
    ] {
        let plural = kind.to_lowercase().trim_end_matches('s').to_owned() + "s";
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}});
        let spec =
            json!({"group": group, "scope": scope, "names": {"plural": plural, "kind": kind}, "versions": [version]});
        cluster.api.create(CRDS, &json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec}));
        hookwatch_lab::until("the CRD", || cluster.api.get(&format!("/apis/{group}/v1/{plural}")).is_ok());
    }
    let values = "--set=privileged=true,podMonitor.enabled=true,prometheusRule.enabled=true,prometheusRule.runbookBase=https://runbooks.lab.test";
    install_chart(&cluster.net, &cluster.kubeconfig, &source("deploy/chart"), &[values]);
    assert_eq!(
        cluster.api.get("/apis/security.openshift.io/v1/securitycontextconstraints/hookwatch").ok().json()["allowPrivilegedContainer"],
        true
    );
    cluster.api.get("/apis/monitoring.coreos.com/v1/namespaces/kube-system/podmonitors/hookwatch").ok();
    let rules =
        cluster.api.get("/apis/monitoring.coreos.com/v1/namespaces/kube-system/prometheusrules/hookwatch").ok().json()
            ["spec"]
            .to_string();
    assert!(rules.contains("https://runbooks.lab.test/causes.md#{{ $labels.cause }}"));
    output(Command::new(program("promtool")).args(["check", "rules"]).arg(cluster.net.write("rules.yaml", rules)));
    finds_a_fault_from_a_container(&mut cluster);
}

fn finds_a_fault_from_a_container(cluster: &mut Cluster) {
    let (mut place, bundle) = (Place::new(&cluster.net), cluster.net.fresh("bundle"));
    place.socket = bundle.join("run/hookwatch/hookwatch.sock");
    write_bundle(cluster, &bundle);
    let runc = |arguments: &[&str]| {
        let mut command = cluster.net.host.command("runc");
        command.current_dir(&bundle).arg("--root").arg(bundle.join("runc")).args(arguments);
        command
    };
    let (name, mut hook) = (format!("hookwatch-lab-{}", fastrand::u32(..)), Hook::deploy(cluster, Family::V6));
    let _container = Container(runc(&["delete", "--force", &name]));
    let mut status = runc(&["exec", &name, "hookwatch", "status"]);
    let agent = place.start_command(&mut runc(&["run", &name]));
    assert_eq!((agent.all()[0]["node"].clone(), agent.all()[0]["limits"].clone()), (json!("cp"), json!([])));
    assert_eq!(place.status()["probes"], json!([format!("cgroup {}", cluster.net.cgroup.pod())]));
    hookwatch_lab::until("names", || place.status()["names"] == "current");
    assert!(cluster.net.host.enter(|| std::net::TcpStream::connect("192.0.2.1:9447")).is_ok());

    Fault::NoDefaultRoute.stage(cluster, &mut hook);
    hook.caller()(Default::default());
    assert_eq!(agent.verdict(hook.cluster_ip).expect("no_route")["service"], hook.target());
    agent.failed_call(&hook.webhook()).expect("no_route");
    assert!(output(&mut status).contains("no_route"));
    assert!(!agent.daemon.log().contains("WARN"), "{}", agent.daemon.log());
    Fault::NoDefaultRoute.mend(cluster);
}

struct Container(Command);

impl Drop for Container {
    fn drop(&mut self) {
        let _ = self.0.status();
    }
}

/// Does the kubelet's part: from the image and the stored DaemonSet to a runtime's bundle.
fn write_bundle(cluster: &Cluster, bundle: &Path) {
    let layout = unpack(&artefact("HOOKWATCH_DIST", ".oci.tar"), bundle.join("image"));
    let blob = |descriptor: &Value| {
        let digest = &descriptor["digest"].as_str().unwrap()["sha256:".len()..];
        let path = layout.join("blobs/sha256").join(digest);
        assert!(output(Command::new("sha256sum").arg(&path)).starts_with(digest));
        path
    };
    let read = |path: PathBuf| serde_json::from_slice::<Value>(&std::fs::read(path).unwrap()).unwrap();
    let manifest = read(blob(&read(layout.join("index.json"))["manifests"][0]));
    let image = read(blob(&manifest["config"]))["config"].clone();
    assert_says_what_is_linked_in(&unpack(&blob(&manifest["layers"][0]), bundle.join("rootfs")));

    let pod = cluster.api.get(DAEMON_SET).ok().json()["spec"]["template"]["spec"].clone();
    let (container, list) = (&pod["containers"][0], |value: &Value| value.as_array().cloned().unwrap_or_default());
    assert!(pod["hostNetwork"] == true && pod["hostPID"] == true && pod["priorityClassName"] == "system-node-critical");
    let variables = list(&container["env"]).into_iter().map(|variable| {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("spec.nodeName") => "cp".into(),
            Some(_) => "192.0.2.1".into(),
            None => variable["value"].as_str().unwrap().replace("$(HOST_IP)", "192.0.2.1"),
        };
        json!(format!("{}={value}", variable["name"].as_str().unwrap()))
    });
    // A ClusterIP that leads nowhere: the agent must not need it.
    let variables: Vec<_> = variables
        .chain(list(&image["Env"]))
        .chain([json!("KUBERNETES_SERVICE_HOST=10.96.99.99"), json!("KUBERNETES_SERVICE_PORT=443")])
        .chain([json!(format!("HOOKWATCH_CGROUP={}", cluster.net.cgroup.name))])
        .collect();

    let account = bundle.join("account");
    std::fs::create_dir(&account).unwrap();
    let token = output(cluster.kubectl().args([
        "-n",
        "kube-system",
        "create",
        "token",
        pod["serviceAccountName"].as_str().unwrap(),
    ]));
    [("token", token.trim().into()), ("ca.crt", cluster.authority.pem()), ("namespace", "kube-system".into())]
        .into_iter()
        .for_each(|(name, content): (_, String)| std::fs::write(account.join(name), content).unwrap());
    let bind = |from: &Path, to: &Value, read_only| json!({"type": "bind", "source": from, "destination": to, "options": ["rbind", if read_only { "ro" } else { "rw" }]});
    let mut mounts = vec![
        json!({"type": "proc", "source": "proc", "destination": "/proc"}),
        json!({"type": "tmpfs", "source": "tmpfs", "destination": "/dev"}),
        json!({"type": "sysfs", "source": "sysfs", "destination": "/sys", "options": ["ro"]}),
        bind(&account, &json!("/var/run/secrets/kubernetes.io/serviceaccount"), true),
    ];
    for mount in list(&container["volumeMounts"]) {
        let volume = list(&pod["volumes"]).into_iter().find(|volume| volume["name"] == mount["name"]).unwrap();
        // The reader's Secret is optional.
        let Some(mut path) = volume["hostPath"]["path"].as_str().map(PathBuf::from) else { continue };
        if volume["hostPath"]["type"] == "DirectoryOrCreate" {
            path = bundle.join(path.strip_prefix("/").unwrap());
            std::fs::create_dir_all(&path).unwrap();
        }
        mounts.push(bind(&path, &mount["mountPath"], mount["readOnly"] == true));
    }

    let security = &container["securityContext"];
    let all = || {
        output(Command::new("setpriv").arg("--dump"))
            .lines()
            .find_map(|line| line.strip_prefix("Capability bounding set: "))
            .unwrap()
            .to_uppercase()
            .split(',')
            .map(Value::from)
            .collect()
    };
    let granted: Vec<Value> =
        if security["privileged"] == true { all() } else { list(&security["capabilities"]["add"]) };
    let granted: Vec<_> = granted.iter().map(|name| format!("CAP_{}", name.as_str().unwrap())).collect();
    let memory: u64 =
        container["resources"]["limits"]["memory"].as_str().unwrap().trim_end_matches("Mi").parse().unwrap();
    let process = json!({
        "args": ([list(&image["Entrypoint"]), list(&container["args"])].concat()), "env": variables, "cwd": "/", "user": {"uid": security["runAsUser"], "gid": 0},
        "capabilities": {"bounding": granted, "effective": granted, "permitted": granted}, "noNewPrivileges": security["allowPrivilegeEscalation"] == false,
    });
    let linux = json!({"namespaces": [{"type": "mount"}, {"type": "ipc"}, {"type": "cgroup"}], "resources": {"memory": {"limit": memory << 20}}});
    let config = json!({"ociVersion": "1.0.2", "process": process, "root": {"path": "rootfs", "readonly": security["readOnlyRootFilesystem"]}, "mounts": mounts, "linux": linux});
    std::fs::write(bundle.join("config.json"), config.to_string()).unwrap();
}

#[test]
fn the_deb_and_the_tarball_hold_an_agent_that_tells_systemd_when_it_is_ready() {
    let net = Net::create();
    let root = net.fresh("root");
    std::fs::create_dir_all(root.join("var/lib/dpkg")).unwrap();
    output(
        Command::new("dpkg")
            .arg("--root")
            .arg(&root)
            .args(["--force-script-chrootless", "--log=/dev/null", "--install"])
            .arg(artefact("HOOKWATCH_DIST", ".deb")),
    );
    let unpacked = unpack(&artefact("HOOKWATCH_DIST", ".tar.gz"), net.fresh("unpacked"));
    output(Command::new("diff").arg("-r").args([root.join("usr"), unpacked.join("usr")]));
    assert_says_what_is_linked_in(&root);
    assert!(std::fs::read_to_string(root.join("usr/share/man/man1/hookwatch.1")).unwrap().contains("connect\\-stall"));

    let (place, mut dialer, notices) = (Place::new(&net), Dialer::apiserver(&net), net.fresh("notify"));
    let systemd = UnixDatagram::bind(&notices).unwrap();
    let agent = place.start_command(
        place.apply(net.host.command(root.join("usr/bin/hookwatch")).arg("run").env("NOTIFY_SOCKET", notices)),
    );
    for expected in ["READY=1\n", "WATCHDOG=1\n"] {
        let mut notice = [0; 64];
        let length = systemd.recv(&mut notice).unwrap();
        assert_eq!(&notice[..length], expected.as_bytes());
    }
    dialer.dial(Family::V4.cluster_ip(1));
    agent.verdict(Family::V4.cluster_ip(1)).expect("no_service_rule");
}

#[test]
fn the_rpm_installs_an_agent_and_keeps_its_settings() {
    let net = Net::create();
    let (root, package) = (net.fresh("root"), artefact("HOOKWATCH_DIST", ".rpm"));
    // The empty root has no shell for the package's scripts.
    let rpm = |action: &str| {
        output(
            Command::new("rpm")
                .arg("--root")
                .arg(&root)
                .args(["--nodeps", "--noscripts", action, "--force"])
                .arg(&package),
        )
    };
    rpm("--install");
    let settings = root.join("etc/default/hookwatch");
    std::fs::write(&settings, "HOOKWATCH_NODE=mine\n").unwrap();
    rpm("--upgrade");
    assert_eq!(std::fs::read_to_string(settings).unwrap(), "HOOKWATCH_NODE=mine\n");
    assert!(root.join("usr/lib/systemd/system/hookwatch.service").exists());

    let (place, mut dialer) = (Place::new(&net), Dialer::apiserver(&net));
    let agent = place.start_command(place.apply(net.host.command(root.join("usr/bin/hookwatch")).arg("run")));
    dialer.dial(Family::V4.cluster_ip(1));
    agent.verdict(Family::V4.cluster_ip(1)).expect("no_service_rule");
}

#[test]
fn krew_installs_the_plugin_and_it_finds_a_fault() {
    let cluster = Cluster::shared();
    let (mut hook, root) = (Hook::go(&cluster), cluster.net.fresh("krew"));
    hook.add_ready_pod(10);
    hook.server = None;
    let mut krew = cluster.net.host.command(program("kubectl-krew"));
    krew.env("KREW_ROOT", &root).env("KREW_NO_UPGRADE_CHECK", "1").arg("install");
    krew.arg("--manifest").arg(artefact("HOOKWATCH_DIST", "hookwatch.yaml"));
    output(krew.arg("--archive").arg(artefact("HOOKWATCH_DIST", ".tgz")));

    let mut kubectl = cluster.net.host.command(program("kubectl"));
    kubectl.env("PATH", root.join("bin")).env("KUBECONFIG", &cluster.kubeconfig);
    let (status, findings) = hookwatch_lab::agent::check(kubectl.args(["hookwatch", "check", "--via=apiserver"]));
    assert_eq!((status, findings[0].text("cause")), (1, "refused"));
}

#[test]
fn the_chart_leaves_apparmor_in_the_way_that_each_kubernetes_knows() {
    for (version, words) in
        [("1.29.4", "apparmor.security.beta.kubernetes.io/hookwatch: unconfined"), ("1.30.0", "appArmorProfile")]
    {
        let mut helm = Command::new(program("helm"));
        let text = output(helm.args(["template", "--kube-version", version]).arg(source("deploy/chart")));
        assert!(text.contains(words) && text.contains("- name: hookwatch\n"), "{text}");
    }
}

#[test]
fn the_charts_switches_change_what_they_say() {
    let render = |values: &str| {
        let mut helm = Command::new(program("helm"));
        helm.args(["template", "hookwatch", "--set=prometheusRule.enabled=true", "--set", values])
            .arg(source("deploy/chart"));
        helm.output().unwrap()
    };
    let text = |values: &str| String::from_utf8(render(values).stdout).unwrap();
    let usual = text("monitor.enabled=true");
    assert!(!usual.contains("file:/") && !usual.contains("runbook_url") && !usual.contains("pods/portforward"));
    let table = [
        ("image.digest=sha256:abc", "image: localhost/hookwatch@sha256:abc"),
        ("podLabels.team=sre", "team: sre"),
        ("podAnnotations.note=text", "note: text"),
        ("prometheusRule.rejectedShare=0.25", ">= 0.25"),
        ("prometheusRule.deniedShare=0.35", ">= 0.35"),
        ("prometheusRule.singleReplica=true", "(hookwatch_risk)"),
        ("prometheusRule.alerts.HookwatchBlind.for=17m", "for: 17m"),
        ("prometheusRule.alerts.HookwatchBlind.severity=info", "severity: info"),
        ("dashboard.enabled=true", "Rejected requests"),
    ];
    for (values, words) in table {
        assert!(text(values).contains(words) && !usual.contains(words), "{values}");
    }
    assert!(
        usual.contains("HookwatchRisk")
            && !text("prometheusRule.alerts.HookwatchRisk.enabled=false").contains("HookwatchRisk")
    );
    assert!(
        String::from_utf8_lossy(&render("prometheusRule.alerts.Typo.for=1m").stderr).contains("no alert named Typo")
    );
}

#[test]
fn the_unit_gets_sys_admin_on_exactly_the_kernels_whose_uprobes_need_it() {
    let net = Net::create();
    let needing =
        "5.10.0-33-amd64 5.14.0-427.el9.x86_64 6.1.141 6.5.0 6.6 6.6.9+ 6.6.34-flatcar 6.7.12 6.8.0-51-generic 6.9.3";
    let others = "6.6.35 6.6.100-talos 6.10.0 6.12.48+deb13-amd64 6.61.0 7.0.1";
    for (releases, needs_it) in [(needing, true), (others, false)] {
        for release in releases.split(' ') {
            let (fake, units) = (net.write("osrelease", format!("{release}\n")), net.fresh("units"));
            let mount = format!("mount --bind {} /proc/sys/kernel/osrelease", fake.display());
            output(net.host.command_after(&mount, "sh").arg(source("deploy/systemd/hookwatch-generator")).arg(&units));
            assert_eq!(units.join("hookwatch.service.d/uprobes.conf").exists(), needs_it, "{release}");
        }
    }
}

/// `helm upgrade --reuse-values` puts the old release's values in place of the chart's own.
#[test]
fn the_first_releases_values_still_install() {
    let cluster = Cluster::shared();
    let chart = cluster.net.folder().join("chart");
    output(Command::new("cp").arg("-r").arg(source("deploy/chart")).arg(&chart));
    std::fs::copy(source("tests/fixtures/settings-0.1.0/values.yaml"), chart.join("values.yaml")).unwrap();
    let mut helm = cluster.net.host.command(program("helm"));
    helm.env("HOME", cluster.net.folder()).args(["install", "hookwatch", "--set=extraArgs={--response-stall=2s}"]);
    output(helm.arg(chart).arg(cluster.kubeconfig_flag()));
    let installed = cluster.api.get("/apis/apps/v1/namespaces/default/daemonsets/hookwatch").ok().json();
    assert!(installed["spec"]["template"]["spec"]["containers"][0]["args"].to_string().contains("--response-stall=2s"));
}

#[test]
fn an_install_may_lock_memory_only_where_a_node_needs_that() {
    let cluster = Cluster::shared();
    for (node, kernel, is_granted) in [("new", "6.1.0-18-amd64", false), ("old", "5.10.0-28-amd64", true)] {
        let about = json!({"metadata": {"name": node}, "status": {"nodeInfo": {"kernelVersion": kernel}}});
        cluster.api.create("/api/v1/nodes", &about);
        let mut helm = cluster.net.host.command(program("helm"));
        helm.env("HOME", cluster.net.folder()).args(["install", "hookwatch", "--dry-run=server"]);
        let manifest = output(helm.arg(source("deploy/chart")).arg(cluster.kubeconfig_flag()));
        assert_eq!(manifest.contains("SYS_RESOURCE"), is_granted, "{manifest}");
    }
}

#[test]
fn the_chart_fits_old_kernels_seccomp_and_openshift() {
    let render = |flags: &str| {
        let mut helm = Command::new(program("helm"));
        output(helm.args(["template", "hookwatch"]).arg(source("deploy/chart")).args(flags.split(' ')))
    };
    let old = "--set=openshift.enabled=true,monitor.enabled=true --kube-version=1.28.9";
    let table = [
        ("--set=port=", r#""SYS_ADMIN"]"#, true),
        ("--set=port=", "HOOKWATCH_DROP_SYS_ADMIN", true),
        ("--set=port=", "seccompProfile: {type: Unconfined}", true),
        ("--set=agents.oldKernels=false", r#""SYS_ADMIN""#, false),
        ("--set=capabilities={BPF,SYS_ADMIN}", "HOOKWATCH_DROP_SYS_ADMIN", false),
        (old, "9447", false),
        (old, "seccompProfiles: [unconfined]", true),
        (&format!("{old} --set=port=9447"), "containerPort: 9447", true),
        ("--set=openshift.enabled=true --kube-version=1.29.5", "containerPort: 9447", true),
        (&format!("{old} --namespace=kube-system"), "runAsUser: 65534", true),
        (&format!("{old} --namespace=monitoring"), "runAsUser: 65534", false),
    ];
    for (flags, words, is_there) in table {
        assert_eq!(render(flags).contains(words), is_there, "{flags}: {words}");
    }
    let tunnels = render("--set=openshift.enabled=true,tunnelAgents.enabled=true,agents.oldKernels=false");
    assert!(tunnels.lines().any(|line| line.starts_with("allowedCapabilities") && line.contains("SYS_ADMIN")));
}
