//! hookwatch as its users run it. Every event that it prints is held to the JSON Schema.

use std::{
    io::{BufRead, BufReader, Read},
    net::SocketAddr,
    ops::Deref,
    path::PathBuf,
    process::{Command, Output},
    sync::{Arc, LazyLock, Mutex},
    time::SystemTime,
};

use serde_json::Value;

use crate::{
    Daemon, Net, Netns, PATIENCE, api,
    counts::{self, ApiserverCounts, FailureCounts},
    holds_within,
    netns::output,
    program, sleep_ms, within,
};

const ALARMS: [&str; 8] =
    ["root_cause", "target_down", "call_failed", "flow_stalled", "flow_failed", "path_broken", "risk", "lost"];

#[derive(Clone, Debug)]
pub struct Event {
    pub json: Value,
    /// When its line was read.
    pub read: SystemTime,
}

impl Deref for Event {
    type Target = Value;
    fn deref(&self) -> &Value {
        &self.json
    }
}

impl std::fmt::Display for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.json.fmt(f)
    }
}

impl Event {
    pub fn is(&self, kind: &str) -> bool {
        self["event"] == kind
    }

    /// Most of the lab's webhooks have one replica, so that risk is rightly raised all the time.
    pub fn is_about_replicas(&self) -> bool {
        self["cause"] == "single_replica"
    }

    pub fn is_another_risk(&self) -> bool {
        self.is("risk") && !self.is_about_replicas()
    }

    pub fn is_to(&self, dst: SocketAddr) -> bool {
        self["dst"] == dst.to_string()
    }

    pub fn text(&self, field: &str) -> &str {
        self[field].as_str().unwrap_or_default()
    }

    #[track_caller]
    pub fn evidence(&self, kind: &str) -> &Value {
        let found = self["evidence"].as_array().into_iter().flatten().find(|evidence| evidence["kind"] == kind);
        found.unwrap_or_else(|| panic!("no {kind} evidence in {self}"))
    }

    #[track_caller]
    pub fn assert_says(&self, field: &str, words: &str) {
        assert!(self.text(field).contains(words), "no {words:?} in the {field} of {self}");
    }

    /// Its root cause has this rule, and these words in its summary or its facts.
    #[track_caller]
    pub fn assert_why(&self, rule: &str, words: &[&str]) {
        let found = &self["root_cause"];
        let facts = found["facts"].as_array().into_iter().flatten().map(|fact| &fact["text"]);
        let text = String::from_iter(facts.chain([&found["summary"]]).filter_map(Value::as_str));
        assert!(
            found["rule"] == rule && words.iter().all(|words| text.contains(words)),
            "not {rule} with {words:?}: {self}"
        );
    }

    #[track_caller]
    pub fn assert_never_says(&self, words: &str) {
        assert!(!self.to_string().contains(words), "{words:?} in {self}");
    }

    #[track_caller]
    pub fn expect(self, cause: &str) -> Self {
        assert_eq!(self["cause"], cause, "{self}");
        self
    }
}

pub fn check_schema(event: &Value) {
    static SCHEMA: LazyLock<(boon::Schemas, boon::SchemaIndex)> = LazyLock::new(|| {
        let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
        let mut schema: Value = serde_json::from_str(include_str!("../../docs/event.schema.json")).unwrap();
        // Later releases may add fields, but this one must document all that it prints.
        schema["additionalProperties"] = false.into();
        compiler.add_resource("urn:hookwatch:event", schema).unwrap();
        let index = compiler.compile("urn:hookwatch:event", &mut schemas).unwrap();
        (schemas, index)
    });
    SCHEMA.0.validate(event, SCHEMA.1).unwrap_or_else(|error| panic!("{event} breaks the schema: {error}"));
}

/// The lines of a process's output, collected as they come.
#[derive(Clone, Default)]
pub struct Events {
    /// Parsed only when asked for, so that the reader keeps up and its times are true.
    unparsed: Arc<Mutex<Vec<(String, SystemTime)>>>,
    parsed: Arc<Mutex<Vec<Event>>>,
}

impl Events {
    pub fn collect(from: impl Read + Send + 'static) -> Self {
        let events = Self::default();
        let shared = events.unparsed.clone();
        std::thread::spawn(move || {
            for line in BufReader::new(from).lines().map_while(Result::ok) {
                let read = SystemTime::now();
                shared.lock().unwrap().push((line, read));
            }
        });
        events
    }

    pub fn all(&self) -> Vec<Event> {
        self.matching(|_| true)
    }

    pub fn matching(&self, wanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        let lines = std::mem::take(&mut *self.unparsed.lock().unwrap());
        let parsed = lines.into_iter().map(|(line, read)| Event {
            json: serde_json::from_str(&line).unwrap_or_else(|_| panic!("not JSON: {line}")),
            read,
        });
        let parsed: Vec<_> = parsed.inspect(|event| check_schema(event)).collect();
        let events = &mut *self.parsed.lock().unwrap();
        events.extend(parsed);
        events.iter().filter(|event| wanted(event)).cloned().collect()
    }

    /// The first event that matches, past or to come.
    #[track_caller]
    pub fn first(&self, wanted: impl Fn(&Event) -> bool) -> Event {
        let Some(event) = within(PATIENCE, || self.matching(&wanted).into_iter().next()) else {
            panic!("the event never came; the latest are:\n{}", self.latest());
        };
        event
    }

    fn latest(&self) -> String {
        self.all().iter().rev().take(12).rev().map(|event| format!("{event}\n")).collect()
    }

    /// The first verdict on a flow to an address.
    #[track_caller]
    pub fn verdict(&self, dst: SocketAddr) -> Event {
        self.first(|event| (event.is("flow_stalled") || event.is("flow_failed")) && event.is_to(dst))
    }

    /// The first failed call of a webhook.
    #[track_caller]
    pub fn failed_call(&self, webhook: &str) -> Event {
        self.first(|event| event.is("call_failed") && event["webhooks"][0]["name"] == webhook)
    }

    /// The first announcement that a rule explains a target's failure.
    #[track_caller]
    pub fn root_cause(&self, target: &str, rule: &str) -> Event {
        self.first(|event| event.is("root_cause") && event["target"] == target && event["root_cause"]["rule"] == rule)
    }

    /// The event that ends a stall.
    #[track_caller]
    pub fn end_of(&self, stall: &Event) -> Event {
        self.first(|event| event["flow"] == stall["flow"] && (event.is("flow_failed") || event.is("flow_recovered")))
    }

    pub fn alarms(&self) -> Vec<String> {
        self.matching(|event| ALARMS.iter().any(|kind| event.is(kind)) && !event.is_about_replicas())
            .iter()
            .map(ToString::to_string)
            .collect()
    }
}

/// When it is dropped, its counts of failed calls are held to the apiserver's.
pub struct Agent {
    pub daemon: Daemon,
    pub events: Events,
    pub place: Place,
    /// The apiserver's counts just before it started, and just after.
    counted_before: [FailureCounts; 2],
    /// A request that runs out of time in a fail-open call is rejected, though the apiserver counts it as admitted.
    /// Where a test brings that about, only the sum of both outcomes is compared.
    pub has_requests_that_time_out: bool,
}

/// Where an agent listens and keeps its state. An agent that restarts keeps it.
#[derive(Clone)]
pub struct Place {
    pub netns: Netns,
    pub socket: PathBuf,
    pub state: PathBuf,
    pub port: u16,
    /// It watches only processes below this, and so none of another lab.
    pub cgroup: String,
    folder: PathBuf,
    counts: ApiserverCounts,
}

impl Place {
    pub fn new(net: &Net) -> Self {
        static PORT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(19_000);
        let port = PORT.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        Self {
            netns: net.host.clone(),
            socket: net.fresh("socket"),
            state: net.fresh("state"),
            port,
            cgroup: net.cgroup.name.clone(),
            folder: net.folder().into(),
            counts: net.counts.clone(),
        }
    }

    /// At the port that the agent has by default.
    pub fn as_in_the_readme(net: &Net) -> Self {
        Self { port: 9447, ..Self::new(net) }
    }

    /// Points a command at this place.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .env("HOOKWATCH_CGROUP", &self.cgroup)
            .env("HOOKWATCH_SOCKET", &self.socket)
            .env("HOOKWATCH_STATE_DIR", &self.state)
            .env("HOOKWATCH_LISTEN", format!("127.0.0.1:{}", self.port))
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.netns.command(program("hookwatch"));
        self.apply(command.args(arguments));
        command
    }

    pub fn start(&self, flags: &[&str]) -> Agent {
        self.start_command(self.command(&["run"]).args(flags))
    }

    /// Starts `monitor` with no capability, and waits for its first round.
    pub fn start_monitor(&self, flags: &[&str]) -> Agent {
        let mut command = self.netns.command(program("setpriv"));
        command.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(program("hookwatch")).arg("monitor");
        let mut monitor = self.start_command(self.apply(command.args(flags)));
        monitor.daemon.await_ready("its first round", |_| self.status()["monitor"]["rounds"].as_u64() > Some(0));
        monitor
    }

    /// Returns once the agent has said `started`.
    pub fn start_command(&self, command: &mut Command) -> Agent {
        let before = self.counts.read().unwrap_or_default();
        let mut daemon = Daemon::piped(command, &self.folder);
        let events = Events::collect(daemon.child.stdout.take().unwrap());
        daemon.await_ready("hookwatch", |_| !events.all().is_empty());
        assert!(events.all()[0].is("started"));
        let counted_before = [before, self.counts.read().unwrap_or_default()];
        Agent { daemon, events, place: self.clone(), counted_before, has_requests_that_time_out: false }
    }

    /// What `tail --no-follow` prints.
    pub fn history(&self, flags: &[&str]) -> Vec<Value> {
        output(self.command(&["tail", "--no-follow"]).args(flags))
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .inspect(check_schema)
            .collect()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&output(&mut self.command(&["status"]))).unwrap()
    }

    pub fn incidents(&self, flags: &[&str]) -> Vec<Value> {
        let listed: Value = serde_json::from_str(&output(self.command(&["incidents"]).args(flags))).unwrap();
        assert_eq!(listed["schema"], 1);
        listed["incidents"].as_array().unwrap().clone()
    }

    /// What a command prints as text, which must fit a terminal.
    #[track_caller]
    pub fn text(&self, arguments: &[&str]) -> String {
        let text = output(self.command(arguments).arg("--output=text"));
        crate::assert_fits_80_columns(&text);
        text
    }

    /// On a starved machine, the agent's loop may be too far behind to answer at first.
    pub fn metrics(&self) -> String {
        let scrape = || api::http(&self.netns, self.port, "GET", "/metrics").unwrap();
        crate::eventually("the metrics", || Some(scrape()).filter(|reply| reply.code != 503)).ok().body
    }

    /// The sum of a metric's series that have all the given pieces of text among their labels.
    /// `None` if there is no such series.
    pub fn find_metric(&self, name: &str, labels: &[&str]) -> Option<u64> {
        sum_of_series(&self.metrics(), &format!("hookwatch_{name}"), labels)
    }
}

impl Deref for Agent {
    type Target = Events;
    fn deref(&self) -> &Events {
        &self.events
    }
}

impl Agent {
    pub fn start(net: &Net, flags: &[&str]) -> Self {
        Place::new(net).start(flags)
    }

    pub fn find_metric(&self, name: &str, labels: &[&str]) -> Option<u64> {
        self.place.find_metric(name, labels)
    }

    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[&str]) -> u64 {
        let found = self.find_metric(name, labels);
        found.unwrap_or_else(|| panic!("no series of {name} has {labels:?}"))
    }

    #[track_caller]
    pub fn await_metric(&self, name: &str, labels: &[&str], value: u64) {
        holds_within(PATIENCE / 2, || self.find_metric(name, labels) == Some(value));
        assert_eq!(self.find_metric(name, labels), Some(value), "{name} {labels:?}");
    }

    /// A deleted target has no series, so this asks `status`.
    pub fn await_no_stalls(&self) {
        crate::until("every stall to end", || {
            self.place.status()["targets"]
                .as_array()
                .unwrap()
                .iter()
                .all(|target| target["causes"].as_object().unwrap().values().all(|counts| counts["stalled"] == 0))
        });
    }

    /// Waits until the probes are in these places and no other.
    #[track_caller]
    pub fn await_probes(&self, places: &[&str]) {
        let attached = || {
            let listed: Vec<String> = serde_json::from_value(self.place.status()["probes"].take()).unwrap();
            Vec::from_iter(listed.iter().map(|place| place.split(',').next().unwrap().to_owned()))
        };
        holds_within(PATIENCE / 3, || attached() == places);
        assert_eq!(attached(), places, "{}", self.place.status()["limits"]);
    }

    /// Waits until the agent has the cluster's present view of a target.
    pub fn await_names(&self, target: &str) {
        // The view comes in a few steps, and the last change may still be on its way.
        sleep_ms(100);
        crate::until("the agent's names", || {
            self.find_metric("webhook_info", &[&format!("\"{target}\"")]).is_some()
                && self.metric("names_stale", &[]) == 0
        });
    }

    /// Waits until its saved view of the cluster holds some text.
    pub fn await_cached(&self, text: &str) {
        let cache = self.place.state.join("cluster.json");
        crate::until("the cache", || std::fs::read_to_string(&cache).is_ok_and(|view| view.contains(text)));
    }

    /// Where the agent's counts of failed calls differ from the apiserver's. `None` if either
    /// does not answer, or calls are not watched.
    fn miscounted(&self) -> Option<Vec<String>> {
        let metrics = api::http(&self.place.netns, self.place.port, "GET", "/metrics").ok()?.body;
        sum_of_series(&metrics, "hookwatch_calls_watched", &[]).filter(|watched| *watched == 1)?;
        let (ours, theirs) = (counts::of_agent(&metrics), self.place.counts.read()?);
        let differs = |key: &(String, &'static str)| {
            let is_compared =
                |other: &(String, &str)| other == key || (self.has_requests_that_time_out && other.0 == key.0);
            let count =
                |counts: &FailureCounts| counts.iter().filter(|it| is_compared(it.0)).map(|it| it.1).sum::<u64>();
            let [most, least] =
                self.counted_before.each_ref().map(|before| count(&theirs).saturating_sub(count(before)));
            // Conversions have no counter by name, and a deleted webhook is forgotten.
            let is_wrong = !(least..=most).contains(&count(&ours)) && self.place.counts.is_registered(&key.0);
            is_wrong.then(|| format!("{key:?}: {}, and by the apiserver {least} to {most}", count(&ours)))
        };
        Some(ours.keys().chain(theirs.keys()).filter_map(differs).collect())
    }

    /// Calls may be ending, so it looks until the two agree.
    fn settled_counts(&self) -> Option<Vec<String>> {
        let mut wrong = None;
        holds_within(PATIENCE / 6, || {
            wrong = self.miscounted();
            wrong.as_ref().is_none_or(Vec::is_empty)
        });
        wrong
    }

    pub fn has_equal_counts(&self) -> bool {
        self.miscounted().is_some_and(|wrong| wrong.is_empty())
    }

    #[track_caller]
    pub fn assert_counts_equal(&self) {
        assert_eq!(self.settled_counts().expect("calls must be watched, in a running apiserver"), [""; 0]);
    }

    /// Waits past every threshold, and asserts that nothing was raised.
    #[track_caller]
    pub fn assert_silent(&self) {
        sleep_ms(1500);
        self.assert_no_false_alarm();
    }

    #[track_caller]
    pub fn assert_no_false_alarm(&self) {
        // On a starved machine a call can really take that long, and the apiserver then says so too.
        let (mut alarms, mut slow_calls) = (self.alarms(), self.place.counts.slower_than_a_second());
        alarms.retain(|alarm| {
            let is_true = slow_calls > 0
                && alarm.contains(r#""event":"flow_stalled""#)
                && alarm.contains(r#""cause":"slow_response""#);
            slow_calls -= u64::from(is_true);
            !is_true
        });
        assert_eq!(alarms, Vec::<String>::new());
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("The agent's latest events:\n{}Its log:\n{}", self.latest(), self.daemon.log());
        } else {
            assert_eq!(self.settled_counts().unwrap_or_default(), [""; 0]);
        }
    }
}

pub fn sum_of_series(metrics: &str, name: &str, labels: &[&str]) -> Option<u64> {
    let series = metrics.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
    let matching = series.filter(|line| labels.iter().all(|label| line.contains(label)));
    matching.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64).reduce(|sum, own| sum + own)
}

/// Runs `hookwatch check`, and returns its exit status and its findings.
pub fn check(command: &mut Command) -> (i32, Vec<Event>) {
    let (status, findings) = check_with_replicas(command);
    (status, findings.into_iter().filter(|finding| !finding.is_about_replicas()).collect())
}

/// The same, with the findings of `single_replica`.
pub fn check_with_replicas(command: &mut Command) -> (i32, Vec<Event>) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let report: Value = serde_json::from_slice(&stdout)
        .unwrap_or_else(|_| panic!("check printed no JSON: {}", String::from_utf8_lossy(&stderr)));
    assert_eq!(report["schema"], 1);
    (
        status.code().unwrap(),
        report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|json| Event { json: json.clone(), read: SystemTime::now() })
            .collect(),
    )
}
