//! Answers that arrive, and that are of no use to the apiserver.

use std::fmt::Display;

use super::{Definition, Rule, Verdict};
use crate::model::{AnswerFault, Cause, Evidence, Hop, WebhookKind};

pub const BAD_RESPONSE: Definition = Definition {
    hop: Some(Hop::Answer),
    rule: Rule::Reported,
    meaning: "The webhook answers with an HTTP error, with something that is not the review that was asked for, or with a patch that does not apply. The network and \
              TLS work. hookwatch never prints the answer, which may hold a Secret.",
    confirm: "The apiserver's log has the whole message: look for `Failed calling webhook`.",
    fix: "For 404, correct the `path` in the `clientConfig`. For 5xx, read the webhook's log. Otherwise have it answer with the \
          request's `apiVersion`, `kind` and `uid`.",
};

/// `error` is the apiserver's reason, which says what is wrong with an answer whose status is not.
pub fn bad_response(who: impl Display, kind: WebhookKind, status: Option<u16>, error: &str) -> Verdict {
    let fix = match status {
        Some(404 | 405) if kind.is_in_a_file() => {
            "Correct the path of the server in the webhook's kubeconfig, and restart the apiserver"
        }
        Some(404 | 405) => {
            "Correct the path in the webhook's clientConfig. If the webhook was upgraded or removed, its configuration may be older than it"
        }
        Some(401 | 403) => {
            "The webhook, or a proxy or sidecar in front of it, refuses the apiserver's credentials: let the apiserver in there"
        }
        Some(413) => "Raise the limit on a request's size, in the webhook or in the proxy in front of it",
        Some(_) => "Read the webhook's log, and that of any proxy in front of it",
        None => {
            "Read the webhook's log. Its answer must be JSON with the request's apiVersion, kind and uid, and any patch in base64"
        }
    };
    let what = status.map_or_else(
        || format!("something that is not a valid review ({error})"),
        |status| format!("HTTP status {status}"),
    );
    Verdict::new(Cause::BadResponse, format!("{who} answers with {what}"), fix)
        .with(status.map(|status| Evidence::HttpStatus { status }))
}

pub fn unusable(who: impl Display, fault: AnswerFault) -> Verdict {
    let (what, fix) = match fault {
        AnswerFault::PatchDoesNotApply => (
            "a patch that does not apply to the object, or that makes an invalid one",
            "Correct the webhook's JSON patch. Often it adds to a map or a list that the object lacks, such as its annotations. The rejected request's own error says which path",
        ),
        AnswerFault::PatchUndecodable => (
            "a patch that is not a JSON patch",
            "Have the webhook send its patch as a JSON list of operations, in base64, with the patchType JSONPatch",
        ),
        AnswerFault::PatchWithoutItsType => (
            "only one of a patch and its patchType",
            "Have the webhook set `patchType: JSONPatch` whenever it sends a patch, and only then",
        ),
        AnswerFault::PatchFromValidating => (
            "a patch, which a validating webhook may not send",
            "Register it as a mutating webhook, or have it send no patch and no patchType",
        ),
        AnswerFault::WrongUid => {
            ("a review that lacks the request's uid", "Have the webhook copy request.uid to response.uid")
        }
        AnswerFault::WrongVersion => (
            "a review whose apiVersion and kind are missing, or not those of the request",
            "Have the webhook answer with the request's apiVersion and kind, or list only the version that it speaks in admissionReviewVersions",
        ),
        AnswerFault::NoResponse => {
            ("a review that has no response", "Have the webhook put uid and allowed under `response`")
        }
        AnswerFault::Conversion => (
            "a refusal to convert, or a conversion that is not valid",
            "Read the webhook's log, or the error of the request that failed: that has the kind and the webhook's own reason. It must answer with the request's uid, the status Success, and each object in order at the version asked for",
        ),
    };
    Verdict::new(Cause::BadResponse, format!("{who} answers with {what}"), fix).with(Evidence::Answer { fault })
}
