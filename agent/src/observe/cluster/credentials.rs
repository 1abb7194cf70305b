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

use super::{
    Connector,
    host_account::{self, AGENTS_KUBECONFIG},
};
use crate::{
    model::ClusterFlags,
    observe::files::{self, FileError},
};

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

/// Who is to use the credentials.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    /// It runs no program for a token, and goes through no proxy.
    Agent,
    /// Someone at a terminal, for whom all is as with kubectl.
    Person { context: Option<String> },
}

#[derive(Clone, Debug)]
pub struct Credentials {
    /// Empty for the service account.
    kubeconfigs: Vec<PathBuf>,
    /// Whether those are a file that was named, which another shell need not have chosen.
    is_named: bool,
    /// `None` for the current one.
    context: Option<String>,
    server: Option<http::Uri>,
    caller: Caller,
}

impl Credentials {
    /// `None` where there are none to be had.
    pub fn find(kubeconfig: Option<&Path>, server: Option<http::Uri>, caller: Caller) -> Option<Self> {
        let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
        let listed =
            listed.map(|list| std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect());
        let at_home = || {
            Some(vec![std::env::home_dir()?.join(".kube/config")])
                .filter(|paths| caller != Caller::Agent && paths[0].exists())
        };
        let named: Option<Vec<_>> = kubeconfig.map(|path| vec![path.to_owned()]).or(listed);
        let is_named = named.as_ref().is_some_and(|paths| paths.len() == 1);
        let in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() && Path::new(SERVICE_ACCOUNT_TOKEN).exists();
        let the_agents =
            || (!in_pod && std::fs::File::open(AGENTS_KUBECONFIG).is_ok()).then(|| vec![AGENTS_KUBECONFIG.into()]);
        let kubeconfigs = named.or_else(at_home).or_else(the_agents).unwrap_or_default();
        let context = if let Caller::Person { context } = &caller { context.clone() } else { None };
        (!kubeconfigs.is_empty() || in_pod).then_some(Self { kubeconfigs, is_named, context, server, caller })
    }

    /// For a program that runs for long: it stays with its cluster when someone switches the current context.
    pub fn with_context_fixed(self) -> Self {
        Self { context: self.context_to_name(), ..self }
    }

    /// The context in use, unless the files have no other.
    fn context_to_name(&self) -> Option<String> {
        let current = || self.plain_kubeconfigs().filter(|merged| merged.contexts.len() > 1)?.current_context;
        self.context.clone().or_else(current)
    }

    /// `None` for a pipe, which can be read only once.
    fn plain_kubeconfigs(&self) -> Option<Kubeconfig> {
        self.kubeconfigs.iter().any(|path| path.is_file()).then(|| self.merged_kubeconfigs().ok())?
    }

    /// The flags that make a command in any shell act on this cluster.
    pub fn cluster_flags(&self) -> ClusterFlags {
        if let Some(flags) = self.plain_kubeconfigs().as_ref().and_then(host_account::administrators_flags) {
            return flags;
        }
        // The agent's own file is for reading, whoever has made it.
        let is_of_use = |path: &&PathBuf| self.is_named && path.is_file() && *path != Path::new(AGENTS_KUBECONFIG);
        let named = self.kubeconfigs.first().filter(is_of_use);
        let file = named.and_then(|path| std::path::absolute(path).ok());
        ClusterFlags::new(file.as_deref(), self.context_to_name().as_deref())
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
        (config.connect_timeout, config.default_retry) = (Some(Duration::from_secs(3)), false);
        let is_local =
            config.cluster_url.host().is_some_and(|host| ["localhost", "127.0.0.1", "[::1]"].contains(&host));
        config.proxy_url.take_if(|_| self.caller == Caller::Agent || is_local);
        Ok(config)
    }

    /// The API's address and the context, for someone to see which cluster this is. It holds no password.
    pub async fn describe(&self) -> Result<String> {
        let server = self.config().await?.cluster_url;
        let address =
            server.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default();
        let context = self.context.clone().or_else(|| self.plain_kubeconfigs()?.current_context);
        Ok(context.map_or(address.into(), |context| format!("{context}, at {address}")))
    }

    /// Whether this runs in a pod of the cluster that it asks.
    pub fn is_service_account(&self) -> bool {
        self.kubeconfigs.is_empty()
    }

    pub async fn client(&self) -> Result<Client> {
        Ok(self.connector().await?.client())
    }

    pub async fn connector(&self) -> Result<Connector> {
        // The library's messages can quote the key or the token.
        let config = self.config().await?;
        let what = match config.auth_info.exec.as_ref().and_then(|exec| exec.command.as_ref()) {
            Some(program) => {
                format!("its program {program} is missing or gave no credentials; see whether kubectl works")
            }
            None => "its certificate, key or token cannot be used".into(),
        };
        Connector::new(config).map_err(|_| anyhow!("{}: {what}", self.name()))
    }

    fn name(&self) -> String {
        self.kubeconfigs.first().map_or("the service account".into(), |path| format!("kubeconfig {}", path.display()))
    }

    pub fn contexts(&self) -> Result<Vec<String>> {
        let contexts = Vec::from_iter(self.merged_kubeconfigs()?.contexts.into_iter().map(|context| context.name));
        ensure!(!contexts.is_empty(), "{}: it has no context", self.name());
        Ok(contexts)
    }

    fn merged_kubeconfigs(&self) -> Result<Kubeconfig> {
        let mut merged = Kubeconfig::default();
        // Like kubectl, pass over the missing files of a list.
        for path in self.kubeconfigs.iter().filter(|path| self.kubeconfigs.len() == 1 || path.exists()) {
            merged = merged
                .merge(read_kubeconfig(path)?)
                .map_err(|_| anyhow!("{}: its kind or apiVersion is not a kubeconfig's", path.display()))?;
        }
        Ok(merged)
    }

    async fn read_kubeconfigs(&self) -> Result<Config> {
        let merged = self.merged_kubeconfigs()?;
        let context = self.context.clone();
        let known = Vec::from_iter(merged.contexts.iter().map(|it| &it.name));
        if let Some(context) = context.as_ref().filter(|context| !known.contains(context)) {
            anyhow::bail!("{}: it has no context {context}; it has: {}", self.name(), crate::model::listed(&known));
        }
        let config =
            Config::from_custom_kubeconfig(merged, &KubeConfigOptions { context, ..KubeConfigOptions::default() })
                .await;
        let config = config.map_err(|_| anyhow!("{}: it has no current context with a usable server and certificate authority; `kubectl config view` shows what it has", self.name()))?;
        let runs_a_program = config.auth_info.exec.is_some() || config.auth_info.auth_provider.is_some();
        ensure!(
            self.caller != Caller::Agent || !runs_a_program,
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
    if let Some(Ok(kubeconfig)) =
        is_plain_file.then(|| Kubeconfig::read_from(std::path::absolute(path).unwrap_or(path.into())))
    {
        return Ok(kubeconfig);
    }
    let empty = FileError::at(1, "the kubeconfig is empty");
    files::read(path, |bytes| files::yaml::parse(bytes)?.first().ok_or(empty)?.to())
}
