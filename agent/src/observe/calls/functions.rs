//! The apiserver's functions that are probed, and the Go types that the probe tells apart.

use std::{collections::BTreeMap, fs::File};

use anyhow::{Result, ensure};
use hookwatch_common::{function::*, go_type};
use strum::VariantArray;

use super::executable::{self, CodePlace, WantedSymbol};
use crate::model::WebhookKind;

/// Functions that are of use only together. A set that lacks one is left out, and the others stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum FunctionSet {
    Admission,
    Conversion,
    Aggregated,
    Authentication,
    Authorization,
    Audit,
    /// These tie each call to its connection.
    Connections,
    Http2Connections,
    /// These show how far a dial got in an egress selector's tunnel.
    Tunnels,
}

impl FunctionSet {
    pub fn kinds(self) -> &'static [WebhookKind] {
        match self {
            Self::Admission => &[WebhookKind::Validating, WebhookKind::Mutating],
            Self::Conversion => &[WebhookKind::Conversion],
            Self::Aggregated => &[WebhookKind::Aggregated],
            Self::Authentication => &[WebhookKind::Authentication],
            Self::Authorization => &[WebhookKind::Authorization],
            Self::Audit => &[WebhookKind::Audit],
            Self::Connections | Self::Http2Connections | Self::Tunnels => &[],
        }
    }

    /// What is not seen without it, as `status` lists it.
    pub fn shows(self) -> &'static str {
        match self {
            Self::Admission => "admission calls",
            Self::Conversion => "conversion calls (those of Kubernetes 1.28 and later are seen)",
            Self::Aggregated => "calls to aggregated APIs",
            Self::Authentication => "authentication calls",
            Self::Authorization => "authorization calls",
            Self::Audit => "audit calls",
            Self::Connections => "the connection and the pod of each call",
            Self::Http2Connections => "the connection and the pod of each HTTP/2 call",
            Self::Tunnels => "how far a dial gets in a tunnel",
        }
    }
}

struct GoFunction {
    id: u8,
    /// Those that need it.
    sets: &'static [FunctionSet],
    wanted: WantedSymbol<'static>,
}

const fn function(id: u8, sets: &'static [FunctionSet], name: &'static str) -> GoFunction {
    GoFunction { id, sets, wanted: WantedSymbol::Function(name) }
}

/// Where an HTTP/2 request is sent. An executable may hold both implementations and use either, so both are probed.
/// Each has its names here, newest first.
const HTTP2_ROUND_TRIPS: [&[&str]; 2] = [
    // The older name is now that of a wrapper, which is compiled into its callers, and so is seldom entered.
    &["golang.org/x/net/http2.(*ClientConn).roundTrip", "golang.org/x/net/http2.(*ClientConn).RoundTrip"],
    // From Go 1.27.
    &["net/http/internal/http2.(*ClientConn).roundTrip"],
];

/// Starts come before ends, since the probe learns of them in the opposite order.
#[rustfmt::skip]
const FUNCTIONS: [GoFunction; 31] = {
    use FunctionSet::*;
    [
        function(CALL_VALIDATING, &[Admission], "k8s.io/apiserver/pkg/admission/plugin/webhook/validating.(*validatingDispatcher).callHook"),
        function(CALL_MUTATING, &[Admission], "k8s.io/apiserver/pkg/admission/plugin/webhook/mutating.(*mutatingDispatcher).callAttrMutatingHook"),
        function(OBSERVE_END, &[Admission], "k8s.io/apiserver/pkg/admission/metrics.(*AdmissionMetrics).ObserveWebhook"),
        function(OBSERVE_REJECTION, &[Admission], "k8s.io/apiserver/pkg/admission/metrics.(*AdmissionMetrics).ObserveWebhookRejection"),
        function(OBSERVE_FAIL_OPEN, &[Admission], "k8s.io/apiserver/pkg/admission/metrics.(*AdmissionMetrics).ObserveWebhookFailOpen"),
        function(CALL_ERROR, &[Admission], "k8s.io/apiserver/pkg/util/webhook.(*ErrCallingWebhook).Error"),

        function(CONVERT, &[Conversion], "k8s.io/apiextensions-apiserver/pkg/apiserver/conversion.(*webhookConverter).Convert"),
        function(CALL_CONVERSION, &[Conversion], "k8s.io/apiextensions-apiserver/pkg/apiserver/conversion.createConversionReviewObjects"),
        function(CONVERSION_ANSWERED, &[Conversion], "k8s.io/apiextensions-apiserver/pkg/apiserver/conversion.getConvertedObjectsFromResponse"),
        function(CONVERSION_FAILED, &[Conversion], "k8s.io/apiextensions-apiserver/pkg/apiserver/conversion.(*ConversionWebhookMetrics).ObserveConversionWebhookFailure"),
        // A conversion's error is passed to no function that can be probed, so it is caught as it is formatted.
        function(URL_ERROR, &[Conversion], "net/url.(*Error).Error"),

        function(CALL_AGGREGATED, &[Aggregated], "k8s.io/client-go/transport.(*authProxyRoundTripper).RoundTrip"),
        function(PROXY_ANSWERED, &[Aggregated], "net/http/httputil.(*ReverseProxy).modifyResponse"),
        function(PROXY_FAILED, &[Aggregated], "net/http.Error"),
        function(PROXY_REFUSED, &[Aggregated], "k8s.io/kube-aggregator/pkg/apiserver.proxyError"),

        function(CALL_AUTHENTICATION, &[Authentication], "k8s.io/apiserver/plugin/pkg/authenticator/token/webhook.(*tokenReviewV1ClientGW).Create"),
        function(CALL_AUTHENTICATION, &[Authentication], "k8s.io/apiserver/plugin/pkg/authenticator/token/webhook.(*tokenReviewV1beta1ClientGW).Create"),
        function(CALL_AUTHORIZATION, &[Authorization], "k8s.io/apiserver/plugin/pkg/authorizer/webhook.(*subjectAccessReviewV1ClientGW).Create"),
        function(CALL_AUTHORIZATION, &[Authorization], "k8s.io/apiserver/plugin/pkg/authorizer/webhook.(*subjectAccessReviewV1beta1ClientGW).Create"),
        function(AUDIT_EVENTS, &[Audit], "k8s.io/apiserver/plugin/pkg/audit/webhook.(*backend).processEvents"),
        function(CALL_AUDIT, &[Audit], "k8s.io/apiserver/plugin/pkg/audit/webhook.(*backend).processEvents.func1"),
        // After each attempt, the apiserver asks one of these two whether its error calls for another.
        function(ATTEMPT_ENDED, &[Authentication, Authorization, Audit], "k8s.io/apiserver/pkg/util/webhook.DefaultShouldRetry"),
        GoFunction { id: ATTEMPT_ENDED, sets: &[Audit], wanted: WantedSymbol::Leaf("k8s.io/apiserver/plugin/pkg/audit/webhook.retryOnError") },
        function(STATUS_ERROR, &[Conversion, Authentication, Authorization, Audit], "k8s.io/apimachinery/pkg/api/errors.NewGenericServerResponse"),

        function(DIAL_QUEUED, &[Connections], "net/http.(*Transport).queueForDial"),
        function(DIAL_BEGAN, &[Connections], "net/http.(*Transport).dialConnFor"),
        function(CONNECT, &[Connections], "net.(*netFD).connect"),
        function(HANDSHAKE, &[Connections], "net/http.(*persistConn).addTLS"),
        function(SEND_HTTP1, &[Connections], "net/http.(*persistConn).roundTrip"),
        function(TUNNEL_ASKED, &[Tunnels], "k8s.io/apiserver/pkg/server/egressselector.(*httpConnectProxier).proxy"),
        function(TUNNEL_ASKED, &[Tunnels], "k8s.io/apiserver/pkg/server/egressselector.(*grpcProxier).proxy"),
    ]
};

/// The first method of each type. One that is missing only leaves its type unknown.
const TYPES: [(u8, &str); 32] = {
    use go_type::*;
    [
        (TCP_CONNECTION, "net.(*TCPConn).Close"),
        (CONNECTION_WRAPPER, "crypto/tls.(*Conn).Close"),
        (ROTATED_CONNECTION, "k8s.io/client-go/util/connrotation.(*closableConn).Close"),
        (ERROR_WRAPPER, "crypto/tls.(*permanentError).Error"),
        (ERROR_WRAPPER, "net/http.(*transportReadFromServerError).Error"),
        (ERROR_WRAPPER, "net/http.(*nothingWrittenError).Error"),
        (go_type::URL_ERROR, "net/url.(*Error).Error"),
        (OPERATION_ERROR, "net.(*OpError).Error"),
        (SYSCALL_ERROR, "os.(*SyscallError).Error"),
        (VERIFICATION_ERROR, "crypto/tls.(*CertificateVerificationError).Error"),
        (MESSAGE, "errors.(*errorString).Error"),
        (MESSAGE, "fmt.(*wrapError).Error"),
        (MESSAGE, "sigs.k8s.io/apiserver-network-proxy/konnectivity-client/pkg/client.(*dialFailure).Error"),
        (ERRNO, "syscall.(*Errno).Error"),
        (DNS_ERROR, "net.(*DNSError).Error"),
        (TIMEOUT, "context.(*deadlineExceededError).Error"),
        (TIMEOUT, "internal/poll.(*DeadlineExceededError).Error"),
        (TIMEOUT, "net.(*timeoutError).Error"),
        (TIMEOUT, "net/http.(*timeoutError).Error"),
        (TIMEOUT, "net/http.(*httpError).Error"),
        (HANDSHAKE_TIMEOUT, "net/http.(*tlsHandshakeTimeoutError).Error"),
        (CANCELLED, "net.(*canceledError).Error"),
        (CERTIFICATE_INVALID, "crypto/x509.(*CertificateInvalidError).Error"),
        (WRONG_NAME, "crypto/x509.(*HostnameError).Error"),
        (UNKNOWN_AUTHORITY, "crypto/x509.(*UnknownAuthorityError).Error"),
        (TLS_ALERT, "crypto/tls.(*alert).Error"),
        (NOT_TLS, "crypto/tls.(*RecordHeaderError).Error"),
        (STREAM_ENDED, "golang.org/x/net/http2.(*StreamError).Error"),
        (STREAM_ENDED, "golang.org/x/net/http2.(*GoAwayError).Error"),
        (STREAM_ENDED, "net/http/internal/http2.(*StreamError).Error"),
        (STREAM_ENDED, "net/http/internal/http2.(*GoAwayError).Error"),
        (API_STATUS, "k8s.io/apimachinery/pkg/api/errors.(*StatusError).Error"),
    ]
};

/// What one executable has of all these.
pub struct FoundFunctions {
    /// The address of its entry point before relocation.
    pub entry: u64,
    /// The sets that are whole.
    pub sets: Vec<FunctionSet>,
    /// The functions of those sets, each with its number.
    pub probed: Vec<(u8, CodePlace)>,
    pub types: Vec<(u8, CodePlace)>,
}

pub fn find(file: &File) -> Result<FoundFunctions> {
    let wanted = Vec::from_iter(all_wanted());
    let executable = executable::read(file, &wanted)?;
    let places = wanted.iter().zip(executable.functions).filter_map(|(wanted, place)| Some((*wanted, place?)));
    choose(executable.entry, &places.collect())
}

fn all_wanted() -> impl Iterator<Item = WantedSymbol<'static>> {
    let functions = FUNCTIONS.iter().map(|function| function.wanted);
    let round_trips = HTTP2_ROUND_TRIPS.into_iter().flatten().copied().map(WantedSymbol::Function);
    functions.chain(round_trips).chain(TYPES.map(|(_, method)| WantedSymbol::Address(method)))
}

/// `places` has all that was wanted and found.
fn choose(entry: u64, places: &BTreeMap<WantedSymbol<'static>, CodePlace>) -> Result<FoundFunctions> {
    let place = |wanted| places.get(&wanted).copied();
    let first_found = |names: &[&'static str]| names.iter().find_map(|name| place(WantedSymbol::Function(name)));
    let round_trips = Vec::from_iter(HTTP2_ROUND_TRIPS.into_iter().filter_map(first_found));

    let is_whole = |set: &FunctionSet| match set {
        FunctionSet::Http2Connections => !round_trips.is_empty(),
        _ => FUNCTIONS.iter().all(|function| place(function.wanted).is_some() || !function.sets.contains(set)),
    };
    let sets = Vec::from_iter(FunctionSet::VARIANTS.iter().copied().filter(is_whole));
    // Any Go program has the functions for connections.
    ensure!(sets.iter().any(|set| !set.kinds().is_empty()), "its executable lacks the apiserver's functions");

    let needed = FUNCTIONS.iter().filter(|function| function.sets.iter().any(|set| sets.contains(set)));
    let mut probed = Vec::from_iter(needed.filter_map(|function| Some((function.id, place(function.wanted)?))));
    probed.extend(round_trips.into_iter().map(|place| (SEND_HTTP2, place)));
    let types = TYPES.iter().filter_map(|(id, method)| Some((*id, place(WantedSymbol::Address(method))?))).collect();
    Ok(FoundFunctions { entry, sets, probed, types })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_implementation_of_http2_is_probed_once_under_its_newest_name() {
        let [[library, older], [standard]] = HTTP2_ROUND_TRIPS else { panic!("the table has changed") };
        let table: [(&[&str], &[&str]); 5] = [
            (&[older], &[older]),
            (&[library, older], &[library]),
            (&[standard], &[standard]),
            (&[library, older, standard], &[library, standard]),
            (&[], &[]),
        ];
        for (present, expected) in table {
            let others = FUNCTIONS.iter().map(|function| function.wanted);
            let wanted = present.iter().copied().map(WantedSymbol::Function).chain(others);
            let places = wanted.zip((0..).map(|address| CodePlace { file_offset: address, address }));
            let found = choose(0, &places.collect()).unwrap();
            let probed = found.probed.iter().filter(|(id, _)| *id == SEND_HTTP2);
            assert_eq!(Vec::from_iter(probed.map(|(_, place)| present[place.address as usize])), expected);
            assert_eq!(found.sets.contains(&FunctionSet::Http2Connections), !present.is_empty());
        }
    }
}
