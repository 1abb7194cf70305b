//! The apiserver's functions that are probed. Each set is of use only if it is whole.

use hookwatch_common::function::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FunctionSet {
    /// Without these, nothing is attached.
    Admission,
    /// These tie a webhook's name to its address, with no API.
    Dials,
    /// Kubernetes 1.28 added the last of these.
    Conversion,
    /// A conversion's error is passed to no function that can be probed, so its parts are caught
    /// as they are formatted. Go has had the type for a certificate's error since 1.20.
    ConversionErrors,
}

pub struct GoFunction {
    pub id: u8,
    pub set: FunctionSet,
    pub name: &'static str,
}

const fn function(id: u8, set: FunctionSet, name: &'static str) -> GoFunction {
    GoFunction { id, set, name }
}

#[rustfmt::skip]
pub const FUNCTIONS: [GoFunction; 15] = {
    use FunctionSet::*;
    [
        function(CALL_VALIDATING, Admission, "k8s.io/apiserver/pkg/admission/plugin/webhook/validating.(*validatingDispatcher).callHook"),
        function(CALL_MUTATING, Admission, "k8s.io/apiserver/pkg/admission/plugin/webhook/mutating.(*mutatingDispatcher).callAttrMutatingHook"),
        function(OBSERVE_END, Admission, "k8s.io/apiserver/pkg/admission/metrics.(*AdmissionMetrics).ObserveWebhook"),
        function(OBSERVE_REJECTION, Admission, "k8s.io/apiserver/pkg/admission/metrics.(*AdmissionMetrics).ObserveWebhookRejection"),
        function(OBSERVE_FAIL_OPEN, Admission, "k8s.io/apiserver/pkg/admission/metrics.(*AdmissionMetrics).ObserveWebhookFailOpen"),
        function(CALL_ERROR, Admission, "k8s.io/apiserver/pkg/util/webhook.(*ErrCallingWebhook).Error"),
        function(DIAL_HOST, Dials, "net/http.(*Transport).dial"),
        function(DIAL_ADDRESS, Dials, "net.(*sysDialer).dialSingle"),
        function(CONVERT, Conversion, "k8s.io/apiextensions-apiserver/pkg/apiserver/conversion.(*webhookConverter).Convert"),
        function(CALL_CONVERSION, Conversion, "k8s.io/apiextensions-apiserver/pkg/apiserver/conversion.createConversionReviewObjects"),
        function(CONVERSION_ANSWERED, Conversion, "k8s.io/apiextensions-apiserver/pkg/apiserver/conversion.getConvertedObjectsFromResponse"),
        function(CONVERSION_FAILED, Conversion, "k8s.io/apiextensions-apiserver/pkg/apiserver/conversion.(*ConversionWebhookMetrics).ObserveConversionWebhookFailure"),
        function(URL_ERROR, ConversionErrors, "net/url.(*Error).Error"),
        function(CERTIFICATE_ERROR, ConversionErrors, "crypto/tls.(*CertificateVerificationError).Error"),
        function(STATUS_ERROR, ConversionErrors, "k8s.io/apimachinery/pkg/api/errors.NewGenericServerResponse"),
    ]
};
