//! An event that is kept as its text until it is needed. As a [`Record`] it takes twice the memory.

use std::{borrow::Cow, sync::Arc};

use serde::{Deserialize, de::value::StrDeserializer};

use super::{EventKind, Record, TargetNames, WallTime};

#[derive(Clone, Debug)]
pub struct SavedEvent {
    pub seq: Option<u64>,
    pub time: WallTime,
    pub kind: EventKind,
    json: Arc<str>,
}

#[derive(Deserialize)]
struct Heading<'a> {
    seq: Option<u64>,
    time: WallTime,
    #[serde(borrow)]
    node: Cow<'a, str>,
    event: &'a str,
}

impl SavedEvent {
    /// With the name of its node. `None` if the text is no event.
    pub fn read(json: &Arc<str>) -> Option<(Cow<'_, str>, Self)> {
        let Heading { seq, time, node, event } = serde_json::from_str(json).ok()?;
        let kind = EventKind::deserialize(StrDeserializer::<serde_json::Error>::new(event)).unwrap_or(EventKind::Other);
        Some((node, Self { seq, time, kind, json: json.clone() }))
    }

    /// `None` if it is damaged.
    pub fn record(&self) -> Option<Record> {
        serde_json::from_str(&self.json).ok()
    }

    /// This is much quicker than reading the whole record.
    pub fn names(&self) -> TargetNames {
        serde_json::from_str(&self.json).unwrap_or_default()
    }

    pub fn is_about_an_incident(&self) -> bool {
        matches!(self.kind, EventKind::IncidentOpened | EventKind::IncidentClosed)
    }
}

impl From<&Record> for SavedEvent {
    fn from(record: &Record) -> Self {
        let json = serde_json::to_string(record).unwrap_or_default().into();
        Self { seq: record.seq, time: record.time, kind: record.event.kind(), json }
    }
}
