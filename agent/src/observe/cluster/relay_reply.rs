//! What the answer to a `pods/proxy` request shows. It may be the pod's, the apiserver's, or a load balancer's.

use serde::Deserialize;

use crate::{
    model::{CallError, ErrorKind, RelayReply, TunnelError},
    observe::{go_errors, webhook_errors},
};

/// What the pod is asked for. No webhook has a handler for it.
pub const PATH: &str = "/hookwatch-check";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    kind: String,
    message: String,
    details: Details,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    kind: String,
}

/// Each apiserver that handled the request has added an `Audit-Id` header. `port` is the pod's.
pub fn interpret(code: u16, audit_ids: usize, body: &[u8], port: u16) -> RelayReply {
    let Some(status) = serde_json::from_slice::<Status>(body).ok().filter(|status| status.kind == "Status") else {
        if audit_ids == 0 && code >= 400 {
            return RelayReply::Inconclusive(format!("something in front of the API answered with HTTP status {code}"));
        }
        return RelayReply::Answered(code);
    };
    // An aggregated API in the pod answers with a Status too.
    if audit_ids > 1 || status.message.contains(&format!("path \"{PATH}\"")) {
        return RelayReply::Answered(code);
    }
    if let Some((name, error)) =
        status.message.split_once("failed calling webhook \"").and_then(|it| it.1.split_once("\": "))
    {
        let error = webhook_errors::of_admission(error, None, None);
        return RelayReply::WebhookFailed { name: name.into(), error };
    }
    if let Some((_, error)) = status.message.split_once("error trying to reach service: ") {
        return failed_dial(go_errors::classify(error), port);
    }
    let (is_about_pods, impossible) = (status.details.kind == "pods", |why: &str| RelayReply::NotPossible(why.into()));
    match code {
        _ if status.message.starts_with("admission webhook ") => impossible("an admission webhook denies pods/proxy"),
        _ if status.message.contains("ValidatingAdmissionPolicy '") => {
            impossible("a ValidatingAdmissionPolicy denies pods/proxy")
        }
        403 if is_about_pods => impossible("these credentials may not get pods/proxy"),
        404 if is_about_pods => impossible("an endpoint's pod does not exist"),
        400 if status.message.contains("address not allowed") => impossible("an endpoint's pod has no address"),
        429 => RelayReply::Inconclusive("the API is overloaded".into()),
        _ => RelayReply::Inconclusive(format!("the API answered a request for pods/proxy with HTTP status {code}")),
    }
}

fn failed_dial(CallError { kind, text }: CallError, port: u16) -> RelayReply {
    match kind {
        ErrorKind::Proxy | ErrorKind::ProxyRefused(_) => {
            RelayReply::NotPossible("the apiserver sends its requests for pods to an HTTPS_PROXY".into())
        }
        // What it dialled is not the pod.
        ErrorKind::Dial { address: Some(to), .. } if to.port() != port => {
            RelayReply::Tunnel(TunnelError::Broken, Some(text))
        }
        ErrorKind::Tunnel(error) => RelayReply::Tunnel(error, Some(text)),
        ErrorKind::Dial { address: Some(_), errno: Some(libc::ECONNREFUSED) } => RelayReply::Refused,
        ErrorKind::Dial { errno: Some(libc::EHOSTUNREACH | libc::ENETUNREACH | libc::EACCES), .. } => {
            RelayReply::Unreachable
        }
        // A connection from an earlier test has stopped answering its pings.
        _ if text.contains("client connection lost") => RelayReply::Silence,
        ErrorKind::HandshakeTimeout => RelayReply::HandshakeTimedOut,
        ErrorKind::DialTimeout => RelayReply::DialTimedOut,
        ErrorKind::NotTls => RelayReply::NotTls,
        ErrorKind::Closed | ErrorKind::Tls(_) | ErrorKind::BadResponse(_) => RelayReply::HungUp,
        _ => RelayReply::Failed(text),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_answer_of_the_pod_shows_that_it_is_reached() {
        let status = |message: &str| json!({"kind": "Status", "message": message}).to_string();
        let dial = |error: &str| status(&format!("error trying to reach service: {error}"));
        let own_failure = r#"Internal error occurred: failed calling webhook "a.b": failed to call webhook: Post "https://a.b.svc:443/SECRET?timeout=3s": EOF"#;
        let by_a_policy =
            r#"pods "a" is forbidden: ValidatingAdmissionPolicy 'p' with binding 'b' denied request: SECRET"#;
        let table = [
            (404, 1, "404 page not found".into(), "Answered(404)"),
            (200, 1, r#"{"ok": true}"#.into(), "Answered(200)"),
            (401, 2, status("Unauthorized"), "Answered(401)"),
            (
                403,
                1,
                status(r#"forbidden: User "system:anonymous" cannot get path "/hookwatch-check""#),
                "Answered(403)",
            ),
            (401, 1, status("Unauthorized"), "Inconclusive"),
            (500, 1, status("etcdserver: request timed out SECRET"), "Inconclusive"),
            (504, 0, "<html>Gateway Timeout</html>".into(), "Inconclusive"),
            (400, 1, status(r#"admission webhook "a.b" denied the request: SECRET"#), "NotPossible"),
            (403, 1, status(by_a_policy), r#"NotPossible("a ValidatingAdmissionPolicy"#),
            (422, 1, status(by_a_policy), r#"NotPossible("a ValidatingAdmissionPolicy"#),
            (500, 1, status(own_failure), r#"WebhookFailed { name: "a.b", error: CallError { kind: Closed"#),
            (503, 1, dial("dial tcp 10.0.0.1:8443: connect: connection refused"), "Refused"),
            (
                503,
                1,
                dial("dial tcp 10.0.0.1:8131: connect: connection refused"),
                r#"Tunnel(Broken, Some("dial tcp 10.0.0.1:8131"#,
            ),
            (503, 1, dial("a new kind of error"), r#"Failed("a new kind of error")"#),
        ];
        for (code, audit_ids, body, start) in table {
            let reply = format!("{:?}", interpret(code, audit_ids, body.as_bytes(), 8443));
            assert!(reply.starts_with(start) && !reply.contains("SECRET"), "{body}: {reply}");
        }
    }
}
