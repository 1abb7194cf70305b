//! Numbers each event, and hands it to standard output, the journal and `tail`. None of them
//! can make the agent wait.

use std::{
    collections::VecDeque,
    io::{self, Write},
    time::{Duration, Instant, SystemTime},
};

use tokio::sync::watch;

use super::{
    background_writer::BackgroundWriter,
    digest::Digest,
    terminal::{self, Format, Palette},
};
use crate::{
    model::{Buffer, Event, Incident, Record, SCHEMA, Status},
    state::{
        IncidentsFile,
        journal::{Journal, JournalWriter, Line},
    },
};

/// Events kept in memory for `tail`, which gets older ones from the journal.
const RECENT: usize = 512;

const RETRY_EVERY: Duration = Duration::from_secs(1);

pub type RecentLines = watch::Receiver<VecDeque<Line>>;

pub fn record(seq: Option<u64>, node: &str, event: Event) -> Record {
    Record { schema: SCHEMA, seq, time: SystemTime::now().into(), node: node.to_owned(), event }
}

pub struct Publisher {
    node: String,
    next_seq: u64,
    /// `None` for JSON.
    digest: Option<Digest>,
    stdout: BackgroundWriter<String>,
    journal: Option<BackgroundWriter<Line>>,
    recent: watch::Sender<VecDeque<Line>>,
    open_incidents: Option<BackgroundWriter<Vec<Incident>>>,
    /// The latest figures, and how many saves had been lost when they were sent.
    last_save: (Vec<Incident>, u64),
    next_retry: Instant,
    /// What the agent has lacked from its start.
    pub lacking: Vec<String>,
    /// Losses from every other buffer.
    lost_elsewhere: u64,
}

impl Publisher {
    pub fn new(
        node: String,
        format: Format,
        journal: Option<&Journal>,
        open_incidents: Option<IncidentsFile>,
    ) -> io::Result<Self> {
        let next_seq = journal.map_or(0, Journal::last_seq) + 1;
        let journal = journal.map(|journal| {
            let (mut writer, mut failing) = (JournalWriter::new(journal.clone()), false);
            BackgroundWriter::retrying("journal", move |line| {
                let result = writer.append(line);
                if let (false, Err(error)) = (std::mem::replace(&mut failing, result.is_err()), &result) {
                    tracing::warn!("cannot write the journal, so events wait in memory: {error}");
                }
                result
            })
        });
        // Not `io::stdout()`: a thread that blocks with its lock held would block the exit.
        let mut output = std::fs::File::from(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?);
        let stdout = BackgroundWriter::spawn("stdout", move |text: &String| output.write_all(text.as_bytes()))?;
        let open_incidents = open_incidents
            .map(|file| BackgroundWriter::with_queue(8, "incidents", move |incidents| file.save(incidents)));
        let digest = (format != Format::Json).then(|| Digest::new(Palette::for_stdout()));
        Ok(Self {
            node,
            next_seq,
            digest,
            stdout,
            journal: journal.transpose()?,
            recent: watch::Sender::default(),
            open_incidents: open_incidents.transpose()?,
            last_save: (Vec::new(), 0),
            next_retry: Instant::now(),
            lacking: Vec::new(),
            lost_elsewhere: 0,
        })
    }

    pub fn next_seq(&self) -> u64 {
        self.next_seq
    }

    pub fn subscribe(&self) -> RecentLines {
        self.recent.subscribe()
    }

    pub fn publish(&mut self, event: Event) {
        let record = record(Some(self.next_seq), &self.node, event);
        let line = Line { seq: self.next_seq, json: terminal::json(&record).into() };
        self.next_seq += 1;
        self.journal.iter().for_each(|journal| journal.send(line.clone()));
        let text = self.digest.as_mut().map_or_else(|| format!("{}\n", line.json), |digest| digest.text(&record));
        if !text.is_empty() {
            self.stdout.send(text);
        }
        self.recent.send_modify(|recent| {
            recent.drain(..(recent.len() + 1).saturating_sub(RECENT));
            recent.push_back(line);
        });
    }

    /// A slow disk gets only some of them, since each replaces the last.
    pub fn save(&mut self, incidents: Vec<Incident>) {
        if let Some(open_incidents) = &self.open_incidents {
            self.last_save = (incidents.clone(), open_incidents.lost());
            open_incidents.send(incidents);
        }
    }

    /// The last save must get through, once a full or slow disk lets it.
    fn save_again_if_lost(&mut self) {
        if self.open_incidents.as_ref().is_some_and(|writer| writer.lost() > self.last_save.1) {
            self.save(self.last_save.0.clone());
        }
    }

    pub fn lose(&mut self, buffer: Buffer, count: u64) {
        if count > 0 {
            self.lost_elsewhere += count;
            self.publish(Event::lost(buffer, count));
        }
    }

    /// Says what a writer has lost, once it works again and the event can get through.
    pub fn announce_losses(&mut self) {
        if Instant::now() >= self.next_retry {
            self.next_retry = Instant::now() + RETRY_EVERY;
            self.save_again_if_lost();
        }
        let journal = self.journal.as_mut().map_or(0, BackgroundWriter::take_unannounced);
        for (buffer, count) in [(Buffer::Stdout, self.stdout.take_unannounced()), (Buffer::Journal, journal)] {
            if count > 0 {
                self.publish(Event::lost(buffer, count));
            }
        }
    }

    /// Adds to an engine's status what only its outputs know.
    pub fn complete(&self, mut status: Status) -> Status {
        status.limits.extend(self.limits());
        let lost = self.lost_elsewhere + self.stdout.lost() + self.journal.as_ref().map_or(0, BackgroundWriter::lost);
        Status { node: self.node.clone(), version: env!("CARGO_PKG_VERSION").into(), lost, ..status }
    }

    /// What does not work at present.
    pub fn limits(&self) -> impl Iterator<Item = String> {
        let journal = self
            .journal
            .as_ref()
            .is_some_and(BackgroundWriter::is_failing)
            .then_some("The journal cannot be written; is the state folder full or read-only?");
        let failing = journal.into_iter().chain(self.stdout.is_failing().then_some("Standard output is blocked"));
        self.lacking.clone().into_iter().chain(failing.map(String::from))
    }

    pub fn reader_left(&self) -> bool {
        self.stdout.is_closed()
    }

    pub fn finish(mut self) {
        self.save_again_if_lost();
        self.journal.into_iter().for_each(BackgroundWriter::finish);
        self.open_incidents.into_iter().for_each(BackgroundWriter::finish);
        self.stdout.finish();
    }
}
