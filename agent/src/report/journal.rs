//! The event journal: a few files of JSON lines, each named after its first event's number.
//!
//! A file's first line is `{"hookwatch_journal":1}`. Files are only ever appended to, and a line
//! counts only if it is whole and parses, so a crash or a full disk costs at most one line.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::Deserialize;

const HEADER: &str = "{\"hookwatch_journal\":1}\n";
const FILE_BYTES: u64 = 1 << 20;
/// Restarts go on in the newest file, so a crash loop does not push history out.
const MOST_FILES: usize = 16;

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
}

/// The whole events in one file's bytes. A later release's format gives none.
pub fn lines(bytes: &[u8]) -> Vec<Line> {
    let later_format = bytes.starts_with(b"{\"hookwatch_journal\":") && !bytes.starts_with(HEADER.as_bytes());
    let texts = bytes.split(|byte| *byte == b'\n').filter(|_| !later_format);
    texts.filter_map(|text| Line::parse(str::from_utf8(text).ok()?)).collect()
}

#[derive(Clone, Debug)]
pub struct Journal {
    pub folder: PathBuf,
}

impl Journal {
    pub fn in_folder(state: &Path) -> Self {
        Self { folder: state.join("journal") }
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
        let files = self.files()?;
        let start = files.partition_point(|(first, _)| *first <= seq + 1).saturating_sub(1);
        for (_, path) in &files[start..] {
            let mut found = match std::fs::read(path) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
                // It may just have been rotated away.
                bytes => lines(&bytes.unwrap_or_default()),
            };
            found.retain(|line| line.seq > seq);
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }

    /// The highest number that may have been used.
    pub fn last_seq(&self) -> u64 {
        let Some((first, path)) = self.files().unwrap_or_default().pop() else { return 0 };
        lines(&std::fs::read(path).unwrap_or_default()).iter().map(|line| line.seq).fold(first, u64::max)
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
        // After a failure the file is opened again, and a torn line is then ended.
        let (mut file, size) = match self.file.take() {
            Some((file, size)) if size < FILE_BYTES => (file, size),
            _ => self.open(line.seq)?,
        };
        file.write_all(format!("{}\n", line.json).as_bytes())?;
        self.file = Some((file, size + line.json.len() as u64 + 1));
        Ok(())
    }

    fn open(&self, seq: u64) -> io::Result<(File, u64)> {
        std::fs::create_dir_all(&self.journal.folder)?;
        let files = self.journal.files()?;
        if let Some((_, path)) = files.last() {
            let bytes = std::fs::read(path).unwrap_or_default();
            if bytes.is_empty() {
                // The disk filled before its header was written.
                let _ = std::fs::remove_file(path);
            } else if bytes.starts_with(HEADER.as_bytes()) && (bytes.len() as u64) < FILE_BYTES {
                let mut file = File::options().append(true).open(path)?;
                file.write_all(if bytes.ends_with(b"\n") { b"" } else { b"\n" })?;
                return Ok((file, bytes.len() as u64));
            }
        }
        for (_, old) in self.journal.files()?.iter().rev().skip(MOST_FILES - 1) {
            std::fs::remove_file(old)?;
        }
        let mut file = File::create_new(self.journal.folder.join(format!("{seq:016}.jsonl")))?;
        file.write_all(HEADER.as_bytes())?;
        Ok((file, HEADER.len() as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(seq: u64, padding: usize) -> Line {
        Line::parse(&format!(r#"{{"seq":{seq},"summary":"{}"}}"#, "x".repeat(padding))).unwrap()
    }

    fn all(journal: &Journal) -> Vec<u64> {
        let batches = std::iter::successors(Some(journal.after(0).unwrap()), |batch| {
            Some(journal.after(batch.last()?.seq).unwrap())
        });
        batches.flatten().map(|line| line.seq).collect()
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
