//! The log on standard error.

use std::{io::Write, sync::Arc};

use anyhow::Result;
use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::flags::LogLevel;
use crate::report::{background_writer::BackgroundWriter, terminal::escape_controls};

/// Logs go through a queue too: standard error is often the same blocked pipe as the events.
pub fn start(level: LogLevel) -> Result<()> {
    struct Queue(Arc<BackgroundWriter<String>>);
    impl Write for Queue {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            self.0.send(escape_controls(String::from_utf8_lossy(line).trim_end()) + "\n");
            Ok(line.len())
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let writer = Arc::new(BackgroundWriter::spawn("log", |line: String| std::io::stderr().write_all(line.as_bytes()))?);
    let format = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(move || Queue(writer.clone()))
        .finish();
    // Libraries' messages can quote what the API sent.
    format.with(Targets::new().with_target("hookwatch", level)).init();
    Ok(())
}
