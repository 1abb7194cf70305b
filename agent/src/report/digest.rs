//! Events as a stream that a person can follow. A lasting outage is its first verdict, a line for each
//! new cause, a summary now and then, and its end. JSON has every event, and so has `tail --verbose`.

use std::{collections::BTreeSet, time::Duration};

use super::{
    terminal::{Palette, Tone},
    text,
};
use crate::model::{
    Cause, Cost, Event, FailureKind, LONGEST_PAUSE, Record, TargetKey, WallTime, format_duration, share_a_key,
};

/// The time between summaries doubles from the first of these to the second.
const FIRST_SUMMARY: Duration = Duration::from_secs(60);
const LAST_SUMMARY: Duration = Duration::from_secs(600);
/// A cause that comes this soon after another was explained gets one line, and not its fix.
const FIX_EVERY: Duration = Duration::from_secs(60);
const MOST_OUTAGES: usize = 1024;

/// A target whose first verdict has been shown.
struct Outage {
    keys: BTreeSet<TargetKey<'static>>,
    name: String,
    began: WallTime,
    latest: WallTime,
    /// The agent has opened an incident, and will close it.
    is_incident: bool,
    /// That of its first verdict, until it has recovered.
    flow: Option<u64>,
    causes: BTreeSet<Cause>,
    next_fix: WallTime,
    cost: Cost,
    stalls: u64,
    summarised: WallTime,
    interval: Duration,
}

pub struct Digest {
    palette: Palette,
    outages: Vec<Outage>,
    /// The cause of a broken path that has just been explained, and when.
    explained_path: Option<(Cause, WallTime)>,
}

impl Digest {
    pub fn new(palette: Palette) -> Self {
        Self { palette, outages: Vec::new(), explained_path: None }
    }

    /// Empty for an event that adds nothing to what has been shown.
    pub fn text(&mut self, record: &Record) -> String {
        let (Record { time, event, .. }, keys) = (record, record.event.keys());
        self.outages.retain(|outage| outage.is_incident || time.since(outage.latest) < LONGEST_PAUSE);
        let is_part_of_an_outage = !keys.is_empty() && !matches!(event, Event::Risk(_) | Event::Other { .. });
        let known = self.outages.iter().position(|outage| share_a_key(&outage.keys, &keys));
        match known {
            Some(index) if is_part_of_an_outage => self.outages[index].go_on(record, self.palette),
            // It would explain the outage a second time.
            Some(index) if event.topic().is_some_and(|(cause, _)| self.outages[index].causes.contains(&cause)) => {
                text::first_line(record, self.palette)
            }
            _ => {
                if is_part_of_an_outage
                    && self.outages.len() < MOST_OUTAGES
                    && (event.failure_kind().is_some()
                        || matches!(event, Event::PathBroken(_) | Event::IncidentOpened(_)))
                {
                    self.outages.push(Outage::new(record));
                }
                self.first_of_its_kind(record)
            }
        }
    }

    /// One lost route breaks a range and every target in it at once.
    fn first_of_its_kind(&mut self, record: &Record) -> String {
        let Event::PathBroken(finding) = &record.event else { return text::event(record, self.palette) };
        let before = self.explained_path.replace((finding.cause, record.time));
        let is_explained =
            before.is_some_and(|(cause, at)| cause == finding.cause && record.time.since(at) < Duration::from_secs(1));
        if is_explained { text::first_line(record, self.palette) } else { text::event(record, self.palette) }
    }
}

impl Outage {
    fn new(record: &Record) -> Self {
        let (event, time) = (&record.event, record.time);
        let name = event
            .incident()
            .map(|incident| &incident.target)
            .or(event.topic().and_then(|(_, names)| names.target.as_ref()));
        let mut outage = Self {
            keys: BTreeSet::new(),
            name: name.cloned().unwrap_or_default(),
            began: time,
            latest: time,
            is_incident: false,
            flow: event.finding().and_then(|finding| finding.timing?.flow),
            causes: event.finding().map(|finding| finding.cause).into_iter().collect(),
            next_fix: time,
            cost: Cost::default(),
            stalls: 0,
            summarised: time,
            interval: FIRST_SUMMARY,
        };
        outage.count(record);
        outage
    }

    fn count(&mut self, Record { time, event, .. }: &Record) {
        self.latest = *time;
        self.keys.extend(event.keys().into_iter().map(TargetKey::into_owned));
        match event.failure_kind() {
            Some((FailureKind::Stall, count)) => self.stalls = self.stalls.saturating_add(count),
            Some((kind, count)) => self.cost.add(Cost::of(kind, count)),
            None => {}
        }
        if let Some(incident) = event.incident() {
            (self.is_incident, self.began, self.name) =
                (incident.end.is_none(), self.began.min(incident.start), incident.target.clone());
            self.cost.raise_to(incident.cost);
        }
    }

    fn go_on(&mut self, record: &Record, palette: Palette) -> String {
        self.count(record);
        match (&record.event, record.event.finding()) {
            (Event::IncidentOpened(news), _) if !news.continued => String::new(),
            (Event::IncidentOpened(_) | Event::IncidentClosed(_), _) => text::event(record, palette),
            (Event::FlowRecovered(recovery), _)
                if !self.is_incident
                    && self
                        .flow
                        .take_if(|flow| recovery.timing.is_some_and(|timing| timing.flow == Some(*flow)))
                        .is_some() =>
            {
                text::event(record, palette)
            }
            (Event::PathRestored(recovery), _) if !self.is_incident && self.causes.remove(&recovery.cause) => {
                text::event(record, palette)
            }
            // All that was shown of it so far was a count.
            (_, Some(finding)) if self.causes.is_empty() => {
                self.causes.insert(finding.cause);
                text::event(record, palette)
            }
            (_, Some(finding)) if self.causes.insert(finding.cause) => {
                let is_due = record.time >= self.next_fix;
                if is_due {
                    self.next_fix = record.time + FIX_EVERY;
                }
                text::first_line(record, palette)
                    + &String::from_iter(is_due.then(|| text::labelled("fix", &finding.fix, palette)))
            }
            _ => self.summary(record, palette).unwrap_or_default(),
        }
    }

    /// While calls fail it comes with their counts, since those of flows would leave it short.
    fn summary(&mut self, Record { time, event, .. }: &Record, palette: Palette) -> Option<String> {
        let (kind, _) = event.failure_kind()?;
        if time.since(self.summarised) < self.interval
            || (self.cost.has_calls() && self.is_incident && !matches!(kind, FailureKind::Call(_)))
        {
            return None;
        }
        (self.summarised, self.interval) = (*time, (self.interval * 2).min(LAST_SUMMARY));
        let (label, counts) = match self.cost {
            cost if cost.has_calls() => ("still failing", Cost { failed_flows: 0, ..cost }.in_words()),
            cost if cost.failed_flows > 0 => ("still failing", cost.in_words()),
            _ => ("still stalling", format!("{} stalls", self.stalls)),
        };
        let parts = [
            palette.paint(Tone::Faint, time.short()),
            palette.paint(Tone::Warning, label),
            palette.paint(Tone::Plain, &self.name),
        ];
        Some(text::line(
            &parts,
            Some(format!(
                "{counts} in {}",
                format_duration(Duration::from_secs(time.since(self.began).as_secs() / 60 * 60))
            )),
        ))
    }
}
