//! `credentials`: gives the agent on a host a kubeconfig that can only read.

use std::{
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{flags, print_result};
use crate::{
    model::SCHEMA,
    observe::cluster::host_account::{self, ACCOUNT, AGENTS_KUBECONFIG},
    report::terminal::{self, Format},
};

/// Give this host's agent read-only credentials
///
/// As the cluster's administrator, it makes the ServiceAccount hookwatch-host in kube-system, with a role that can only
/// read. Without --kubeconfig, it uses the administrator's kubeconfig of kubeadm, k3s, RKE2, k0s or MicroK8s.
#[derive(clap::Args)]
#[command(after_help = "Example: sudo hookwatch credentials")]
pub struct CredentialsArgs {
    /// Write the agent's kubeconfig here
    #[arg(long, value_name = "FILE", default_value = AGENTS_KUBECONFIG)]
    to: PathBuf,
    #[command(flatten)]
    api: flags::ApiAccess,
    #[command(flatten)]
    context: flags::KubeContext,
}

pub fn run(args: &CredentialsArgs, format: Format) -> Result<()> {
    let (mut api, to) = (args.api.clone(), &args.to);
    if api.kubeconfig.is_none() && std::env::var_os("KUBECONFIG").is_none() && args.context.context.is_none() {
        api.kubeconfig = host_account::administrators_kubeconfig().map(PathBuf::from);
    }
    let administrator = api.credentials(args.context.caller());
    let administrator = administrator.context("there is no kubeconfig; give an administrator's with --kubeconfig")?;
    let is_ours =
        || kube::config::Kubeconfig::read_from(to).is_ok_and(|it| host_account::administrators_flags(&it).is_some());
    ensure!(
        !to.exists() || is_ours(),
        "{} exists, and this command did not make it. Move it away, or choose another file with --to",
        to.display()
    );
    let (config, token) = super::runtime(4)?.block_on(async {
        anyhow::Ok((administrator.config().await?, host_account::create(&administrator.client().await?).await?))
    })?;
    let kubeconfig = host_account::kubeconfig(&config, &token, &administrator.cluster_flags());
    write_privately(to, &kubeconfig).with_context(|| format!("cannot write {}", to.display()))?;

    print_result(&if format == Format::Json {
        terminal::json(&serde_json::json!({"schema": SCHEMA, "kubeconfig": to, "expires": token.expires})) + "\n"
    } else {
        let next = if to == Path::new(AGENTS_KUBECONFIG) {
            "Restart the agent"
        } else {
            "Give it to the agent with --kubeconfig"
        };
        let text = format!(
            "{} has a token of the ServiceAccount kube-system/{ACCOUNT}, which can only read. It expires at {}. {next}.",
            to.display(),
            token.expires.short()
        );
        terminal::wrap("", "", &terminal::escape_controls(&text))
    })
}

/// Only its owner can ever read it, and a running agent never finds half of it.
fn write_privately(path: &Path, text: &str) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let draft = path.with_added_extension(format!("{}.new", std::process::id()));
    let mut file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let written = file.write_all(text.as_bytes()).and_then(|()| std::fs::rename(&draft, path));
    written.inspect_err(|_| drop(std::fs::remove_file(&draft)))
}
