//! The time of day, as events and incidents give it.

use std::{
    fmt,
    ops::{Add, Sub},
    time::{Duration, SystemTime},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The end of the year 9999, beyond which there is no RFC 3339.
const LATEST: Duration = Duration::from_secs(253_402_300_799);

/// Microseconds since 1970, in UTC. Unlike a [`super::Moment`] it can jump.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(into = "String", try_from = "String")]
#[schemars(description = "UTC, in microseconds.", extend("pattern" = r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z$"))]
pub struct WallTime(Duration);

impl WallTime {
    pub fn from_epoch(time: Duration) -> Self {
        Self(Duration::from_micros(time.min(LATEST).as_micros() as u64))
    }

    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }

    pub fn unix_seconds(self) -> u64 {
        self.0.as_secs()
    }

    pub fn subsec_millis(self) -> u32 {
        self.0.subsec_millis()
    }

    /// To the second, which is enough for people.
    pub fn short(self) -> String {
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + self.0).to_string()
    }

    /// "09:14:07".
    pub fn time_of_day(self) -> String {
        self.short()[11..19].to_owned()
    }
}

impl From<SystemTime> for WallTime {
    fn from(time: SystemTime) -> Self {
        Self::from_epoch(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
    }
}

impl Add<Duration> for WallTime {
    type Output = Self;
    fn add(self, time: Duration) -> Self {
        Self::from_epoch(self.0.saturating_add(time))
    }
}

impl Sub<Duration> for WallTime {
    type Output = Self;
    fn sub(self, time: Duration) -> Self {
        Self::from_epoch(self.0.saturating_sub(time))
    }
}

impl fmt::Display for WallTime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH + self.0).fmt(f)
    }
}

impl From<WallTime> for String {
    fn from(time: WallTime) -> Self {
        time.to_string()
    }
}

impl TryFrom<String> for WallTime {
    type Error = humantime::TimestampError;
    fn try_from(text: String) -> Result<Self, Self::Error> {
        // A log store may give it back in a zone of its own.
        let with_offset = || Duration::try_from(text.parse::<jiff::Timestamp>().ok()?.as_duration()).ok();
        humantime::parse_rfc3339(&text)
            .map(Self::from)
            .or_else(|error| with_offset().map(Self::from_epoch).ok_or(error))
    }
}

/// "45 s", "3 min 30 s" or "2 h 5 min".
pub fn format_duration(length: Duration) -> String {
    match length.as_secs() {
        0 => format!("{} ms", length.as_millis()),
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 if seconds % 60 == 0 => format!("{} min", seconds / 60),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds % 3600 / 60),
    }
}
