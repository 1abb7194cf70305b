//! Causes at the webhook: the network has done its part.

use std::fmt::Display;

use super::{Definition, Rule, Trigger, Verdict};
use crate::{
    diagnose::lookup::{Contact, Failure, Path},
    model::{Cause, Command, Evidence, Hop, Symptom, fix},
};

pub const REFUSED: Definition = Definition {
    hop: Some(Hop::Backend),
    rule: Rule::Failure(refused, Trigger::Nothing),
    meaning: "The backend answered the SYN with a reset: nothing listens on that port.",
    confirm: "In the pod, `ss -ltn` does not list the port, or lists it on 127.0.0.1 only.",
    fix: "Start the webhook, or make the Service's `targetPort` the port that it listens on. A readiness probe on that port keeps \
          a pod that is not listening out of the Service.",
};

fn refused(failure: &Failure, path: &Path) -> Option<Verdict> {
    if failure.symptom != Symptom::SynReset {
        return None;
    }
    // The reset removes the conntrack entry, so only the cgroup hooks can tell the backend.
    let behind_service = path.is_untranslated();
    let ready: Vec<_> = path.target.iter().filter(|_| behind_service).flat_map(|target| target.ready()).collect();
    let who = match ready[..] {
        [only] => format!("{only}, the only endpoint of {},", path.asked),
        _ if behind_service => format!("A backend of {}", path.asked),
        _ => path.far_end().to_string(),
    };
    let verdict = not_listening(who);
    Some(if ready.is_empty() { verdict } else { verdict.with(Evidence::Endpoints { ready }) })
}

pub fn not_listening(who: impl Display) -> Verdict {
    let fix = "Check that the webhook is running, and that it listens on the Service's targetPort on all addresses";
    Verdict::new(Cause::Refused, format!("{who} refused the connection: nothing listens on its port"), fix)
        .with(Evidence::Error { errno: libc::ECONNREFUSED, text: "Connection refused".into() })
}

pub const TLS_STALLED: Definition = Definition {
    hop: Some(Hop::Tls),
    rule: Rule::Failure(tls_stalled, Trigger::Nothing),
    meaning: "The TCP connection is up and the backend's kernel has acknowledged the TLS hello, but no program answers it. The \
              webhook is frozen, starved of CPU, not accepting, or not speaking TLS on that port.",
    confirm: "In the pod, `ss -ltn` shows a Recv-Q above 0. `openssl s_client -connect BACKEND` hangs too.",
    fix: "Restart the webhook, look at its CPU limit and at any sidecar in front of it, and check the Service's `targetPort`.",
};

fn tls_stalled(failure: &Failure, path: &Path) -> Option<Verdict> {
    (failure.symptom == Symptom::HelloUnanswered).then(|| hello_unanswered(path.far_end()))
}

pub fn hello_unanswered(who: impl Display) -> Verdict {
    let summary = format!("{who} accepted the connection and received the TLS hello, and does not answer it");
    let fix = "Check whether the webhook is frozen or CPU-throttled, and that this port is its TLS port";
    Verdict::new(Cause::TlsStalled, summary, fix)
}

pub const SLOW_RESPONSE: Definition = Definition {
    hop: Some(Hop::Answer),
    rule: Rule::Failure(slow_response, Trigger::Nothing),
    meaning: "The request was delivered and acknowledged, or the webhook has stopped reading it, and no answer has come. The \
              summary says that the network is fine only if the backend was still acknowledging at the time.",
    confirm: "Read the webhook's log and its CPU throttling. `apiserver_admission_webhook_admission_duration_seconds` rises too.",
    fix: "Find what the webhook waits for, often the API or a registry. Give it more CPU or replicas, and narrow its rules. If it \
          is meant to be this slow, raise `--response-stall`.",
};

pub const LOOK_AT_THE_WEBHOOK: &str = "Look at the webhook's log, its CPU limit and whatever it calls";

const GAVE_UP: &str = "received the request, and the apiserver gave up waiting for the answer";

pub fn given_up(who: impl Display) -> Verdict {
    Verdict::new(Cause::SlowResponse, format!("{who} {GAVE_UP}"), LOOK_AT_THE_WEBHOOK)
}

fn slow_response(failure: &Failure, path: &Path) -> Option<Verdict> {
    let far = path.far_end();
    let seen = match failure.symptom {
        Symptom::Unanswered => format!("{far} has received the whole request and has not answered"),
        Symptom::NotReading => format!("{far} has stopped reading the request"),
        Symptom::GivenUp => format!("{far} {GAVE_UP}"),
        _ => return None,
    };
    let fix = LOOK_AT_THE_WEBHOOK;
    Some(match failure.contact {
        Contact::Heard(ago) => {
            Verdict::new(Cause::SlowResponse, format!("{seen}: the network is fine and the webhook is slow"), fix)
                .with(Evidence::Heard { ago_ms: ago.as_millis() as u64 })
        }
        _ => {
            Verdict::new(Cause::SlowResponse, seen, format!("{fix}. Nothing shows yet whether the network still works"))
        }
    })
}

pub const RESET: Definition = Definition {
    hop: Some(Hop::Answer),
    rule: Rule::Failure(reset, Trigger::Nothing),
    meaning: "The peer closed or reset the connection while a call was outstanding. The webhook crashed, was killed, or stopped \
              without draining. The apiserver reports `EOF` or `connection reset by peer`.",
    confirm: "`kubectl describe pod` shows a restart or `OOMKilled`; `kubectl logs --previous` shows a panic.",
    fix: "Fix the crash or raise the memory limit. On SIGTERM, keep serving until the pod has left the Service, then finish the \
          calls in hand.",
};

fn reset(failure: &Failure, path: &Path) -> Option<Verdict> {
    let how = match failure.symptom {
        Symptom::PeerClosed => "closed",
        Symptom::PeerReset => "reset",
        _ => return None,
    };
    Some(ended_early(path.far_end(), how))
}

pub fn ended_early(who: impl Display, how: &str) -> Verdict {
    let logs = Command::kubectl("logs --previous");
    let fix = fix!["See whether the webhook crashed, panicked or was killed: ", logs, ", and the pod's last state"];
    Verdict::new(Cause::Reset, format!("{who} {how} the connection with a call outstanding"), fix)
}
