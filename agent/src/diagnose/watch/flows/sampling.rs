//! When the flows are next sampled. A stall is only ever declared on a sample.

use crate::{
    diagnose::watch::messages::{Sampling, Thresholds},
    model::Moment,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Activity {
    /// Something has moved, or is waited for, since the last complete sample.
    Busy,
    /// Nothing has, so far.
    #[default]
    Quiet,
    /// The last complete sample found every flow idle, so the next may be left out.
    Idle,
}

#[derive(Debug, Default)]
pub struct SamplingSchedule {
    next_sample: Moment,
    activity: Activity,
}

impl SamplingSchedule {
    pub fn deadline(&self) -> Moment {
        self.next_sample
    }

    pub fn take_due(&mut self, thresholds: Thresholds, now: Moment) -> Option<Sampling> {
        if self.next_sample > now {
            return None;
        }
        let interval = thresholds.sampling_interval();
        self.next_sample = now + interval;
        if self.activity == Activity::Idle && thresholds.response >= 2 * interval {
            self.activity = Activity::Quiet;
            return Some(Sampling::IfDialled);
        }
        Some(Sampling::Always)
    }

    pub fn note_activity(&mut self) {
        self.activity = Activity::Busy;
    }

    pub fn sample_by(&mut self, due: Moment) {
        self.note_activity();
        self.next_sample = self.next_sample.min(due);
    }

    pub fn sampled(&mut self) {
        self.activity = if self.activity == Activity::Busy { Activity::Quiet } else { Activity::Idle };
    }
}
