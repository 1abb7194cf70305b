//! Failures with no answer between them. They show that a webhook is down, however seldom it is called.

use std::time::Duration;

use crate::model::Moment;

/// A shorter run of failures may be one restart.
const LEAST_LENGTH: Duration = Duration::from_mins(1);
/// With no further call it is believed for three of its pauses, within these bounds.
const BELIEVED_FOR: (Duration, Duration) = (Duration::from_mins(3), Duration::from_hours(1));

#[derive(Clone, Copy, Debug)]
pub struct FailureStreak {
    first: Moment,
    latest: Moment,
    longest_pause: Duration,
}

impl FailureStreak {
    pub fn extended(earlier: Option<Self>, at: Moment) -> Self {
        let Self { first, latest, longest_pause } =
            earlier.unwrap_or(Self { first: at, latest: at, longest_pause: Duration::ZERO });
        Self { first, latest: latest.max(at), longest_pause: longest_pause.max(at.since(latest)) }
    }

    /// Whether it has more than one failure, and still says something of the present.
    pub fn is_repeated_and_recent(&self, now: Moment) -> bool {
        self.latest > self.first
            && now.since(self.latest) < (self.longest_pause * 3).clamp(BELIEVED_FOR.0, BELIEVED_FOR.1)
    }

    pub fn shows_an_outage(&self, now: Moment) -> bool {
        self.latest.since(self.first) >= LEAST_LENGTH && self.is_repeated_and_recent(now)
    }
}
