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

use crate::observe::files::{self, Fault};

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

#[derive(Clone, Debug)]
pub struct Credentials {
    /// Empty for the service account.
    kubeconfigs: Vec<PathBuf>,
    server: Option<http::Uri>,
    /// Whether a kubeconfig may run a program for its token.
    may_run_programs: bool,
}

impl Credentials {
    /// `None` where there are none to be had.
    pub fn find(kubeconfig: Option<&Path>, server: Option<http::Uri>, may_run_programs: bool) -> Option<Self> {
        let listed = std::env::var_os("KUBECONFIG")
            .map(|list| std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect());
        let kubeconfigs: Vec<_> = kubeconfig.map(|path| vec![path.to_owned()]).or(listed).unwrap_or_default();
        let in_pod =
            || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() && Path::new(SERVICE_ACCOUNT_TOKEN).exists();
        (!kubeconfigs.is_empty() || in_pod()).then_some(Self { kubeconfigs, server, may_run_programs })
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
            let empty = Fault { line: 1, cause: "the kubeconfig is empty".into() };
            let one = files::read(path, |documents| documents.first().ok_or(empty)?.to::<Kubeconfig>())?;
            merged = merged
                .merge(anchored(one, path.parent().unwrap_or(path)))
                .map_err(|_| anyhow!("{}: its kind or apiVersion is not a kubeconfig's", path.display()))?;
        }
        let config = Config::from_custom_kubeconfig(merged, &KubeConfigOptions::default()).await;
        let config = config.map_err(|_| anyhow!("{}: it has no current context with a usable server and certificate authority; `kubectl config view` shows what it has", self.name()))?;
        let runs_a_program = config.auth_info.exec.is_some() || config.auth_info.auth_provider.is_some();
        ensure!(
            self.may_run_programs || !runs_a_program,
            "{}: it runs a program for its token, and the agent runs none; use a token or a client certificate",
            self.name()
        );
        Ok(config)
    }
}

/// A kubeconfig's relative paths start at its own folder.
fn anchored(mut kubeconfig: Kubeconfig, folder: &Path) -> Kubeconfig {
    let authorities = kubeconfig
        .clusters
        .iter_mut()
        .filter_map(|named| named.cluster.as_mut())
        .map(|cluster| &mut cluster.certificate_authority);
    let users = kubeconfig.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut());
    for path in authorities
        .chain(users.flat_map(|user| [&mut user.client_certificate, &mut user.client_key, &mut user.token_file]))
        .flatten()
    {
        *path = folder.join(&*path).to_string_lossy().into_owned();
    }
    kubeconfig
}
