//! Connections to the API. They speak HTTP/2, so that their number does not grow with the cluster.

use std::sync::Arc;

use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use kube::{
    Client, Config,
    client::{
        ConfigExt,
        middleware::{AuthLayer, ExtraHeadersLayer},
    },
};
use rustls::pki_types::ServerName;
use tower::{BoxError, ServiceBuilder};

/// Makes clients that share one set of credentials, and no connection.
#[derive(Clone)]
pub enum Connector {
    Direct(Arc<Settings>),
    /// The library's own client knows each kind of proxy. It speaks only HTTP/1.1.
    ThroughProxy(Client),
}

pub struct Settings {
    config: Config,
    tls: rustls::ClientConfig,
    server_name: Option<ServerName<'static>>,
    authorization: Option<AuthLayer>,
    headers: ExtraHeadersLayer,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Version {
    Http1,
    Http2IfOffered,
}

impl Connector {
    /// This runs the kubeconfig's program for credentials, if it has one. It sends nothing.
    pub fn new(config: Config) -> anyhow::Result<Self> {
        if config.proxy_url.is_some() {
            return Ok(Self::ThroughProxy(Client::try_from(config)?));
        }
        Ok(Self::Direct(Arc::new(Settings {
            tls: config.rustls_client_config()?,
            server_name: config.tls_server_name.clone().map(ServerName::try_from).transpose()?,
            authorization: config.auth_layer()?,
            headers: config.extra_headers_layer()?,
            config,
        })))
    }

    /// Once its first request has been answered, all others share that connection. The apiserver lets a
    /// connection carry 100 requests at once.
    pub fn client(&self) -> Client {
        self.build(Version::Http2IfOffered)
    }

    /// For port-forwards, each of which takes a connection.
    pub fn client_for_upgrades(&self) -> Client {
        self.build(Version::Http1)
    }

    fn build(&self, version: Version) -> Client {
        let Settings { config, tls, server_name, authorization, headers } = match self {
            Self::Direct(settings) => &**settings,
            Self::ThroughProxy(client) => return client.clone(),
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(config.connect_timeout);

        let mut https = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
        if let Some(name) = server_name {
            https = https.with_server_name_resolver(FixedServerNameResolver::new(name.clone()));
        }
        let https = match version {
            Version::Http1 => https.enable_http1().wrap_connector(tcp),
            Version::Http2IfOffered => https.enable_all_versions().wrap_connector(tcp),
        };
        let http = legacy::Client::builder(TokioExecutor::new()).build::<_, kube::client::Body>(https);

        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(authorization.as_ref())
            .layer(headers)
            .map_err(BoxError::from)
            .service(http);
        Client::new(service, &config.default_namespace)
    }
}
