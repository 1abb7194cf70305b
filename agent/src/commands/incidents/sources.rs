//! Where a master's records come from: its agent, its state folder, or what its `tail` printed.

use std::{collections::BTreeMap, io::BufReader, path::Path, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};

use crate::{
    commands::remote_agents::RemoteAgents,
    model::{Incident, NodeRecords, Record, SavedEvent, Status},
    observe::files,
    report::{
        control_client::{self, Feed, FeedItem},
        terminal,
    },
    state::{
        self,
        journal::{self, Journal, Line},
    },
};

/// The agent's own figures are the latest, and its folder may not be readable.
pub fn of_this_host(socket: &Path, state: &Path) -> Result<Vec<NodeRecords>> {
    let status = match control_client::status(socket) {
        Ok((status, _)) => status,
        Err(error) => {
            return read_folder(state).map_err(|why| anyhow!("{error}. Its journal cannot be read either: {why:#}"));
        }
    };
    let first_stored = Journal::in_folder(state).after(0).unwrap_or_default().into_iter().next();
    let (mut feed, mut events, mut has_given_the_journal) = (Feed::new(socket, state), Events::default(), false);
    while let FeedItem::Event { line, .. } = feed.read() {
        has_given_the_journal |= first_stored.as_ref().is_some_and(|first| first.json == line.json);
        events.add(&line.json);
    }
    let stored = if has_given_the_journal { Vec::new() } else { read_folder(state).unwrap_or_default() };
    Ok(of_a_running_agent(events, status).into_iter().chain(stored).collect())
}

/// A monitor counts the same calls as the masters' agents do, so either it is read or they are. They say more, if all of
/// them can be read.
pub fn of_the_cluster(mut agents: RemoteAgents) -> Result<Vec<NodeRecords>> {
    let masters = agents.ask();
    let answering = || masters.iter().filter(|master| master.overview.is_ok());
    let hosts = || answering().filter(|master| !master.is_a_monitor());
    let has_a_monitor = answering().any(|master| master.is_a_monitor() && master.status.is_ok());
    let reads_agents = hosts().next().is_some() && (!has_a_monitor || hosts().all(|master| master.status.is_ok()));
    let (mut nodes, mut left_out) = (Vec::new(), Vec::new());
    for (index, master) in masters.into_iter().enumerate() {
        let is_passed_over =
            if master.is_a_monitor() { reads_agents || !nodes.is_empty() } else { has_a_monitor && !reads_agents };
        if is_passed_over {
            continue;
        }
        match master.status.and_then(|status| of_a_remote_agent(&agents, index, *status)) {
            Ok(own) => nodes.extend(own),
            Err(why) => left_out.push(format!("{}: {why}", master.name)),
        }
    }
    ensure!(
        !nodes.is_empty(),
        "no agent's incidents can be read. {}. For pods outside kube-system, give --namespace",
        left_out.join(". ")
    );
    left_out
        .iter()
        .for_each(|why| terminal::warn(&format!("counts may be too low, since one master could not be read. {why}")));
    Ok(nodes)
}

fn of_a_remote_agent(agents: &RemoteAgents, index: usize, status: Status) -> Result<Vec<NodeRecords>, String> {
    let records = all_records(|seq| agents.events_after(index, seq))?;
    Ok(of_a_running_agent(records, status))
}

fn of_a_running_agent(events: Events, status: Status) -> Vec<NodeRecords> {
    let nodes = events.by_node(status.incidents, &status.node);
    nodes.into_iter().map(|node| NodeRecords { is_live: true, ..node }).collect()
}

/// `after` gives some of the events after a number, until there are no more.
fn all_records<E>(mut after: impl FnMut(u64) -> Result<Vec<Line>, E>) -> Result<Events, E> {
    let (mut records, mut seq) = (Events::default(), 0);
    loop {
        let lines = after(seq)?;
        let Some(last) = lines.iter().map(|line| line.seq).max() else { return Ok(records) };
        seq = last;
        lines.iter().for_each(|line| records.add(&line.json));
    }
}

pub fn read(path: &Path) -> Result<Vec<NodeRecords>> {
    if path.is_dir() {
        return read_folder(path);
    }
    let name = files::name(path);
    let FileContents { records, damaged, others } = read_file(path).with_context(|| format!("cannot read {name}"))?;
    ensure!(
        records.last.is_some() || damaged.len() + others == 0,
        "{name}: no line of it is an event. Give a state folder, or the output of `hookwatch tail -o json`"
    );
    if let Some(first) = damaged.first() {
        terminal::warn(&format!(
            "{name}: counts may be too low, since line {first} is a damaged event ({} in all)",
            damaged.len()
        ));
    } else if records.last.is_none() {
        terminal::warn(&format!("{name} is empty, so nothing is known of that master"));
    }
    Ok(records.by_node(Vec::new(), &name))
}

/// A state folder, or the `journal` in one.
fn read_folder(folder: &Path) -> Result<Vec<NodeRecords>> {
    let is_the_journal = folder.ends_with("journal") && !folder.join("journal").exists();
    let state = if is_the_journal { folder.parent().unwrap_or(folder) } else { folder };
    let journal = Journal::in_folder(state);
    let records =
        all_records(|seq| journal.after(seq)).with_context(|| format!("cannot read {}", journal.folder.display()))?;
    let file = state::open_incidents(state);
    let open_incidents = file.read().map(Option::unwrap_or_default).unwrap_or_else(|why| {
        terminal::warn(&format!(
            "cannot read {} ({why}), so the counts of open incidents may be too low",
            file.path.display()
        ));
        Vec::new()
    });
    Ok(records.by_node(open_incidents, &folder.display().to_string()))
}

#[derive(Default)]
struct FileContents {
    records: Events,
    /// The numbers of the lines that look like events, and cannot be read.
    damaged: Vec<usize>,
    /// How many lines were something else, such as a pod's log between its events.
    others: usize,
}

fn read_file(path: &Path) -> Result<FileContents> {
    let mut reader = BufReader::new(encoding_rs_io::DecodeReaderBytes::new(files::open(path)?));
    let (mut saved, mut spread, mut number) = (FileContents::default(), Vec::new(), 0);
    while let Some(line) = journal::read_line(&mut reader)? {
        number += 1;
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        // `jq` spreads an event over lines, with its braces at their starts.
        let text = match line.trim_ascii_end() {
            b"{" => {
                spread = b"{".to_vec();
                saved.others += 1;
                continue;
            }
            b"}" => [std::mem::take(&mut spread), b"}".to_vec()].concat(),
            part if !spread.is_empty() && spread.len() < journal::LONGEST_LINE as usize => {
                spread.extend(part);
                continue;
            }
            whole => whole.to_vec(),
        };
        // `kubectl logs` and `journalctl` may put something before it, and old Macs end it with a carriage return.
        for part in text.split(|byte| *byte == b'\r').filter(|part| !part.is_empty()) {
            match part.iter().position(|byte| *byte == b'{').map(|start| &part[start..]) {
                Some(json) if serde_json::from_slice::<Record>(json).is_ok() => {
                    saved.records.add(&String::from_utf8_lossy(json).into())
                }
                Some(_) if String::from_utf8_lossy(part).contains("\"seq\"") => saved.damaged.push(number),
                _ => saved.others += 1,
            }
        }
    }
    Ok(saved)
}

/// The events of one source, which may have come from several nodes.
#[derive(Default)]
struct Events {
    nodes: BTreeMap<String, Vec<SavedEvent>>,
    /// The node that wrote last.
    last: Option<String>,
}

impl Events {
    fn add(&mut self, json: &Arc<str>) {
        if let Some((node, event)) = SavedEvent::read(json) {
            self.nodes.entry(node.to_string()).or_default().push(event);
            self.last = Some(node.into());
        }
    }

    /// `open_incidents` belongs to the node that wrote last. With no events, the node is called `name`.
    fn by_node(mut self, open_incidents: Vec<Incident>, name: &str) -> Vec<NodeRecords> {
        let node = self.last.unwrap_or(name.into());
        let records = self.nodes.remove(&node).unwrap_or_default();
        let others = self.nodes.into_iter().map(|(node, records)| NodeRecords { node, records, ..Default::default() });
        others.chain([NodeRecords { node, records, open_incidents, is_live: false }]).collect()
    }
}
