//! What the apiserver's answer to a test request says of the webhooks. Only its message names them.

use serde_json::Value;

use crate::{
    model::{AnswerFault, ErrorKind, OutsideText, TestReply, Webhook, shortened},
    observe::webhook_errors,
};

/// client-go's words for the statuses with which a webhook may answer.
const STATUS_WORDS: [(&str, u64); 4] = [
    ("the server could not find the requested resource", 404),
    ("the server does not allow this method", 405),
    ("the server has asked for the client to provide credentials", 401),
    ("an error on the server (", 500),
];

/// `tested` is the webhook that the request was made for, among `all`.
pub fn interpret(code: u16, body: &[u8], tested: &Webhook, all: &[Webhook]) -> TestReply {
    // A name that is taken is found only after all admission.
    if (200..300).contains(&code) || code == 409 {
        return TestReply::Admitted;
    }
    let status: Value = serde_json::from_slice(body).unwrap_or_default();
    let message = status["message"].as_str().unwrap_or_default();
    let named = |start: &str| message.strip_prefix(start)?.split_once('"');
    if let Some((name, _)) = named("admission webhook \"").filter(|(_, rest)| rest.starts_with(" denied")) {
        return TestReply::DeniedBy(name.into());
    }
    if let Some((name, rest)) = named("Internal error occurred: failed calling webhook \"") {
        let (reason, server) =
            (rest.trim_start_matches(": "), all.iter().find(|it| it.id.name == name).map(|it| &it.server));
        return TestReply::CallFailed(name.into(), webhook_errors::of_admission(reason, status_in(reason), server));
    }
    if let Some((_, reason)) =
        message.split_once("conversion webhook for ").and_then(|(_, rest)| rest.split_once(" failed: "))
    {
        return if tested.id.kind.is_admission() {
            TestReply::Refused("its object could not be converted".into())
        } else {
            TestReply::CallFailed(tested.id.name.clone(), of_conversion(reason, tested))
        };
    }
    match code {
        504 => TestReply::TimedOut,
        500 if ["does not apply", "jsonpatch", "doc is missing", "invalid index"]
            .iter()
            .any(|words| message.contains(words)) =>
        {
            TestReply::PatchDoesNotApply
        }
        401 | 403 if message.contains("User \"") || code == 401 => {
            TestReply::Refused("these credentials may not make such a request".into())
        }
        400 | 422 => TestReply::Invalid,
        _ => TestReply::Refused(format!(
            "the API answers {code}: {}",
            shortened(&OutsideText::from(message).quoted(), 120)
        )),
    }
}

fn status_in(reason: &str) -> Option<u64> {
    let reason = reason.strip_prefix("failed to call webhook: ").unwrap_or(reason);
    STATUS_WORDS.into_iter().find(|(words, _)| reason.starts_with(words)).map(|(_, status)| status)
}

fn of_conversion(reason: &str, webhook: &Webhook) -> crate::model::CallError {
    match status_in(reason) {
        Some(status) => webhook_errors::http_status(status),
        None if reason.starts_with("Post \"") => {
            webhook_errors::of_admission(&format!("failed to call webhook: {reason}"), None, Some(&webhook.server))
        }
        None => webhook_errors::fixed(
            ErrorKind::UnusableAnswer(AnswerFault::Conversion),
            "the webhook refused, or its response is not a valid conversion",
        ),
    }
}
