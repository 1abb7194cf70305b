//! Causes at the webhook: the network has done its part.

use super::{Case, Page, Verdict};
use crate::model::{Cause, Evidence, Hop, Symptom};

pub const REFUSED: Page = Page {
    hop: Some(Hop::Backend),
    meaning: "The backend answered the SYN with a reset: nothing listens on that port.",
    confirm: "In the pod, `ss -ltn` does not list the port, or lists it on 127.0.0.1 only.",
    fix: "Start the webhook, or make the Service's `targetPort` the port that it listens on. A readiness probe on that port keeps \
          a pod that is not listening out of the Service.",
};

pub fn refused(case: &Case) -> Option<Verdict> {
    if case.symptom != Symptom::SynReset {
        return None;
    }
    // The reset removes the conntrack entry, so the backend is seldom known.
    let behind_service = case.backend().is_none() && case.routing.is_some();
    let ready: Vec<_> = case.target.iter().filter(|_| behind_service).flat_map(|target| target.ready()).collect();
    let who = match ready[..] {
        [only] => format!("{only}, the only endpoint of {},", case.asked),
        _ if behind_service => format!("A backend of {}", case.asked),
        _ => case.far_end().to_string(),
    };
    let fix = "Check that the webhook is running, and that it listens on the Service's targetPort on all addresses";
    let verdict =
        Verdict::new(Cause::Refused, format!("{who} refused the connection: nothing listens on its port"), fix)
            .with(Evidence::Error { errno: libc::ECONNREFUSED, text: "Connection refused".into() });
    Some(if ready.is_empty() { verdict } else { verdict.with(Evidence::Endpoints { ready }) })
}

pub const TLS_STALLED: Page = Page {
    hop: Some(Hop::Tls),
    meaning: "The TCP connection is up and the backend's kernel has acknowledged the TLS hello, but no program answers it. The \
              webhook is frozen, starved of CPU, not accepting, or not speaking TLS on that port.",
    confirm: "In the pod, `ss -ltn` shows a Recv-Q above 0. `openssl s_client -connect BACKEND` hangs too.",
    fix: "Restart the webhook, look at its CPU limit and at any sidecar in front of it, and check the Service's `targetPort`.",
};

pub fn tls_stalled(case: &Case) -> Option<Verdict> {
    (case.symptom == Symptom::HelloUnanswered).then(|| {
        let summary =
            format!("{} accepted the connection and received the TLS hello, and does not answer it", case.far_end());
        Verdict::new(
            Cause::TlsStalled,
            summary,
            "Check whether the webhook is frozen or CPU-throttled, and that this port is its TLS port",
        )
    })
}

pub const SLOW_RESPONSE: Page = Page {
    hop: Some(Hop::Answer),
    meaning: "The request was delivered and acknowledged, or the webhook has stopped reading it. The network is fine; the \
              webhook is slow.",
    confirm: "Read the webhook's log and its CPU throttling. `apiserver_admission_webhook_admission_duration_seconds` rises too.",
    fix: "Find what the webhook waits for, often the API or a registry. Give it more CPU or replicas, and narrow its rules. If it \
          is meant to be this slow, raise `--response-stall`.",
};

pub fn slow_response(case: &Case) -> Option<Verdict> {
    let far = case.far_end();
    let seen = match case.symptom {
        Symptom::Unanswered => format!("{far} has received the whole request and has not answered"),
        Symptom::NotReading => format!("{far} has stopped reading the request"),
        Symptom::GivenUp => format!("{far} received the request, and the apiserver gave up waiting for the answer"),
        _ => return None,
    };
    Some(Verdict::new(
        Cause::SlowResponse,
        format!("{seen}: the network is fine and the webhook is slow"),
        "Look at the webhook's log, its CPU limit and whatever it calls",
    ))
}

pub const RESET: Page = Page {
    hop: Some(Hop::Answer),
    meaning: "The peer closed or reset the connection while a call was outstanding. The webhook crashed, was killed, or stopped \
              without draining. The apiserver reports `EOF` or `connection reset by peer`.",
    confirm: "`kubectl describe pod` shows a restart or `OOMKilled`; `kubectl logs --previous` shows a panic.",
    fix: "Fix the crash or raise the memory limit. On SIGTERM, keep serving until the pod has left the Service, then finish the \
          calls in hand.",
};

pub fn reset(case: &Case) -> Option<Verdict> {
    let how = match case.symptom {
        Symptom::PeerClosed => "closed",
        Symptom::PeerReset => "reset",
        _ => return None,
    };
    let summary = format!("{} {how} the connection with a call outstanding", case.far_end());
    Some(Verdict::new(
        Cause::Reset,
        summary,
        "See whether the webhook crashed or was killed: `kubectl logs --previous`, and the pod's last state",
    ))
}
