//! Says on standard error how many answers are still awaited, once `check` has taken a while.

use std::{
    io::{IsTerminal, Write},
    time::{Duration, Instant},
};

pub const REDRAW_EVERY: Duration = Duration::from_millis(250);
/// In a log, each report is a line of its own.
const LOG_EVERY: Duration = Duration::from_secs(3);

pub struct Progress {
    shown: Instant,
    is_terminal: bool,
}

impl Progress {
    pub fn start() -> Self {
        Self { shown: Instant::now(), is_terminal: std::io::stderr().is_terminal() }
    }

    pub fn show(&mut self, done: usize, pending: usize) {
        if self.shown.elapsed() >= if self.is_terminal { REDRAW_EVERY } else { LOG_EVERY } {
            self.shown = Instant::now();
            let (start, end) = if self.is_terminal { ("\r", "\x1b[K") } else { ("", "\n") };
            let _ = write!(
                std::io::stderr(),
                "{start}hookwatch: {done} of {} tests done; waiting for the rest{end}",
                done + pending
            );
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal {
            let _ = write!(std::io::stderr(), "\r\x1b[K");
        }
    }
}
