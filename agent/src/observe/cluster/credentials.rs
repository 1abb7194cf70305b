//! How to reach the API: a kubeconfig, or the pod's service account.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::observe::files::{self, FileError};

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

/// Whether a kubeconfig may run a program for its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenPrograms {
    Allowed,
    Refused,
}

#[derive(Clone, Debug)]
pub struct Credentials {
    /// Empty for the service account.
    kubeconfigs: Vec<PathBuf>,
    server: Option<http::Uri>,
    programs: TokenPrograms,
}

impl Credentials {
    /// `None` where there are none to be had.
    pub fn find(kubeconfig: Option<&Path>, server: Option<http::Uri>, programs: TokenPrograms) -> Option<Self> {
        let listed = std::env::var_os("KUBECONFIG")
            .map(|list| std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect());
        let kubeconfigs: Vec<_> = kubeconfig.map(|path| vec![path.to_owned()]).or(listed).unwrap_or_default();
        let in_pod =
            || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() && Path::new(SERVICE_ACCOUNT_TOKEN).exists();
        (!kubeconfigs.is_empty() || in_pod()).then_some(Self { kubeconfigs, server, programs })
    }

    /// Reads the files afresh, since certificates are renewed in place. Sends nothing.
    pub async fn config(&self) -> Result<Config> {
        let mut config = if self.kubeconfigs.is_empty() {
            Config::incluster().context("cannot use the pod's service account")?
        } else {
            self.read_kubeconfigs().await?
        };
        if let Some(server) = &self.server {
            // Every apiserver's certificate has this name, and few have the loopback address.
            let usual =
                if self.kubeconfigs.is_empty() { Some("kubernetes.default.svc") } else { config.cluster_url.host() };
            config.tls_server_name =
                config.tls_server_name.or(usual.map(|name| name.trim_matches(['[', ']']).to_owned()));
            config.cluster_url = server.clone();
        }
        (config.connect_timeout, config.proxy_url, config.default_retry) = (Some(Duration::from_secs(3)), None, false);
        Ok(config)
    }

    pub async fn client(&self) -> Result<Client> {
        // The library's messages can quote the key or the token.
        Client::try_from(self.config().await?)
            .map_err(|_| anyhow!("{}: its certificate, key or token cannot be used", self.name()))
    }

    fn name(&self) -> String {
        self.kubeconfigs.first().map_or("the service account".into(), |path| format!("kubeconfig {}", path.display()))
    }

    async fn read_kubeconfigs(&self) -> Result<Config> {
        let mut merged = Kubeconfig::default();
        // Like kubectl, pass over the missing files of a list.
        for path in self.kubeconfigs.iter().filter(|path| self.kubeconfigs.len() == 1 || path.exists()) {
            merged = merged
                .merge(read_kubeconfig(path)?)
                .map_err(|_| anyhow!("{}: its kind or apiVersion is not a kubeconfig's", path.display()))?;
        }
        let config = Config::from_custom_kubeconfig(merged, &KubeConfigOptions::default()).await;
        let config = config.map_err(|_| anyhow!("{}: it has no current context with a usable server and certificate authority; `kubectl config view` shows what it has", self.name()))?;
        let runs_a_program = config.auth_info.exec.is_some() || config.auth_info.auth_provider.is_some();
        ensure!(
            self.programs == TokenPrograms::Allowed || !runs_a_program,
            "{}: it runs a program for its token, and the agent runs none; use a token or a client certificate",
            self.name()
        );
        Ok(config)
    }
}

/// The library's errors quote the file, so a file that it refuses is read again for the line and
/// the cause. That reader also takes what the library cannot: a pipe, or a legacy encoding.
fn read_kubeconfig(path: &Path) -> Result<Kubeconfig> {
    let is_plain_file =
        path.metadata().is_ok_and(|about| about.is_file() && (1..=files::MOST_BYTES).contains(&about.len()));
    if let Some(Ok(kubeconfig)) = is_plain_file.then(|| Kubeconfig::read_from(path)) {
        return Ok(kubeconfig);
    }
    let empty = FileError { line: 1, cause: "the kubeconfig is empty".into() };
    files::read(path, |documents| documents.first().ok_or(empty)?.to())
}
