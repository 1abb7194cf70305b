//! From the `.deb` of an old release to this one.

use std::{
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use hookwatch_lab::{Cluster, Family, Hook, agent::Place, artefact, hook::Ask, netns::output};
use nix::sys::signal::Signal;
use serde_json::json;

#[test]
fn the_deb_keeps_the_settings_the_journal_and_the_names() {
    let cluster = Cluster::start();
    let (root, mut hook) = (cluster.net.fresh("root"), Hook::deploy(&cluster, Family::V4));
    std::fs::create_dir_all(root.join("var/lib/dpkg")).unwrap();
    // With no terminal, a question about a changed configuration file fails the upgrade.
    let install = |package: &Path| {
        let flags =
            ["--force-script-chrootless", "--log=/dev/null", "--skip-same-version", "--refuse-downgrade", "--install"];
        output(Command::new("dpkg").arg("--root").arg(&root).args(flags).arg(package).stdin(Stdio::null()))
    };
    let (settings, mut place) = (root.join("etc/default/hookwatch"), Place::new(&cluster.net));
    place.state = root.join("var/lib/hookwatch");
    let start = || {
        let script = format!(
            "set -a; . {}; exec {}/usr/bin/hookwatch run {}",
            settings.display(),
            root.display(),
            cluster.pid_flag()
        );
        place.start_command(place.apply(cluster.net.host.command("sh").args(["-c", &script])))
    };

    install(&artefact("HOOKWATCH_FIXTURES", "released.deb"));
    let mut file = std::fs::File::options().append(true).open(&settings).unwrap();
    writeln!(file, "HOOKWATCH_KUBECONFIG={}\nHOOKWATCH_NODE=old", cluster.kubeconfig.display()).unwrap();
    let (own_settings, mut old) = (std::fs::read(&settings).unwrap(), start());
    old.await_cached(&hook.backend.to_string());
    hook.server = None;
    assert!(!hook.caller()(Ask::default()).is_ok());
    old.verdict(hook.cluster_ip).expect("refused");
    hookwatch_lab::sleep_ms(200);
    old.daemon.signal(Signal::SIGTERM);
    old.daemon.wait();

    install(&artefact("HOOKWATCH_DIST", ".deb"));
    assert_eq!(std::fs::read(&settings).unwrap(), own_settings);
    // Names can now come only from the old cache.
    let away = hookwatch_lab::cluster::kubeconfig("https://127.0.0.1:1", &cluster.authority, "none");
    std::fs::write(&cluster.kubeconfig, away).unwrap();
    let (new, history) = (start(), place.history(&[]));
    let released = std::fs::read_to_string(artefact("HOOKWATCH_FIXTURES", "released.version")).unwrap();
    assert_eq!([&old.all()[0]["version"], &new.all()[0]["version"]], [&released, env!("CARGO_PKG_VERSION")]);
    assert_eq!(history[..old.all().len()], Vec::from_iter(old.all().into_iter().map(|event| event.json)));
    assert_eq!(place.status()["targets"][0]["webhooks"][0]["name"], hook.webhook());

    assert!(!hook.caller()(Ask::default()).is_ok());
    new.failed_call(&hook.webhook());
    let [incident] = &place.incidents(&[])[..] else { panic!("not one incident") };
    let found = ["target", "nodes", "causes", "failed_flows", "rejected", "exact"].map(|field| &incident[field]);
    // The first release counted connections, and no calls.
    let (failed_flows, rejected) = if released == "0.1.0" { (1, 1) } else { (0, 2) };
    assert_eq!(json!(found), json!([hook.target(), ["old"], ["refused"], failed_flows, rejected, false]));
}
