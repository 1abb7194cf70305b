//! `check`'s verdict on a table of certificate chains, beside that of Go's own `crypto/x509`.

use std::io::{BufRead, BufReader};

use hookwatch_lab::{Daemon, Net, agent::Place, program};
use serde_json::{Value, json};

#[test]
fn each_chain_gets_gos_verdict_or_is_untested() {
    let net = Net::create();
    let mut server = Daemon::piped(&mut net.host.command(program("go-chains")), net.folder());
    let lines = BufReader::new(server.child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let chains =
        Vec::from_iter(lines.take_while(|line| line != "listening").map(|line| line.parse::<Value>().unwrap()));
    assert!(chains.len() > 70, "{}", server.log());
    let webhook = |chain: &Value| {
        let client = json!({"url": format!("https://localhost:{}", chain["port"]), "caBundle": chain["bundle"]});
        json!({"name": chain["name"], "clientConfig": client})
    };
    let configuration =
        json!({"kind": "ValidatingWebhookConfiguration", "webhooks": Vec::from_iter(chains.iter().map(webhook))});
    let file = net.write("chains.json", configuration.to_string());
    let output = Place::new(&net).command(&["check", "--timeout=20s", "--from"]).arg(file).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();

    let mut differences = Vec::new();
    for chain in &chains {
        let (name, target) = (chain["name"].as_str().unwrap(), format!("localhost:{}", chain["port"]));
        let finding = report["findings"].as_array().unwrap().iter().find(|finding| finding["target"] == target);
        let row = report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["subject"] == target && row["check"] == "certificate");
        let ours = finding.map(|finding| &finding["cause"]).or(row.map(|row| &row["result"]));
        let expected = match chain["error"].as_str().unwrap() {
            "" if name.starts_with("untested-") => "skipped",
            "" => "passed",
            _ => "certificate_invalid",
        };
        if ours.is_none_or(|ours| ours != expected) {
            differences.push(format!("{name}: {ours:?}, and Go says {}", chain["error"]));
        }
        for (level, words) in [("root-expired", "CA in the caBundle"), ("intermediate-expired", "intermediate CA")] {
            assert!(name != level || finding.unwrap().to_string().contains(words), "{finding:?}");
        }
    }
    assert_eq!(differences, [""; 0]);
}
