//! The `pods/proxy` requests with which the way to a pod is tested.

use http::header::CONTENT_LENGTH;
use kube::client::Body;

use super::relay_reply::PATH;
use crate::model::PodPort;

/// The apiserver may use a connection that it has kept from an earlier test. So many random letters in a header fill
/// a whole packet on that one too, however they are compressed.
const PADDING: usize = 2400;
/// It keeps connections by their address as text. A port with zeros in front therefore gets a new one.
const MOST_ZEROS: usize = 40;
/// The apiserver's dial to this fails at once, and sends no packet.
const IMPOSSIBLE_PORT: &str = "65536";

/// What the apiserver is asked to send to a pod's port.
#[derive(Clone, Copy)]
pub enum Ask {
    Https(u16),
    HttpsOnANewConnection(u16),
    Plain(u16),
    /// Its body is shorter than it says. The apiserver finds that out only once it has connected, and then replies at
    /// once, even if the pod is frozen.
    OnlyConnect(u16),
    /// The reply shows how long the apiserver takes to get as far as dialling.
    NoDial,
}

impl Ask {
    pub fn port(self) -> Option<u16> {
        match self {
            Self::Https(port) | Self::HttpsOnANewConnection(port) | Self::Plain(port) | Self::OnlyConnect(port) => {
                Some(port)
            }
            Self::NoDial => None,
        }
    }

    /// `None` if the pod's name does not fit in a path.
    pub fn request(self, PodPort { namespace, pod, .. }: &PodPort) -> Option<http::Request<Body>> {
        let to = |scheme: &str, port: &str| {
            http::Request::get(format!("/api/v1/namespaces/{namespace}/pods/{scheme}:{pod}:{port}/proxy{PATH}"))
        };
        let padded = |port: String| {
            to("https", &port).header("x-padding", String::from_iter((0..PADDING).map(|_| fastrand::alphanumeric())))
        };
        let request = match self {
            Self::Https(port) => padded(port.to_string()),
            Self::HttpsOnANewConnection(port) => {
                padded(format!("{}{port}", "0".repeat(fastrand::usize(1..=MOST_ZEROS))))
            }
            Self::Plain(port) => to("http", &port.to_string()),
            Self::NoDial => to("http", IMPOSSIBLE_PORT),
            Self::OnlyConnect(port) => {
                return to("http", &port.to_string()).header(CONTENT_LENGTH, 2).body(vec![b' '].into()).ok();
            }
        };
        request.body(Body::empty()).ok()
    }
}
