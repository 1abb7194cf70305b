//! What `bypass` and `restore` share: the cluster, the test of its webhooks, the question, and the undoing of changes.

use std::{
    io::{IsTerminal, Write},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::{
    commands::{
        check::{self, CheckArgs, Checked},
        flags::{DialFlags, LogLevel},
        logging, print_result,
    },
    diagnose::bypass,
    model::*,
    observe::cluster::configurations::{self, Configuration},
    report::{
        self,
        terminal::{Format, Palette},
    },
};

const MOST_SUGGESTED: usize = 8;

pub struct Session {
    pub client: kube::Client,
    pub cluster_flags: ClusterFlags,
    pub format: Format,
    /// Its context and its address.
    cluster: String,
    check: CheckArgs,
    is_agreed: bool,
}

/// Whether a name is that of a webhook, of its configuration or of its server.
pub fn is_named(webhook: &Webhook, name: &str) -> bool {
    webhook.id.name == name || webhook.server.name() == name || webhook.id.configuration.as_deref() == Some(name)
}

pub fn refuse_unknown_name(name: &str, webhooks: &[Webhook]) -> Result<()> {
    if webhooks.iter().any(|webhook| is_named(webhook, name)) {
        return Ok(());
    }
    let mut known =
        Vec::from_iter(std::collections::BTreeSet::from_iter(webhooks.iter().map(|webhook| webhook.id.name.as_str())));
    known.sort_by_key(|known| strsim::levenshtein(known, name));
    known.truncate(MOST_SUGGESTED);
    bail!("this cluster has no webhook or target named {name}. The nearest names: {}", listed(&known))
}

impl Session {
    /// `work` gives `None` if it has printed all that there is to say.
    pub fn run(
        dialling: &DialFlags,
        is_agreed: bool,
        format: Format,
        log_level: LogLevel,
        work: impl AsyncFnOnce(&Self) -> Result<Option<ChangeOutcome>>,
    ) -> Result<ExitCode> {
        logging::start(log_level);
        crate::commands::raise_descriptor_limit();
        ensure!(is_agreed || std::io::stdin().is_terminal(), "there is no terminal on which to ask; give --yes");
        let credentials = dialling.credentials().context("there is no kubeconfig; give --kubeconfig")?;
        let runtime = crate::commands::runtime(check::MOST_DIALS_AT_ONCE)?;
        let ended = runtime.block_on(async {
            let session = Self {
                client: credentials.client().await?,
                cluster_flags: credentials.cluster_flags(),
                format,
                cluster: credentials.describe().await?,
                check: CheckArgs::before_a_change(dialling),
                is_agreed,
            };
            let Some(outcome) = work(&session).await? else { return Ok(ExitCode::SUCCESS) };
            print_result(&match format {
                Format::Json => report::bypass::json(&outcome, &session.cluster, &session.cluster_flags),
                _ => report::bypass::outcome(&outcome, &session.cluster_flags, Palette::for_stdout()),
            })?;
            Ok(ExitCode::from(u8::from(!outcome.succeeded)))
        });
        runtime.shutdown_background();
        ended
    }

    /// Tests the webhooks that `choose` keeps, as `check` does.
    pub async fn check(&self, choose: impl FnOnce(&mut Vec<Webhook>)) -> Result<Checked> {
        let apiserver = check::apiserver_of_this_host(&self.check)?;
        let checked =
            check::check(&self.check, Plan::default(), apiserver, |cluster| choose(&mut cluster.webhooks)).await?;
        match checked.list.findings.iter().find(|it| it.finding.cause == Cause::ApiserverUnreachable) {
            Some(unreachable) => bail!("{}", unreachable.finding.summary),
            None => Ok(checked),
        }
    }

    /// Shows what is about to be done, and says whether to do it. `unenforced` is `None` for an undoing.
    pub fn ask(&self, reasons: Vec<String>, changes: &[BypassChange], unenforced: Option<String>) -> Result<bool> {
        let changes = changes.iter().map(BypassChange::shown).collect();
        let proposal = Proposal { cluster: self.cluster.clone(), reasons, changes, unenforced };
        if self.is_agreed {
            if self.format != Format::Json {
                print_result(&report::bypass::proposal(&proposal, Palette::for_stdout()))?;
            }
            return Ok(true);
        }
        // Standard output may be a pipe.
        write!(
            std::io::stderr(),
            "{}Make this change? [y/N] ",
            report::bypass::proposal(&proposal, Palette::for_stdout())
        )?;
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
    }

    /// Gives the chosen records' fields their old values if they still have ours, and removes those records.
    pub async fn undo(&self, is_chosen: impl Fn(&Configuration, &BypassRecord) -> bool) -> Result<()> {
        configurations::retrying(async || {
            for configuration in configurations::list(&self.client).await? {
                let records = configuration.records.iter().filter_map(|(key, record)| Some((key, record.as_ref()?)));
                let chosen = Vec::from_iter(records.filter(|(_, record)| is_chosen(&configuration, record)));
                if chosen.is_empty() {
                    continue;
                }
                let in_force = Vec::from_iter(chosen.iter().filter_map(|(_, record)| in_force(&configuration, record)));
                let only_records = || ConfigurationPatch {
                    kind: configuration.kind,
                    name: configuration.name.clone(),
                    body: json!({}),
                };
                let mut patch = bypass::undoing(&in_force).pop().unwrap_or_else(only_records);
                chosen.iter().for_each(|(key, _)| patch.body["metadata"]["annotations"][key.as_str()] = Value::Null);
                configurations::patch(&self.client, patch, &configuration.resource_version).await?;
            }
            Ok(())
        })
        .await
    }
}

/// `None` if its webhook is gone, or someone has changed that field since.
pub fn in_force<'a>(configuration: &'a Configuration, record: &BypassRecord) -> Option<BypassChange<'a>> {
    let webhook = configuration.webhooks.iter().find(|webhook| webhook.id.name == record.webhook)?;
    record.edit.is_in_force(webhook).then(|| BypassChange { webhook, edit: record.edit.clone() })
}

/// Each cause with its reason, if that is known. The several addresses of one target mostly fail alike, so those count once.
pub fn reasons<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Vec<String> {
    let mut seen = std::collections::BTreeSet::new();
    findings
        .into_iter()
        .filter(|finding| seen.insert((finding.cause, &finding.subject.names.target)))
        .map(|finding| finding.in_one_line())
        .collect()
}
