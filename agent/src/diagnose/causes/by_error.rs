//! What the apiserver's own error shows, with nothing else to go by. Failed calls, refused `pods/proxy`
//! requests and unavailable APIs all share this table.

use super::{Verdict, configuration, egress, endpoints, webhook};
use crate::model::{CallError, Egress, ErrorKind, TunnelError, WebhookAddress};

/// `who` is the server, with its pod if that is known. `None` for an error that does not say enough.
pub fn verdict(error: &CallError, server: Option<&WebhookAddress>, who: &str, way_out: Egress) -> Option<Verdict> {
    let host = || server.map_or(who.to_owned(), WebhookAddress::host);
    Some(match error.kind {
        ErrorKind::Certificate(ref fault) => configuration::certificate_invalid(who, &host(), fault),
        ErrorKind::NotTls => webhook::not_tls(who),
        ErrorKind::Tls => webhook::tls_failed(who, None),
        ErrorKind::BadResponse(status) => webhook::bad_response(who, status, &error.text),
        ErrorKind::Closed => webhook::ended_early(who, "closed"),
        ErrorKind::Dns => configuration::name_unresolved(&host()),
        ErrorKind::ServiceMissing => configuration::service_lacking(server?, "does not exist, or lacks that port"),
        ErrorKind::NoEndpoints => endpoints::service_empty(server?.service()?),
        ErrorKind::ServiceUnusable => configuration::service_unusable(who),
        ErrorKind::Tunnel(error) => egress::by_error(way_out, who, error),
        ErrorKind::Dial { errno: Some(libc::ECONNREFUSED), .. } => webhook::not_listening(who),
        // A gRPC tunnel passes on the errors of its far end's dial.
        ErrorKind::Dial { .. } if way_out.is_indirect() => {
            egress::backend_unreachable(way_out, who).quoting(Some(&error.text))
        }
        ErrorKind::DialTimeout if way_out.is_indirect() => egress::by_error(way_out, who, TunnelError::PodSilent),
        ErrorKind::HandshakeTimeout if !way_out.is_indirect() => webhook::hello_unanswered(who),
        ErrorKind::Dial { .. }
        | ErrorKind::DialTimeout
        | ErrorKind::HandshakeTimeout
        | ErrorKind::Timeout
        | ErrorKind::Proxy
        | ErrorKind::ProxyRefused(_)
        | ErrorKind::ApiUnavailable
        | ErrorKind::Other => return None,
    })
}
