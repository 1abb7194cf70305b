//! Replays what the engine was given in real scenarios. `cargo xtask record` makes the recordings.
//!
//! An agent that is built with `--features record` writes a recording to the file in `HOOKWATCH_RECORD`. To add one,
//! stage it in `tests/src/bin/lab/record.rs`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hookwatch::{
    diagnose::{Engine, Input, Output, Setup},
    model::*,
};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum RecordedLine {
    Setup(Setup),
    Input(Moment, Box<Input>),
    Event(Value),
}

#[derive(Default)]
struct Recording {
    setup: Setup,
    inputs: Vec<(Moment, Input)>,
    events: Vec<Value>,
}

impl Recording {
    fn read(name: &str) -> Self {
        let path = format!("{}/../tests/fixtures/recordings/{name}.jsonl", env!("CARGO_MANIFEST_DIR"));
        let mut recording = Self::default();
        for line in std::fs::read_to_string(path).unwrap().lines() {
            match serde_json::from_str(line).expect("the inputs have changed: run `cargo xtask record`") {
                RecordedLine::Setup(setup) => recording.setup = setup,
                RecordedLine::Input(now, input) => recording.inputs.push((now, *input)),
                RecordedLine::Event(event) => recording.events.push(event),
            }
        }
        recording
    }

    fn replay(&self) -> Vec<Event> {
        let (mut engine, mut events) = (Engine::new(self.setup.clone()), Vec::new());
        for (now, input) in &self.inputs {
            engine.handle(input.clone(), *now);
            drain(&mut engine, &mut events, &mut VecDeque::new());
        }
        events
    }

    /// Holds each answer back until the next input that is none, so that reports overtake look-ups.
    fn replay_with_late_answers(&self) -> Vec<Event> {
        let (mut engine, mut events, mut asked) = (Engine::new(self.setup.clone()), Vec::new(), VecDeque::new());
        let mut known: BTreeMap<Query, Answer> = BTreeMap::new();
        for (now, input) in &self.inputs {
            if let Input::Answer(query, answer) = input {
                known.insert(query.clone(), answer.clone());
                continue;
            }
            let overtaken = std::mem::take(&mut asked);
            engine.handle(input.clone(), *now);
            drain(&mut engine, &mut events, &mut asked);
            let mut due = overtaken;
            while let Some(query) = due.pop_front() {
                let answer = known.get(&query).cloned().unwrap_or(Answer::Unavailable);
                engine.handle(Input::Answer(query, answer), *now);
                drain(&mut engine, &mut events, &mut due);
            }
        }
        events
    }
}

fn drain(engine: &mut Engine, events: &mut Vec<Event>, queries: &mut VecDeque<Query>) {
    while let Some(output) = engine.poll() {
        match output {
            Output::Event(event) => events.push(*event),
            Output::Query(query) => queries.push_back(query),
            _ => {}
        }
    }
}

/// Each recording, with the causes that it may give. It must give the first.
const RECORDINGS: [(&str, &[Cause]); 4] = [
    ("busy-and-healthy", &[]),
    ("busy-through-a-crash", &[Cause::Refused, Cause::Reset]),
    ("busy-through-an-outage", &[Cause::SynUnanswered, Cause::PeerSilent, Cause::SlowResponse]),
    ("busy-through-a-restart", &[]),
];

#[test]
fn a_replay_gives_the_recorded_events() {
    for (name, _) in RECORDINGS {
        let recording = Recording::read(name);
        let replayed: Vec<_> = recording.replay().iter().map(|event| json!(event)).collect();
        assert!(!replayed.is_empty());
        for (index, expected) in recording.events.iter().enumerate() {
            assert_eq!(replayed.get(index), Some(expected), "{name}, event {index}");
        }
        assert_eq!(replayed.len(), recording.events.len(), "{name}");
    }
}

#[test]
fn causes_are_right_and_stalls_end_whether_answers_are_prompt_or_late() {
    for (name, causes) in RECORDINGS {
        let recording = Recording::read(name);
        for events in [recording.replay(), recording.replay_with_late_answers()] {
            let found: BTreeSet<_> = events
                .iter()
                .filter(|event| !matches!(event, Event::Risk(_)))
                .filter_map(|event| Some(event.finding()?.cause))
                .collect();
            assert!(found.iter().all(|cause| causes.contains(cause)), "{name}: {found:?}");
            assert!(causes.first().is_none_or(|cause| found.contains(cause)), "{name}: {found:?}");
            let flows = |kinds: &[EventKind]| {
                let of_kind = events.iter().filter(|event| kinds.contains(&event.kind()));
                BTreeSet::from_iter(of_kind.map(|event| json!(event)["flow"].as_u64()))
            };
            let ended = flows(&[EventKind::FlowFailed, EventKind::FlowRecovered]);
            assert!(flows(&[EventKind::FlowStalled]).is_subset(&ended), "{name}");
        }
    }
}
