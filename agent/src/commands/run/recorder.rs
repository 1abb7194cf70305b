//! Writes the engine's inputs and events to a file, which the tests of the recordings replay.

use std::{fs::File, io::Write};

use serde::Serialize;
use serde_json::json;

use crate::{
    diagnose::{Input, Setup},
    model::{Event, Moment},
};

pub struct Recorder(Option<File>);

impl Recorder {
    pub fn open(setup: &Setup) -> Self {
        let path = std::env::var_os("HOOKWATCH_RECORD");
        let mut recorder = Self(path.map(|path| File::create(path).expect("cannot create HOOKWATCH_RECORD")));
        recorder.write(&json!({"setup": setup}));
        recorder
    }

    pub fn input(&mut self, input: &Input, now: Moment) {
        self.write(&json!({"input": [now, input]}));
    }

    pub fn event(&mut self, event: &Event) {
        self.write(&json!({"event": event}));
    }

    fn write(&mut self, line: &impl Serialize) {
        if let Some(file) = &mut self.0 {
            file.write_all(format!("{}\n", json!(line)).as_bytes()).expect("cannot write to HOOKWATCH_RECORD");
        }
    }
}
