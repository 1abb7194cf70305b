//! Everything that the agent's loop does by the clock.

use std::{ops::Range, time::Duration};

use strum::VariantArray;

use crate::model::Moment;

/// In the order in which they are served when several are due.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Timer {
    /// Read the ring buffer again, after a pause in a storm.
    Reports,
    /// Settle the calls whose last records have not come.
    Calls,
    /// Look again at processes that were announced and could not be held.
    Recheck,
    /// Look through /proc for processes whose announcement was lost.
    Rescan,
    /// Read again the files that configure an apiserver's own webhooks, and resolve their names.
    OwnWebhooks,
    /// Tell the drop program of this host's tunnels.
    Tunnels,
    /// See whether the cgroup hooks must make way for a neighbour's.
    Placement,
    /// Adopt open connections, once the last adoption's pause is over.
    Adopt,
    /// The engine's own deadline.
    Engine,
    /// Sample the flows, once the last sample's pause is over.
    Sample,
    /// Read the kernel's counters.
    Count,
    /// Return freed memory, and tell systemd's watchdog that the loop runs.
    Housekeeping,
    /// Give back the code that only the start has needed. This is done once.
    StartIsOver,
}

impl Timer {
    /// How late it may be served. A wake-up costs more than these jobs do, so they wait for another's.
    pub const fn slack(self) -> Duration {
        match self {
            Self::Placement | Self::Count | Self::Housekeeping | Self::Tunnels | Self::OwnWebhooks => {
                Duration::from_millis(250)
            }
            _ => Duration::ZERO,
        }
    }
}

#[derive(Default)]
pub struct Timers([Option<Moment>; Timer::VARIANTS.len()]);

impl Timers {
    pub fn set(&mut self, timer: Timer, at: impl Into<Option<Moment>>) {
        self.0[timer as usize] = at.into();
    }

    /// Leaves an earlier time in place.
    pub fn set_by(&mut self, timer: Timer, at: Moment) {
        self.set(timer, self.0[timer as usize].map_or(at, |earlier| earlier.min(at)));
    }

    pub fn is_set(&self, timer: Timer) -> bool {
        self.0[timer as usize].is_some()
    }

    /// Says whether a timer is due, and if so clears it.
    pub fn take_due(&mut self, timer: Timer, now: Moment) -> bool {
        self.0[timer as usize].take_if(|due| *due <= now).is_some()
    }

    pub fn next(&self) -> Option<Moment> {
        self.0.iter().zip(Timer::VARIANTS).filter_map(|(due, timer)| Some((*due)? + timer.slack())).min()
    }
}

/// Keeps a job that may be slow from taking more than a seventh of the loop's time.
#[derive(Default)]
pub struct Pause {
    pub until: Moment,
}

impl Pause {
    pub fn after(began: Moment, ended: Moment, bounds: Range<Duration>) -> Self {
        Self { until: ended + (ended.since(began) * 6).max(bounds.start).min(bounds.end) }
    }
}
