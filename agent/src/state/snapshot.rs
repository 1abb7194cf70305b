//! What a state folder says of incidents, small enough for a ConfigMap. It is stored, so each later release must open it.

use std::{collections::BTreeMap, io, path::Path};

use super::journal::{self, Journal, JournalWriter, Line};
use crate::model::SavedEvent;

/// A file in the journal's format, and `incidents.json`.
const JOURNAL: &str = "journal.jsonl";
const OPEN_INCIDENTS: &str = "incidents.json";
/// Together they fit in a ConfigMap's MiB.
const MOST_JOURNAL_BYTES: usize = 640 << 10;
const MOST_INCIDENTS_BYTES: usize = 256 << 10;

/// Each file by its name.
pub type Snapshot = BTreeMap<String, String>;

fn lines(snapshot: &Snapshot) -> impl Iterator<Item = Line> {
    snapshot.get(JOURNAL).into_iter().flat_map(|file| journal::lines(file.as_bytes()))
}

/// What the `earlier` one holds from before this folder's first event is kept, since it could not be restored.
pub fn take(folder: &Path, earlier: &Snapshot) -> io::Result<Snapshot> {
    let own = Journal::in_folder(folder).all()?;
    let time = |line: &Line| SavedEvent::read(&line.json).map(|(_, event)| event.time);
    let first = own.first().and_then(time);
    let mut all = Vec::from_iter(lines(earlier).filter(|line| first.is_none() || time(line) < first));
    all.extend(own);
    let mut snapshot = Snapshot::from([(JOURNAL.into(), journal::thinned(all, MOST_JOURNAL_BYTES))]);
    let open = std::fs::read_to_string(super::open_incidents(folder).path).ok();
    snapshot.extend(open.filter(|text| text.len() <= MOST_INCIDENTS_BYTES).map(|text| (OPEN_INCIDENTS.into(), text)));
    Ok(snapshot)
}

/// Fills a folder that has no journal.
pub fn restore(snapshot: &Snapshot, folder: &Path) -> io::Result<()> {
    let (mut writer, mut last) = (JournalWriter::new(Journal::in_folder(folder)), 0);
    for line in lines(snapshot) {
        // A run that could not restore has numbered its events from 1.
        let line = if line.seq > last { line } else { line.renumbered(last + 1)? };
        writer.append(&line)?;
        last = line.seq;
    }
    snapshot.get(OPEN_INCIDENTS).map_or(Ok(()), |text| std::fs::write(super::open_incidents(folder).path, text))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A folder with one closed incident on each of these days of January.
    fn folder_with(days: std::ops::Range<u64>) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = JournalWriter::new(Journal::in_folder(folder.path()));
        for (seq, day) in (1..).zip(days) {
            let time = format!("2027-01-{day:02}T00:00:00.000000Z");
            let event = json!({
                "seq": seq, "time": time, "node": "monitor", "event": "incident_closed", "target": "a/b", "start": time,
                "summary": "x".repeat(50 << 10),
            });
            writer.append(&Line::parse(&event.to_string()).unwrap()).unwrap();
        }
        folder
    }

    fn restored_days(snapshot: &Snapshot) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        restore(snapshot, folder.path()).unwrap();
        let lines = Journal::in_folder(folder.path()).all().unwrap();
        lines.iter().map(|line| SavedEvent::read(&line.json).unwrap().1.time.short()[8..10].to_owned()).collect()
    }

    #[test]
    fn a_run_that_could_not_restore_overwrites_nothing() {
        let first = take(folder_with(1..3).path(), &Snapshot::new()).unwrap();
        let later = folder_with(5..7);
        let both = take(later.path(), &first).unwrap();
        assert_eq!(restored_days(&both), ["01", "02", "05", "06"]);
        assert_eq!(take(later.path(), &both).unwrap(), both);
    }

    #[test]
    fn the_oldest_days_give_way() {
        let days = restored_days(&take(folder_with(1..31).path(), &Snapshot::new()).unwrap());
        assert_eq!((days[0].as_str(), days.len()), ("19", 12));
    }
}
