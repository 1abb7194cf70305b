//! The log on standard error.

use std::{
    io::{self, Write},
    sync::Arc,
};

use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::flags::LogLevel;
use crate::report::{background_writer::BackgroundWriter, terminal::escape_controls};

/// Each write is one line of the log.
struct Lines(Box<dyn Fn(String) + Send + Sync>);

impl Write for &Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0(escape_controls(String::from_utf8_lossy(line).trim_end()) + "\n");
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// For the agent, whose standard error is often the same blocked pipe as its events.
pub fn start_in_background(level: LogLevel) -> io::Result<()> {
    let writer = BackgroundWriter::spawn("log", |line: &String| io::stderr().write_all(line.as_bytes()))?;
    install(level, Lines(Box::new(move |line| writer.send(line))));
    Ok(())
}

pub fn start(level: LogLevel) {
    install(level, Lines(Box::new(|line| drop(io::stderr().write_all(line.as_bytes())))));
}

fn install(level: LogLevel, lines: Lines) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let format = tracing_subscriber::fmt().with_max_level(level).with_target(false).with_writer(Arc::new(lines));
    // Libraries' messages can quote what the API sent.
    format.finish().with(Targets::new().with_target("hookwatch", level)).init();
}
