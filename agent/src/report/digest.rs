//! Events as a stream that a person can follow. A lasting outage is its first verdict, a line for each
//! new cause, a summary now and then, and its end. JSON has every event, and so has `tail --verbose`.

use std::{collections::BTreeSet, time::Duration};

use super::{
    terminal::{Palette, Tone},
    text,
    text::Detail,
};
use crate::model::{Cause, Cost, Event, FailureKind, Outage, Record, RootCause, WallTime, format_duration};

/// The time between summaries doubles from the first of these to the second.
const FIRST_SUMMARY: Duration = Duration::from_secs(60);
const LAST_SUMMARY: Duration = Duration::from_secs(600);
/// A cause that comes this soon after another was explained gets one line, and not its fix.
const FIX_EVERY: Duration = Duration::from_secs(60);
const MOST_OUTAGES: usize = 1024;

/// An outage whose first verdict has been shown.
struct ShownOutage {
    outage: Outage,
    /// That of its first verdict, until it has recovered.
    flow: Option<u64>,
    explained: BTreeSet<Cause>,
    /// Whether a way out has been shown, and the root cause that last was.
    has_way_out: bool,
    root_cause: Option<Box<RootCause>>,
    next_fix: WallTime,
    stalls: u64,
    summarised: WallTime,
    interval: Duration,
}

pub struct Digest {
    palette: Palette,
    outages: Vec<ShownOutage>,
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
        self.outages.retain(|shown| shown.outage.goes_on_at(*time));
        let is_part_of_an_outage =
            !keys.is_empty() && !matches!(event, Event::Risk(_) | Event::BypassEnded(_) | Event::Other { .. });
        let known = self.outages.iter().position(|shown| shown.outage.has_any_name(&keys));
        match known {
            Some(index) if is_part_of_an_outage => self.outages[index].go_on(record, self.palette),
            // It would explain the outage a second time.
            Some(index) if event.topic().is_some_and(|(cause, _)| self.outages[index].explained.contains(&cause)) => {
                text::first_line(record, self.palette)
            }
            _ => {
                if is_part_of_an_outage
                    && self.outages.len() < MOST_OUTAGES
                    && (event.failure_kind().is_some()
                        || matches!(event, Event::PathBroken(_) | Event::IncidentOpened(_)))
                {
                    self.outages.extend(ShownOutage::new(record));
                }
                self.first_of_its_kind(record)
            }
        }
    }

    /// One lost route breaks a range and every target in it at once.
    fn first_of_its_kind(&mut self, record: &Record) -> String {
        let Event::PathBroken(finding) = &record.event else { return text::event(record, Detail::Brief, self.palette) };
        let before = self.explained_path.replace((finding.cause, record.time));
        let is_explained =
            before.is_some_and(|(cause, at)| cause == finding.cause && record.time.since(at) < Duration::from_secs(1));
        if is_explained {
            text::first_line(record, self.palette)
        } else {
            text::event(record, Detail::Brief, self.palette)
        }
    }
}

impl ShownOutage {
    fn new(record: &Record) -> Option<Self> {
        let Record { time, event, .. } = record;
        let mut shown = Self {
            outage: event.incident().map(Outage::announced).or_else(|| Outage::beginning_with(record))?,
            flow: event.finding().and_then(|finding| finding.timing?.flow),
            explained: event.finding().map(|finding| finding.cause).into_iter().collect(),
            has_way_out: event.finding().is_some_and(|finding| finding.way_out().workaround.is_some()),
            root_cause: event.finding().and_then(|finding| finding.root_cause.clone()),
            next_fix: *time,
            stalls: 0,
            summarised: *time,
            interval: FIRST_SUMMARY,
        };
        shown.count(record);
        Some(shown)
    }

    fn count(&mut self, record: &Record) {
        self.outage.learn_names(record.event.keys());
        self.outage.count(record);
        if let Some(incident) = record.event.incident() {
            self.outage.announce(incident);
        }
        if let Some((FailureKind::Stall, count)) = record.event.failure_kind() {
            self.stalls = self.stalls.saturating_add(count);
        }
    }

    /// Whether the agent has opened an incident, and will close it.
    fn is_incident(&self) -> bool {
        self.outage.announced.as_ref().is_some_and(|incident| incident.end.is_none())
    }

    fn go_on(&mut self, record: &Record, palette: Palette) -> String {
        self.count(record);
        match (&record.event, record.event.finding()) {
            (Event::IncidentOpened(news), _) if !news.continued => String::new(),
            (Event::IncidentOpened(_) | Event::IncidentClosed(_) | Event::TargetUp(_), _) => {
                text::event(record, Detail::Brief, palette)
            }
            (Event::FlowRecovered(recovery), _)
                if !self.is_incident()
                    && self
                        .flow
                        .take_if(|flow| recovery.timing.is_some_and(|timing| timing.flow == Some(*flow)))
                        .is_some() =>
            {
                text::event(record, Detail::Brief, palette)
            }
            (Event::PathRestored(recovery), _) if !self.is_incident() && self.explained.remove(&recovery.cause) => {
                text::event(record, Detail::Brief, palette)
            }
            (Event::RootCause(finding), _) => {
                self.explained.insert(finding.cause);
                let shown = std::mem::replace(&mut self.root_cause, finding.root_cause.clone());
                if shown == finding.root_cause { String::new() } else { text::event(record, Detail::Brief, palette) }
            }
            // All that was shown of it so far was a count.
            (_, Some(finding)) if self.explained.is_empty() => {
                self.explained.insert(finding.cause);
                text::event(record, Detail::Brief, palette)
            }
            (_, Some(finding)) if self.explained.insert(finding.cause) => {
                let is_due = record.time >= self.next_fix;
                if is_due {
                    self.next_fix = record.time + FIX_EVERY;
                }
                let has_a_first_way_out =
                    finding.way_out().workaround.is_some() && !std::mem::replace(&mut self.has_way_out, true);
                let advice =
                    if has_a_first_way_out { text::paragraphs(finding, Detail::Brief) } else { text::fix(finding) };
                let advice = text::lines(&advice, palette);
                text::first_line(record, palette) + &String::from_iter(is_due.then_some(advice))
            }
            _ => self.summary(record, palette).unwrap_or_default(),
        }
    }

    /// While calls fail it comes with their counts, since those of flows would leave it short.
    fn summary(&mut self, Record { time, event, .. }: &Record, palette: Palette) -> Option<String> {
        let (kind, _) = event.failure_kind()?;
        let incident = self.outage.incident();
        if time.since(self.summarised) < self.interval
            || (incident.cost.has_calls() && self.is_incident() && !matches!(kind, FailureKind::Call(_)))
        {
            return None;
        }
        (self.summarised, self.interval) = (*time, (self.interval * 2).min(LAST_SUMMARY));
        let (label, counts) = match incident.cost {
            cost if cost.has_calls() => ("still failing", Cost { failed_flows: 0, ..cost }.in_words()),
            cost if cost.failed_flows > 0 => ("still failing", cost.in_words()),
            _ => ("still stalling", format!("{} stalls", self.stalls)),
        };
        let parts = [
            palette.paint(Tone::Faint, time.short()),
            palette.paint(Tone::Warning, label),
            palette.paint(Tone::Plain, &incident.target),
        ];
        Some(text::line(
            &parts,
            Some(format!(
                "{counts} in {}",
                format_duration(Duration::from_secs(time.since(incident.start).as_secs() / 60 * 60))
            )),
        ))
    }
}
