//! The apiserver's webhook calls, seen exactly through uprobes on its own functions.

pub mod assembler;
mod connections;
pub mod executable;
mod functions;
pub mod record;
mod tallies;
mod typed_errors;

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    task::{Context as TaskContext, Poll, ready},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use aya::maps::{self, MapData, RingBuf};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use hookwatch_common::CodeAddress;
use strum::VariantArray;
use tokio::io::unix::AsyncFd;

use self::{
    assembler::{Assembler, CallReports},
    functions::FunctionSet,
    tallies::KernelTallies,
};
use super::{
    bpf::{CallProgram, Plain},
    now,
    processes::Processes,
};
use crate::model::{CallReport, CallStep, Moment, Pid, WebhookKind};

/// The uprobes are detached after this many entries in a row that cannot be decoded.
const MOST_UNDECODABLE: u32 = 8;
const RECORDS_PER_TURN: usize = 8192;
const WAIT_FOR_EXECUTABLE: Duration = Duration::from_secs(10);

/// Uprobes that are in a process.
pub struct Attachment {
    links: Vec<OwnedFd>,
    /// The address in the process of each function and each type's method, with its number.
    functions: Vec<(u64, u8)>,
    sets: Vec<FunctionSet>,
}

enum ProbedProcess {
    Attaching,
    Attached(Attachment, Box<Assembler>),
    /// Why its calls are not seen.
    Failed(String),
}

/// Must be made and used inside a Tokio runtime.
pub struct Uprobes {
    /// Or why no calls are seen.
    program: Result<Arc<CallProgram>, String>,
    functions: maps::HashMap<MapData, Plain<CodeAddress>, u8>,
    ring: RingBuf<MapData>,
    ring_ready: AsyncFd<OwnedFd>,
    tallies: KernelTallies,
    processes: BTreeMap<Pid, ProbedProcess>,
    attaching: FuturesUnordered<BoxFuture<'static, (Pid, Result<Attachment>)>>,
    reports: CallReports,
    /// Set while the ring buffer has more than one turn could read.
    is_behind: bool,
}

impl Uprobes {
    /// With no `program`, the user has turned the uprobes off.
    pub(super) fn new(
        program: Option<Result<CallProgram>>,
        [functions, ring, tallies]: [maps::Map; 3],
    ) -> Result<Self> {
        let program = match program {
            Some(loaded) => {
                loaded.map(Arc::new).map_err(|error| format!("the kernel refused the call probe ({error:#})"))
            }
            None => Err("--no-call-probes is given".into()),
        };
        let ring = RingBuf::try_from(ring)?;
        Ok(Self {
            program,
            functions: functions.try_into()?,
            ring_ready: super::readable(ring.as_fd().try_clone_to_owned()?)?,
            ring,
            tallies: KernelTallies::new(tallies)?,
            processes: BTreeMap::new(),
            attaching: FuturesUnordered::new(),
            reports: CallReports::default(),
            is_behind: false,
        })
    }

    /// Reads the executable and attaches on another thread. [`Self::poll_attached`] takes it from there.
    pub fn start_attaching(&mut self, pid: Pid, processes: &mut Processes) {
        let Ok(program) = self.program.clone() else { return };
        let result = processes.in_background(pid, move || attach(&program, pid));
        let result = tokio::time::timeout(WAIT_FOR_EXECUTABLE, result).map(move |result| {
            (pid, result.ok().flatten().unwrap_or_else(|| Err(anyhow!("its executable could not be read in time"))))
        });
        self.processes.insert(pid, ProbedProcess::Attaching);
        self.attaching.push(result.boxed());
    }

    pub fn is_attaching(&self) -> bool {
        !self.attaching.is_empty()
    }

    /// The probe ignores a function's entries until it has the address, which it gets here.
    pub fn poll_attached(&mut self, context: &mut TaskContext) -> Poll<()> {
        let Some((pid, result)) = ready!(self.attaching.poll_next_unpin(context)) else { return Poll::Pending };
        let Some(process @ ProbedProcess::Attaching) = self.processes.get_mut(&pid) else { return Poll::Ready(()) };
        match result {
            Err(error) => *process = ProbedProcess::Failed(format!("{error:#}")),
            Ok(attachment) => {
                // Ends come before starts, so that no call is begun whose end would be missed.
                let mut functions = attachment.functions.iter().rev();
                let entered = functions.try_for_each(|&(address, id)| self.functions.insert(key(pid, address), id, 0));
                let kinds = attachment.sets.iter().flat_map(|set| set.kinds()).copied().collect();
                *process = ProbedProcess::Attached(attachment, Assembler::new(pid).into());
                self.announce(pid, kinds);
                if entered.is_err() {
                    self.detach(pid, "too many processes are probed");
                }
            }
        }
        Poll::Ready(())
    }

    pub fn forget(&mut self, pid: Pid) {
        let Some(ProbedProcess::Attached(attachment, mut assembler)) = self.processes.remove(&pid) else { return };
        attachment.functions.iter().for_each(|(address, _)| drop(self.functions.remove(&key(pid, *address))));
        assembler.finish(now(), &mut self.reports);
        self.read_tallies();
        self.tallies.forget(pid);
        // Closing a link waits for the kernel's readers of it.
        let _ = std::thread::Builder::new().name("detach".into()).spawn(move || drop(attachment.links));
    }

    fn announce(&mut self, pid: Pid, kinds: Vec<WebhookKind>) {
        self.reports.queue.push_back(CallReport { pid, at: now(), step: CallStep::Watching(kinds) });
    }

    fn detach(&mut self, pid: Pid, why: &str) {
        self.forget(pid);
        self.announce(pid, Vec::new());
        self.processes.insert(pid, ProbedProcess::Failed(why.into()));
    }

    /// Ready when a failed call may be waiting. Others wait for the next [`Self::read`].
    pub fn poll_records(&self, context: &mut TaskContext) -> Poll<()> {
        ready!(self.ring_ready.poll_read_ready(context)).iter_mut().for_each(|ready| ready.clear_ready());
        Poll::Ready(())
    }

    /// When [`Self::read`] is next due, whether or not anything comes.
    pub fn deadline(&self) -> Option<Moment> {
        let assemblers = self.processes.values().filter_map(|process| match process {
            ProbedProcess::Attached(_, assembler) => assembler.deadline(),
            _ => None,
        });
        assemblers.chain(self.is_behind.then(Moment::default)).min()
    }

    /// Takes in the probe's records. [`Self::next_report`] then gives what they amount to.
    pub fn read(&mut self) {
        let (began, mut count) = (now(), 0);
        while let Some(entry) = (count < RECORDS_PER_TURN).then(|| Some(record::decode(&self.ring.next()?))).flatten() {
            count += 1;
            let Some(entry) = entry else { continue };
            let pid = entry.pid;
            if let Some(ProbedProcess::Attached(_, assembler)) = self.processes.get_mut(&pid) {
                assembler.take(entry, &mut self.reports);
                if assembler.undecodable_in_a_row >= MOST_UNDECODABLE {
                    self.detach(
                        pid,
                        "the arguments of its functions are not those that this release of hookwatch knows",
                    );
                }
            }
        }
        self.is_behind = count == RECORDS_PER_TURN;
        for process in self.processes.values_mut().filter(|_| !self.is_behind) {
            if let ProbedProcess::Attached(_, assembler) = process {
                assembler.expire(began, &mut self.reports);
            }
        }
    }

    pub fn next_report(&mut self) -> Option<CallReport> {
        self.reports.queue.pop_front()
    }

    /// `lost` is the number of records that have not fitted the ring buffer since the last time.
    pub fn make_up_for_losses(&mut self, lost: u64) {
        if lost > 0 || self.tallies.are_unsettled() {
            self.read_tallies();
        }
        for process in self.processes.values_mut().filter(|_| lost > 0) {
            if let ProbedProcess::Attached(_, assembler) = process {
                assembler.forget_open_calls();
            }
        }
    }

    fn read_tallies(&mut self) {
        let report = |(pid, webhook, tally)| CallReport { pid, at: now(), step: CallStep::Tallied { webhook, tally } };
        self.reports.queue.extend(self.tallies.take().into_iter().map(report));
    }

    /// Whether any process's calls are seen.
    pub fn are_watched(&self) -> bool {
        self.processes.values().any(|process| matches!(process, ProbedProcess::Attached(..)))
    }

    pub fn limits(&self) -> Vec<String> {
        const THEN: &str = "Only connections are reported, and no call is counted";
        let own = self.processes.iter().filter_map(|(pid, process)| match process {
            ProbedProcess::Failed(why) => Some(format!("The calls of process {pid} are not seen, since {why}. {THEN}")),
            ProbedProcess::Attached(attachment, assembler) => attachment.limit(*pid, assembler),
            _ => None,
        });
        self.program
            .as_ref()
            .err()
            .map(|why| format!("Calls are not seen, since {why}. {THEN}"))
            .into_iter()
            .chain(own)
            .collect()
    }
}

impl Attachment {
    /// What is not seen of a process that is probed.
    fn limit(&self, pid: Pid, assembler: &Assembler) -> Option<String> {
        let is_missing = |set: &&FunctionSet| {
            !self.sets.contains(set) || (**set == FunctionSet::Connections && assembler.cannot_read_connections())
        };
        let missing = Vec::from_iter(FunctionSet::VARIANTS.iter().filter(is_missing).map(|set| set.shows()));
        let counted = if self.sets.contains(&FunctionSet::Admission) { "admission" } else { "other" };
        (!missing.is_empty()).then(|| {
            let missing = missing.join("; ");
            format!("Process {pid} is not built as expected, so these are not seen: {missing}. Its {counted} calls are counted")
        })
    }
}

/// Whether an executable has the functions with which an apiserver calls webhooks.
pub fn is_an_apiserver(executable: &File) -> bool {
    functions::find(executable).is_ok()
}

fn key(pid: Pid, address: u64) -> Plain<CodeAddress> {
    Plain(CodeAddress { pid: pid.0.into(), address })
}

fn attach(program: &CallProgram, pid: Pid) -> Result<Attachment> {
    let file = File::open(format!("/proc/{pid}/exe"))
        .map_err(|error| anyhow!("its executable cannot be opened ({error}); that needs CAP_SYS_PTRACE"))?;
    let found = functions::find(&file)?;
    let shift = entry_point(pid).context("its load address cannot be read")?.wrapping_sub(found.entry);
    let offsets: Vec<_> = found.probed.iter().map(|(_, place)| place.file_offset).collect();
    let links = program.attach(&file, &offsets, pid).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied if program.needs_perf_events() => {
            anyhow!("on this kernel uprobes need CAP_SYS_ADMIN")
        }
        _ => anyhow!("the kernel refused the uprobes ({error})"),
    })?;
    let all = found.probed.iter().chain(&found.types);
    let functions = all.map(|(id, place)| (place.address.wrapping_add(shift), *id)).collect();
    Ok(Attachment { links, functions, sets: found.sets })
}

/// Where the kernel has put the executable's entry point.
fn entry_point(pid: Pid) -> Option<u64> {
    let vector = std::fs::read(format!("/proc/{pid}/auxv")).ok()?;
    let mut pairs = vector.as_chunks::<16>().0.iter().map(|pair| bytemuck::cast::<_, [u64; 2]>(*pair));
    pairs.find(|[kind, _]| *kind == libc::AT_ENTRY).map(|[_, address]| address)
}
