//! `--since` and `--until`.

use std::time::SystemTime;

use anyhow::{Result, ensure};

use crate::model::WallTime;

#[derive(clap::Args)]
pub struct Period {
    /// Start at this age or time, such as 10m or 09:14
    ///
    /// A date, or a date and a time such as 2026-12-25T09:14, works too. A time with no zone is in UTC.
    #[arg(long, env = "HOOKWATCH_SINCE", value_name = "WHEN", value_parser = when)]
    pub since: Option<WallTime>,
    /// Stop at this age or time
    #[arg(long, env = "HOOKWATCH_UNTIL", value_name = "WHEN", value_parser = when)]
    pub until: Option<WallTime>,
}

impl Period {
    pub fn check(&self) -> Result<()> {
        let Some((since, until)) = self.since.zip(self.until) else { return Ok(()) };
        ensure!(since <= until, "--since ({}) is later than --until ({})", since.short(), until.short());
        Ok(())
    }
}

fn when(text: &str) -> Result<WallTime, &'static str> {
    when_from(text, SystemTime::now().into())
}

fn when_from(text: &str, now: WallTime) -> Result<WallTime, &'static str> {
    let text = text.trim();
    if let Ok(age) = humantime::parse_duration(text.trim_end_matches(" ago")) {
        return Ok(now - age);
    }
    let in_utc = || {
        let text = text.trim_end_matches(" UTC");
        let today = || {
            format!("{}T{}", &now.short()[..10], text.trim_end_matches('Z')).parse().ok().filter(|_| text.contains(':'))
        };
        jiff::tz::Offset::UTC.to_timestamp(text.parse().ok().or_else(today)?).ok()
    };
    let time = text.parse::<jiff::Timestamp>().ok().or_else(in_utc);
    let time =
        time.ok_or("not an age or a time; write it like 10m, 2h, 09:14, 2026-12-25 or 2026-12-25T09:14:00+01:00")?;
    Ok(WallTime::from_epoch(time.as_duration().try_into().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_dates_and_times_are_read() {
        let now = WallTime::try_from("2026-12-25T12:00:00Z".to_owned()).unwrap();
        for (text, expected) in [
            ("90m", "2026-12-25T10:30:00Z"),
            ("2 days ago", "2026-12-23T12:00:00Z"),
            ("100years", "1970-01-01T00:00:00Z"),
            ("2026-12-24", "2026-12-24T00:00:00Z"),
            ("2026-12-24 09:14", "2026-12-24T09:14:00Z"),
            ("2026-12-24 09:14:07 UTC", "2026-12-24T09:14:07Z"),
            ("2026-12-24T09:14:07.251034Z", "2026-12-24T09:14:07Z"),
            ("2026-12-24T09:14+01:00", "2026-12-24T08:14:00Z"),
            ("09:14", "2026-12-25T09:14:00Z"),
            ("09:14:07Z", "2026-12-25T09:14:07Z"),
        ] {
            assert_eq!(when_from(text, now).map(WallTime::short), Ok(expected.into()), "{text}");
        }
        for wrong in ["", "10", "soon", "2026-13-01", "25/12/2026", "-5m"] {
            assert!(when_from(wrong, now).is_err(), "{wrong}");
        }
    }
}
