//! What flows tell the accounting, and where a failed call finds its cause.

use std::{fmt, net::SocketAddr, sync::Arc};

use crate::diagnose::watch::known::Known;
use crate::model::{Cause, Closer, Diagnosis, Event, FlowKey, Moment, Pid, Recovery, Symptom, Timing};

#[derive(Debug)]
pub enum FlowNews {
    Answered(Moment),
    /// A dial was cancelled early. It has not failed, and is only counted.
    Abandoned,
    Stalled(FlowFault),
    /// A stall is over, or a flow has failed with none.
    Ended(FlowFault, Ending),
}

/// A stall or a failure.
#[derive(Clone, Debug)]
pub struct FlowFault {
    pub pid: Pid,
    /// `None` for a call that stands in for a flow.
    pub key: Option<FlowKey>,
    pub asked: SocketAddr,
    /// The flow's number.
    pub flow: u64,
    pub source: Option<SocketAddr>,
    pub symptom: Symptom,
    /// Nothing had been received on the connection.
    pub in_handshake: bool,
    pub since: Moment,
    /// When the flow was last reported on.
    pub seen: Moment,
    /// `None` while it lasts.
    pub until: Option<Moment>,
    /// Flows that fail alike share one, since thousands may at once.
    pub diagnosis: Arc<Diagnosis>,
}

impl FlowFault {
    /// With this flow's own number, source and times.
    pub fn own_diagnosis(&self) -> Diagnosis {
        let mut diagnosis = Diagnosis::clone(&self.diagnosis);
        diagnosis.timing =
            Some(Timing { flow: Some(self.flow), elapsed_ms: self.seen.since(self.since).as_millis() as u64 });
        diagnosis.subject.ends.src = self.source;
        diagnosis
    }

    /// `cause` is that of the stall's own event, which a recovery repeats.
    pub fn end_event(&self, ending: Ending, cause: Cause, known: &Known) -> Event {
        let (mut diagnosis, seconds) = (self.own_diagnosis(), self.seen.since(self.since).as_secs_f64());
        if matches!(ending, Ending::Recovered | Ending::GivenUp(GivenUp::Cancelled)) {
            diagnosis.subject.names.impact = None;
        }
        match ending {
            Ending::Error => Event::FlowFailed(known.finding(diagnosis)),
            Ending::GivenUp(how) => {
                let summary = format!("After {seconds:.1} s, {how}. {}", diagnosis.summary);
                Event::FlowFailed(known.finding(Diagnosis { summary, ..diagnosis }))
            }
            Ending::Recovered => {
                let Diagnosis { timing, subject, .. } = diagnosis;
                let to = subject.ends.backend.unwrap_or(self.asked);
                let summary = format!("The connection to {to} moved again after {seconds:.1} s");
                Event::FlowRecovered(Recovery { cause, timing, subject, summary })
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Recovered,
    /// The flow got an error of its own, which its diagnosis describes.
    Error,
    GivenUp(GivenUp),
}

/// How a stall ended without the flow moving again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GivenUp {
    Dial,
    /// This is no failure.
    Cancelled,
    Closed(Closer),
    ProcessEnded,
    NotReported,
}

impl fmt::Display for GivenUp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Cancelled => "the caller hung up, which is no failure of the webhook",
            Self::Dial => "the dial was given up",
            Self::Closed(Closer::Process) => "the call was given up",
            Self::Closed(Closer::Exit) | Self::ProcessEnded => "its process ended",
            Self::Closed(Closer::PeerFin | Closer::PeerReset) => "the peer closed the connection",
            Self::Closed(Closer::Timeout) => "the kernel timed the connection out",
            Self::NotReported => "its end was not reported",
        })
    }
}
