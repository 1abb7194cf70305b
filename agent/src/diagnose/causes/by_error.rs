//! What the apiserver's own error shows, with nothing else to go by. Failed calls, refused `pods/proxy`
//! requests and unavailable APIs all share this table.

use super::{Verdict, answer, configuration, egress, endpoints, tls, webhook};
use crate::model::{
    CallError, CertificateFault, Egress, ErrorKind, Trust, TunnelError, WallTime, Webhook, WebhookAddress, WebhookKind,
};

/// `who` is the server, with its pod if that is known. `None` for an error that does not say enough.
pub fn verdict(
    error: &CallError,
    kind: WebhookKind,
    server: Option<&WebhookAddress>,
    who: &str,
    egress: Egress,
) -> Option<Verdict> {
    let host = || server.map_or(who.to_owned(), WebhookAddress::host);
    Some(match error.kind {
        // Go's error has the names or the dates that the certificate has.
        ErrorKind::Certificate(ref fault) => {
            tls::certificate_invalid(who, &host(), kind, fault).quoting(names_or_dates(&error.text))
        }
        ErrorKind::NotTls => tls::not_tls(who, server),
        ErrorKind::Tls(ref fault) => tls::tls_failed(who, kind, fault),
        ErrorKind::BadResponse(status) => answer::bad_response(who, kind, status, &error.text),
        ErrorKind::UnusableAnswer(fault) => answer::unusable(who, fault),
        ErrorKind::Closed => webhook::ended_early(who, "closed"),
        ErrorKind::Dns => configuration::name_unresolved(&host()),
        ErrorKind::ServiceMissing => configuration::service_lacking(server?, "does not exist, or lacks that port"),
        ErrorKind::NoEndpoints => endpoints::service_empty(server?.service()?),
        ErrorKind::ServiceUnusable => configuration::service_unusable(who),
        ErrorKind::Tunnel(error) => egress::by_error(egress, who, error),
        ErrorKind::Dial { errno: Some(libc::ECONNREFUSED), .. } => webhook::not_listening(who),
        // A gRPC tunnel passes on the errors of its far end's dial.
        ErrorKind::Dial { .. } if egress.is_indirect() => {
            egress::backend_unreachable(egress, who).quoting(Some(&error.text))
        }
        ErrorKind::DialTimeout if egress.is_indirect() => egress::by_error(egress, who, TunnelError::PodSilent),
        ErrorKind::HandshakeTimeout if !egress.is_indirect() => webhook::hello_unanswered(who),
        ErrorKind::Dial { .. }
        | ErrorKind::DialTimeout
        | ErrorKind::HandshakeTimeout
        | ErrorKind::Deadline
        | ErrorKind::Timeout
        | ErrorKind::Proxy
        | ErrorKind::ProxyRefused(_)
        | ErrorKind::ApiUnavailable
        | ErrorKind::Other => return None,
    })
}

fn names_or_dates(error: &str) -> Option<&str> {
    ["certificate is valid for ", "current time "].into_iter().find_map(|start| Some(&error[error.find(start)?..]))
}

/// Go's error does not say which certificate has expired, nor that no CA is configured. The webhook's own settings do.
pub fn made_exact(error: &CallError, webhook: &Webhook, now: WallTime) -> CallError {
    let expired = webhook.authorities.iter().filter(|authority| authority.not_after < now).count();
    let fault = match error.kind {
        ErrorKind::Certificate(CertificateFault::ChainOutOfDate { is_early: false }) => match expired {
            _ if webhook.authorities.is_empty() => return error.clone(),
            0 => CertificateFault::LeafOrIntermediateExpired,
            all if all == webhook.authorities.len() => CertificateFault::AuthorityExpired { in_bundle: true },
            _ => return error.clone(),
        },
        ErrorKind::Certificate(CertificateFault::WrongAuthority) if webhook.trust == Trust::System => {
            CertificateFault::NoBundle
        }
        _ => return error.clone(),
    };
    CallError { kind: ErrorKind::Certificate(fault), text: error.text.clone() }
}
