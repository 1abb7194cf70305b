//! The event journal: a few files of JSON lines, each named after its first event's number.
//!
//! A file's first line is `{"hookwatch_journal":1}`. Files are only ever appended to, and a line
//! counts only if it is whole and parses, so a crash costs at most one line.
//!
//! When the oldest file has to go, what it says of incidents moves to the folder `older`. That has a
//! file of the same format for each day.

mod thinning;

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::Deserialize;

const HEADER: &str = "{\"hookwatch_journal\":1}\n";
const FILE_BYTES: u64 = 1 << 20;
pub const LONGEST_LINE: u64 = 1 << 20;
/// More than a file that the agent wrote can hold.
const MOST_BYTES_AT_ONCE: usize = 4 << 20;
/// Restarts go on in the newest file, so a crash loop does not push history out.
const MOST_FILES: usize = 16;
const MOST_OLDER_DAYS: usize = 35;

/// One event in its JSON form.
#[derive(Clone, Debug)]
pub struct Line {
    pub seq: u64,
    pub json: Arc<str>,
}

impl Line {
    pub fn parse(text: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Numbered {
            seq: u64,
        }
        // A damaged number must not make the next one overflow.
        let seq = serde_json::from_str::<Numbered>(text).ok().map(|event| event.seq).filter(|seq| *seq < 1 << 53)?;
        Some(Self { seq, json: text.into() })
    }

    pub fn renumbered(&self, seq: u64) -> io::Result<Self> {
        let mut event: serde_json::Map<_, _> = serde_json::from_str(&self.json)?;
        event.insert("seq".into(), seq.into());
        Ok(Self { seq, json: serde_json::to_string(&event)?.into() })
    }
}

/// The next line, without its end. One that is longer than any event is skipped, and never held.
pub fn read_line(reader: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    loop {
        let mut line = Vec::new();
        if reader.take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        if line.pop_if(|byte| *byte == b'\n').is_some() || (line.len() as u64) < LONGEST_LINE {
            return Ok(Some(line));
        }
        reader.skip_until(b'\n')?;
    }
}

/// The whole events in one file. A later release's format gives none.
pub fn lines(mut file: impl BufRead) -> impl Iterator<Item = Line> {
    let is_later_format =
        |start: &[u8]| start.starts_with(b"{\"hookwatch_journal\":") && !start.starts_with(HEADER.as_bytes());
    let is_readable = file.fill_buf().is_ok_and(|start| !is_later_format(start));
    let texts = std::iter::from_fn(move || read_line(&mut file).ok()?).take_while(move |_| is_readable);
    texts.filter_map(|text| Line::parse(str::from_utf8(&text).ok()?))
}

fn file_of<'a>(lines: impl IntoIterator<Item = &'a Line>) -> String {
    [HEADER].into_iter().chain(lines.into_iter().flat_map(|line| [&line.json, "\n"])).collect()
}

/// One file with what these lines say of incidents, on as many of the latest days as fit.
pub fn thinned(lines: Vec<Line>, most_bytes: usize) -> String {
    let (days, mut bytes) = (thinning::by_day(lines), 0);
    let is_too_much = |day: &Vec<Line>| {
        bytes += day.iter().map(|line| line.json.len() + 1).sum::<usize>();
        bytes > most_bytes
    };
    let first = days.iter().rposition(is_too_much).map_or(0, |index| index + 1);
    file_of(days[first..].iter().flatten())
}

#[derive(Clone, Debug)]
pub struct Journal {
    pub folder: PathBuf,
}

impl Journal {
    pub fn in_folder(state: &Path) -> Self {
        Self { folder: state.join("journal") }
    }

    fn file(&self, first_seq: u64) -> PathBuf {
        self.folder.join(format!("{first_seq:016}.jsonl"))
    }

    fn older(&self) -> Self {
        Self { folder: self.folder.join("older") }
    }

    /// Each file with the number in its name, oldest first.
    fn files(&self) -> io::Result<Vec<(u64, PathBuf)>> {
        let numbered = |path: PathBuf| {
            Some((path.file_name()?.to_str()?.strip_suffix(".jsonl")?.parse().ok().filter(|seq| *seq < 1 << 53)?, path))
        };
        let mut files: Vec<_> =
            std::fs::read_dir(&self.folder)?.flatten().filter_map(|entry| numbered(entry.path())).collect();
        files.sort();
        Ok(files)
    }

    /// The next events after `seq`: the rest of one file. Empty when there are no more.
    pub fn after(&self, seq: u64) -> io::Result<Vec<Line>> {
        let files = [self.older().files().unwrap_or_default(), self.files()?].concat();
        let start = files.partition_point(|(first, _)| *first <= seq + 1).saturating_sub(1);
        for (_, path) in &files[start..] {
            let file = match File::open(path) {
                Ok(file) => BufReader::new(file),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
                // It may just have been rotated away.
                Err(_) => continue,
            };
            let mut bytes = 0;
            let has_room = |line: &Line| {
                bytes += line.json.len();
                bytes <= MOST_BYTES_AT_ONCE
            };
            let found = Vec::from_iter(lines(file).filter(|line| line.seq > seq).take_while(has_room));
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }

    pub fn all(&self) -> io::Result<Vec<Line>> {
        let mut all = Vec::<Line>::new();
        loop {
            let more = self.after(all.last().map_or(0, |line| line.seq))?;
            if more.is_empty() {
                return Ok(all);
            }
            all.extend(more);
        }
    }

    /// The highest number that may have been used.
    pub fn last_seq(&self) -> u64 {
        let Some((first, path)) = self.files().unwrap_or_default().pop() else { return 0 };
        File::open(path)
            .into_iter()
            .flat_map(|file| lines(BufReader::new(file)))
            .map(|line| line.seq)
            .fold(first, u64::max)
    }
}

pub struct JournalWriter {
    journal: Journal,
    file: Option<(File, u64)>,
}

impl JournalWriter {
    pub fn new(journal: Journal) -> Self {
        Self { journal, file: None }
    }

    pub fn append(&mut self, line: &Line) -> io::Result<()> {
        // After a failure the file is opened again.
        let (mut file, size) = match self.file.take() {
            Some((file, size)) if size < FILE_BYTES => (file, size),
            _ => self.open(line.seq)?,
        };
        // A line that does not fit is taken back, since it will be written again.
        file.write_all(format!("{}\n", line.json).as_bytes()).inspect_err(|_| drop(file.set_len(size)))?;
        self.file = Some((file, size + line.json.len() as u64 + 1));
        Ok(())
    }

    fn open(&self, seq: u64) -> io::Result<(File, u64)> {
        std::fs::create_dir_all(&self.journal.folder)?;
        let files = self.journal.files()?;
        if let Some((_, path)) = files.last() {
            let size = path.metadata().map_or(0, |about| about.len());
            let holds = |at: u64, text: &str| {
                let mut bytes = vec![0; text.len()];
                File::open(path).and_then(|file| file.read_exact_at(&mut bytes, at)).is_ok() && bytes == text.as_bytes()
            };
            if size == 0 {
                // The agent was killed before its header was written.
                let _ = std::fs::remove_file(path);
            } else if size < FILE_BYTES && holds(0, HEADER) {
                let mut file = File::options().append(true).open(path)?;
                file.write_all(if holds(size - 1, "\n") { b"" } else { b"\n" })?;
                let size = file.metadata()?.len();
                return Ok((file, size));
            }
        }
        for (_, old) in self.journal.files()?.iter().rev().skip(MOST_FILES - 1).rev() {
            // A disk that is full needs the room more than the history.
            if let Err(error) = keep_incidents(old, &self.journal.older()) {
                tracing::warn!("cannot keep the incidents of {}: {error}", old.display());
            }
            std::fs::remove_file(old)?;
        }
        let mut file = File::create_new(self.journal.file(seq))?;
        file.write_all(HEADER.as_bytes()).inspect_err(|_| drop(std::fs::remove_file(self.journal.file(seq))))?;
        Ok((file, HEADER.len() as u64))
    }
}

fn keep_incidents(file: &Path, older: &Journal) -> io::Result<()> {
    let read = |path: &Path| io::Result::Ok(Vec::from_iter(lines(BufReader::new(File::open(path)?))));
    std::fs::create_dir_all(&older.folder)?;
    // The latest day may go on in this file, so it is made anew.
    let latest = older.files()?.pop();
    let mut all = latest.as_ref().map(|(_, path)| read(path)).transpose()?.unwrap_or_default();
    let kept_up_to = all.last().map(|line| line.seq);
    all.extend(read(file)?.into_iter().filter(|line| Some(line.seq) > kept_up_to));

    let mut name = latest.filter(|_| kept_up_to.is_some()).map(|(_, path)| path);
    for day in thinning::by_day(all) {
        let (path, new) = (name.take().unwrap_or(older.file(day[0].seq)), older.folder.join("new"));
        std::fs::write(&new, file_of(&day))?;
        std::fs::rename(new, path)?;
    }
    older.files()?.iter().rev().skip(MOST_OLDER_DAYS).try_for_each(|(_, path)| std::fs::remove_file(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(seq: u64, padding: usize) -> Line {
        Line::parse(&format!(r#"{{"seq":{seq},"summary":"{}"}}"#, "x".repeat(padding))).unwrap()
    }

    fn all(journal: &Journal) -> Vec<u64> {
        journal.all().unwrap().iter().map(|line| line.seq).collect()
    }

    #[test]
    fn a_cut_at_any_byte_keeps_every_whole_event_and_the_next_ones() {
        let whole = format!("{HEADER}{}\n{}\n", line(1, 3).json, line(2, 3).json);
        for cut in 0..=whole.len() {
            let folder = tempfile::tempdir().unwrap();
            let journal = Journal::in_folder(folder.path());
            std::fs::create_dir(&journal.folder).unwrap();
            std::fs::write(journal.folder.join("0000000000000001.jsonl"), &whole[..cut]).unwrap();
            let mut expected: Vec<u64> = (1..).take(whole[..cut].matches("\"}").count()).collect();
            expected.push(journal.last_seq() + 1);
            JournalWriter::new(journal.clone()).append(&line(journal.last_seq() + 1, 3)).unwrap();
            assert_eq!(all(&journal), expected, "cut at {cut}");
        }
    }

    #[test]
    fn it_stays_within_its_size_and_keeps_the_newest() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::in_folder(folder.path());
        let mut writer = JournalWriter::new(journal.clone());
        (1..=400).for_each(|seq| writer.append(&line(seq, 64 * 1024)).unwrap());
        assert_eq!(journal.files().unwrap().len(), MOST_FILES);
        assert_eq!(all(&journal), (145..=400).collect::<Vec<_>>());
    }

    #[test]
    fn a_later_format_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::in_folder(folder.path());
        std::fs::create_dir(&journal.folder).unwrap();
        let (path, later) = (journal.folder.join("0000000000000007.jsonl"), "{\"hookwatch_journal\":2}\n{\"seq\":7}\n");
        std::fs::write(&path, later).unwrap();
        JournalWriter::new(journal.clone()).append(&line(journal.last_seq() + 1, 0)).unwrap();
        assert_eq!((all(&journal), std::fs::read_to_string(path).unwrap()), (vec![8], later.into()));
    }
}
