//! `incidents` and `tail` over a journal that is full.

use std::{
    process::{Command, Stdio},
    time::Instant,
};

use hookwatch_lab::{Cluster, Hook, agent::Place, daemon::field, hook::Behaviour, sleep_ms};
use serde_json::{Value, json};

/// Returns its seconds and its peak of resident MiB.
pub fn measure(command: &mut Command) -> (f64, f64) {
    let (began, mut peak) = (Instant::now(), 0);
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        peak = field(&status.replace(" kB", ""), "VmHWM").unwrap_or(peak);
        sleep_ms(2);
    }
    (began.elapsed().as_secs_f64(), peak as f64 / 1024.0)
}

/// The shortest that there is: a failed call, and the incident's opening and closing.
fn one_incident(cluster: &Cluster) -> Vec<Value> {
    let (hook, place) = (Hook::go(cluster), Place::new(&cluster.net));
    let agent = place.start(&[]);
    for behaviour in [Behaviour::Error500, Behaviour::Answer] {
        hook.behave(behaviour);
        hook.caller()(Default::default());
    }
    agent.first(|event| event.is("incident_closed"));
    place.history(&[]).into_iter().filter(|event| event["target"].is_string()).collect()
}

pub fn read() {
    let cluster = Cluster::start();
    let events = one_incident(&cluster);
    for incidents in [900, 9000] {
        let mut lines = Vec::new();
        for minute in (0..incidents).map(|number| number * 4) {
            let time = json!(format!(
                "2026-01-{:02}T{:02}:{:02}:00.000000Z",
                1 + minute / 1440,
                minute / 60 % 24,
                minute % 60
            ));
            for mut event in events.clone() {
                event["seq"] = json!(lines.len() + 1);
                for name in ["time", "start", "last_failure", "end"] {
                    event.get_mut(name).into_iter().for_each(|own| *own = time.clone());
                }
                lines.push(format!("{event}\n"));
            }
        }
        let place = Place::new(&cluster.net);
        std::fs::create_dir_all(place.state.join("journal")).unwrap();
        for (number, chunk) in lines.chunks(1700).enumerate() {
            let file = place.state.join(format!("journal/{:016}.jsonl", number * 1700 + 1));
            std::fs::write(file, "{\"hookwatch_journal\":1}\n".to_owned() + &chunk.concat()).unwrap();
        }
        let _agent = place.start(&[]);
        assert_eq!(place.incidents(&[]).len(), incidents);
        println!("{incidents} incidents in {:.1} MiB:", lines.concat().len() as f64 / f64::from(1 << 20));
        for arguments in [
            "incidents -o json",
            "incidents -o markdown",
            "incidents --since=2026-01-25",
            "tail --no-follow --since=2026-01-01 -o json",
            "tail --no-follow --since=2026-01-01 -o text",
        ] {
            let (seconds, peak) = measure(&mut place.command(&Vec::from_iter(arguments.split(' '))));
            println!("  {arguments}: {seconds:.2} s, {peak:.1} MiB");
        }
    }
}
