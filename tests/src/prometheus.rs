//! A real Prometheus with the shipped rules.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::{Agent, Daemon, Net, Netns, PATIENCE_FOR_A_PAGE, api::http, holds_within, program, source};

pub struct Prometheus {
    netns: Netns,
    _daemon: Daemon,
}

impl Prometheus {
    /// It scrapes every 5 s. No scrape may take longer than that pause, and on a busy machine one takes over a second.
    /// The agents' instances are `m0`, `m1` and so on.
    pub fn start(net: &Net, agents: &[&Agent]) -> Self {
        let target = |(number, agent)| json!({"targets": [relay(&net.host, agent)], "labels": {"instance": format!("m{number}")}});
        let targets = Vec::from_iter(agents.iter().copied().enumerate().map(target));
        let scrape = json!({"job_name": "hookwatch", "static_configs": targets});
        let config = json!({"global": {"scrape_interval": "5s"}, "rule_files": [source("deploy/alerts.yaml")], "scrape_configs": [scrape]});
        let prometheus = Self::start_with(net, &config.to_string());
        crate::until("a scrape", || prometheus.query("up == 1").len() == agents.len());
        prometheus
    }

    /// It scrapes every 15 s, as the chart has it do, and calls the lab's Alertmanager. Each agent comes with its cluster and its job.
    pub fn for_a_fleet(net: &Net, agents: &[(&str, &str, &Agent)]) -> Self {
        let target = |(cluster, job, agent): &(&str, &str, &Agent)| json!({"targets": [relay(&net.host, agent)], "labels": {"cluster": cluster, "job": job, "instance": job}});
        let config = json!({
            "global": {"scrape_interval": "15s"},
            "rule_files": [source("deploy/alerts.yaml")],
            "scrape_configs": [{"job_name": "all", "static_configs": Vec::from_iter(agents.iter().map(target))}],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [format!("127.0.0.1:{}", crate::alertmanager::PORT)]}]}]},
        });
        let prometheus = Self::start_with(net, &config.to_string());
        crate::until("a scrape", || prometheus.query("up == 1").len() == agents.len());
        prometheus
    }

    /// With the README's settings, which scrape port 9447 once a minute.
    pub fn as_in_the_readme(net: &Net) -> Self {
        let readme = std::fs::read_to_string(source("README.md")).unwrap();
        let snippet =
            readme.split("```").find_map(|block| block.strip_prefix("yaml").filter(|it| it.contains("scrape_configs")));
        Self::start_with(
            net,
            &snippet.unwrap().replace("/usr/share/doc/hookwatch/", source("deploy/").to_str().unwrap()),
        )
    }

    fn start_with(net: &Net, config: &str) -> Self {
        let mut command = net.host.command(program("prometheus"));
        command.arg("--config.file").arg(net.write("prometheus.yml", config));
        command.arg("--storage.tsdb.path").arg(net.fresh("tsdb")).arg("--web.listen-address=127.0.0.1:9090");
        Self { netns: net.host.clone(), _daemon: Daemon::start(&mut command, net.folder()) }
    }

    fn list(&self, path: &str, field: &str) -> Vec<Value> {
        let reply = http(&self.netns, 9090, "GET", path).ok().filter(|reply| reply.code != 503);
        reply.and_then(|reply| reply.ok().json()["data"][field].as_array().cloned()).unwrap_or_default()
    }

    pub fn query(&self, expression: &str) -> Vec<Value> {
        let encoded: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
        self.list(&format!("/api/v1/query?query={encoded}"), "result")
    }

    /// The webhooks for which a critical alert fires.
    pub fn paged_webhooks(&self) -> Vec<String> {
        let pages =
            self.alerts().into_iter().filter(|it| it["labels"]["severity"] == "critical" && it["state"] == "firing");
        pages.map(|alert| alert["labels"]["webhook"].as_str().unwrap_or_default().to_owned()).collect()
    }

    pub fn await_page(&self, webhook: &str) -> bool {
        holds_within(PATIENCE_FOR_A_PAGE, || self.paged_webhooks().iter().any(|paged| paged == webhook))
    }

    /// Those that are pending too.
    pub fn alerts(&self) -> Vec<Value> {
        self.list("/api/v1/alerts", "alerts")
    }
}

/// An address in `netns` that passes requests to an agent, which may be in another namespace.
fn relay(netns: &Netns, agent: &Agent) -> String {
    let (listener, place) = (netns.enter(|| std::net::TcpListener::bind("127.0.0.1:0").unwrap()), agent.place.clone());
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut scraper in listener.incoming().flatten() {
            let mut pass = || {
                let mut agent = place.netns.enter(|| std::net::TcpStream::connect(("127.0.0.1", place.port)))?;
                let _request = scraper.read(&mut [0; 4096])?;
                agent.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
                std::io::copy(&mut agent, &mut scraper)
            };
            let _ = pass();
        }
    });
    address
}
