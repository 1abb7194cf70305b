//! Handshakes and certificates that fail. Each kind of webhook has its own settings to mend.

use std::fmt::Display;

use super::{Definition, Rule, Verdict};
use crate::model::{
    Cause, CertificateFault, CertificateProblem, DefinedIn, Evidence, Hop, TlsFault, WallTime, WebhookAddress,
    WebhookKind,
};

/// Where the apiserver is told which CA to trust.
fn trust_setting(kind: WebhookKind) -> String {
    match kind.traits().defined_in {
        DefinedIn::Objects { .. } => "the caBundle".into(),
        DefinedIn::File { .. } => format!("the certificate-authority of the {kind} webhook's kubeconfig"),
    }
}

pub const CERTIFICATE_INVALID: Definition = Definition {
    hop: Some(Hop::Tls),
    rule: Rule::Reported,
    meaning: "The webhook's certificate or its CA has expired, or it is not for the name that the apiserver asks for, or not signed by the \
              `caBundle`. `run` learns this from a failed call, and `check` from a handshake of its own.",
    confirm: "`openssl s_client -connect BACKEND -servername NAME.NAMESPACE.svc -CAfile BUNDLE -verify_hostname NAME.NAMESPACE.svc`.",
    fix: "Issue a certificate with `NAME.NAMESPACE.svc` among its subject alternative names, restart the webhook so that it \
          loads it, and put its authority in the `caBundle`.",
};

pub fn certificate_invalid(who: impl Display, host: &str, kind: WebhookKind, fault: &CertificateFault) -> Verdict {
    use CertificateFault::*;
    let trusted = trust_setting(kind);
    let check_the_clocks = || "Check the clocks of this host and of the issuer".to_owned();
    let renew = "Renew it, and restart the webhook so that it loads the new one. If the webhook issues its own, delete the Secret that holds it first";
    let (what, mut fix) = match fault {
        Expired => ("has expired".into(), renew.into()),
        LeafOrIntermediateExpired => (
            "has expired, or an intermediate CA that it comes with has".into(),
            format!("{renew}. `hookwatch check` says which of the two it is"),
        ),
        NotYetValid => ("is not valid yet".into(), check_the_clocks()),
        AuthorityExpired { in_bundle: true } => (
            format!("is signed by a CA in {trusted}, and that CA has expired"),
            format!(
                "Renew the CA and put it in {trusted}. If its key changes, issue the webhook's certificate again too"
            ),
        ),
        AuthorityExpired { in_bundle: false } => (
            "comes with an intermediate CA that has expired".into(),
            "Renew the intermediate CA, and restart the webhook so that it serves the new chain".into(),
        ),
        AuthorityNotYetValid => ("is signed by a CA that is not valid yet".into(), check_the_clocks()),
        ChainOutOfDate { is_early: false } => (
            "has expired, or the CA that signed it has".into(),
            format!(
                "Run `hookwatch check` to see which. Renew the certificate and restart the webhook, or renew the CA and update {trusted}"
            ),
        ),
        ChainOutOfDate { is_early: true } => {
            ("is not valid yet, or the CA that signed it is not".into(), check_the_clocks())
        }
        WrongName => (
            format!("is not valid for the name {host}"),
            format!("Issue it with {host} among its subject alternative names"),
        ),
        WrongAuthority => (
            format!("is not signed by an authority in {trusted}"),
            format!("Put the issuing authority in {trusted}, or restart the webhook if it serves an old certificate"),
        ),
        NoBundle => (
            format!("is not signed by a public CA, and {trusted} is empty"),
            format!(
                "Put the issuing authority in {trusted}. If cert-manager's cainjector or a job is to fill that in, see why it has not"
            ),
        ),
        BadBundle => (
            format!("cannot be checked: {trusted} holds no certificate"),
            format!("Set {trusted} to the authority's PEM certificate, in base64"),
        ),
        Other(why) => (
            format!("is not accepted: {why}"),
            format!("Issue a certificate for {host} without that fault, and restart the webhook so that it loads it"),
        ),
    };
    if kind.is_in_a_file()
        && matches!(fault, WrongAuthority | NoBundle | BadBundle | AuthorityExpired { in_bundle: true })
    {
        fix += ". The apiserver reads that file at its start, so restart it";
    }
    let problem = match fault {
        Expired | LeafOrIntermediateExpired | AuthorityExpired { .. } | ChainOutOfDate { is_early: false } => {
            CertificateProblem::Expired
        }
        WrongName => CertificateProblem::WrongName,
        WrongAuthority => CertificateProblem::WrongAuthority,
        NoBundle | BadBundle => CertificateProblem::NoBundle,
        NotYetValid | AuthorityNotYetValid | ChainOutOfDate { is_early: true } | Other(_) => CertificateProblem::Other,
    };
    Verdict::new(Cause::CertificateInvalid, format!("The certificate of {who} {what}"), fix)
        .with(Evidence::CertificateProblem { problem })
        .with(matches!(fault, WrongName | WrongAuthority).then_some(Evidence::ForeignCertificate))
}

pub const NOT_TLS: Definition = Definition {
    hop: Some(Hop::Tls),
    rule: Rule::Reported,
    meaning: "The port answers, but not in TLS. The apiserver calls webhooks only over HTTPS. Often the Service's `targetPort` is \
              the pod's metrics or health port.",
    confirm: "`curl http://BACKEND/` gets an answer, and `openssl s_client -connect BACKEND` does not.",
    fix: "Make the Service's `targetPort` the webhook's TLS port, or give the webhook a certificate and have it serve TLS.",
};

pub fn not_tls(who: impl Display, server: Option<&WebhookAddress>) -> Verdict {
    let fix = match server {
        Some(WebhookAddress::Url { .. }) => "Put the webhook's TLS port in its URL, or have the webhook serve TLS",
        _ => "Make the Service's targetPort the webhook's TLS port, or have the webhook serve TLS",
    };
    Verdict::new(Cause::NotTls, format!("{who} answers, but not in TLS"), fix)
}

pub const TLS_FAILED: Definition = Definition {
    hop: Some(Hop::Tls),
    rule: Rule::Reported,
    meaning: "The TLS handshake fails, and not over the server's certificate. The server demands a client certificate, shares no \
              version or cipher with the apiserver, or hangs up: a service mesh's sidecar does that to a client outside the mesh.",
    confirm: "`openssl s_client -connect BACKEND -servername NAME.NAMESPACE.svc` shows the alert, or the close.",
    fix: "Exempt the webhook's port from the mesh's mutual TLS. Or stop demanding a client certificate, or give the apiserver one \
          with `--admission-control-config-file`.",
};

pub fn tls_failed(who: impl Display, kind: WebhookKind, fault: &TlsFault) -> Verdict {
    let look =
        "See whether it, or a sidecar in front of it, demands a client certificate, and which TLS versions it accepts";
    let (how, fix) = match fault {
        TlsFault::Other(why) => (why.as_str(), look),
        TlsFault::HungUp => ("the server hangs up", look),
        TlsFault::WantsClientCertificate => ("the server demands a client certificate", client_certificate_fix(kind)),
        TlsFault::RefusesClientCertificate => (
            "the server refuses the apiserver's client certificate",
            "Have the server trust the CA of that client certificate, and check that the certificate has not expired",
        ),
        TlsFault::NoCommonVersion => {
            ("the server shares no TLS version with the apiserver", "Have the server accept TLS 1.2 or 1.3")
        }
        TlsFault::NoCommonCipher => (
            "the server shares no cipher with the apiserver, or it demands a client certificate",
            "Allow ECDHE with AES-GCM on the server, for its kind of key. If `openssl s_client -connect ADDRESS` lists acceptable client CAs, it is the client certificate",
        ),
        TlsFault::InternalError => (
            "the server reports an internal error, as it does when it has no certificate to show",
            "Read the webhook's log, and check that its certificate has been issued and mounted",
        ),
        TlsFault::UnknownName => (
            "the server has no certificate for the name that is asked for",
            "Check that its certificate has been issued and mounted, and that any proxy in front of it serves that name",
        ),
        TlsFault::NoCommonProtocol => (
            "the server offers no HTTP version that the apiserver speaks",
            "Have the server offer http/1.1 as well as h2",
        ),
    };
    Verdict::new(Cause::TlsFailed, format!("The TLS handshake with {who} fails: {how}"), fix)
}

fn client_certificate_fix(kind: WebhookKind) -> &'static str {
    match kind {
        WebhookKind::Validating | WebhookKind::Mutating => {
            "Stop demanding one on this port, or give the apiserver one with --admission-control-config-file"
        }
        WebhookKind::Conversion => "Stop demanding one on this port: the apiserver cannot be given one for conversions",
        WebhookKind::Aggregated => {
            "Give the apiserver one with --proxy-client-cert-file, and have the server trust the CA in --requestheader-client-ca-file"
        }
        WebhookKind::Authentication | WebhookKind::Authorization | WebhookKind::Audit => {
            "Stop demanding one, or put a client-certificate and a client-key in the user of that webhook's kubeconfig, and restart the apiserver"
        }
    }
}

pub fn bundle_is_not_base64(webhook: &str) -> Verdict {
    let summary = format!("The caBundle of {webhook} is not base64, so the API would refuse it");
    Verdict::new(
        Cause::CertificateInvalid,
        summary,
        "Put the CA there in base64, or leave the caBundle out for an injector to fill in",
    )
}

pub fn bundle_has_expired(webhook: &str, time: WallTime) -> Verdict {
    let summary = format!("Each CA in the caBundle of {webhook} has expired, the last at {}", time.short());
    Verdict::new(
        Cause::CertificateInvalid,
        summary,
        "Renew the CA and put it in the caBundle. If its key changes, issue the webhook's certificate again too",
    )
}
