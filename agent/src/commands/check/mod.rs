//! `check`: what can be learnt in one shot, with no eBPF. The verdicts are those of `run`.

mod dialling;
mod names;
mod networks;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, ensure};

use super::{flags, is_closed_pipe, print};
use crate::{
    diagnose::{
        breaks_calls,
        directory::Directory,
        risks::{self, lease},
    },
    model::{Cause, Cluster, Details, Lock, LockResource, Process, Profile},
    observe::{
        cluster,
        files::{self, plan::Plan},
        network::{self, Networks},
    },
    report::{
        checklist::{Checklist, Outcome, Severity, Step},
        terminal::{Format, Palette},
    },
};

/// Can this host reach every range and webhook? One shot, with no eBPF
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo hookwatch check --kubeconfig /etc/kubernetes/admin.conf
  hookwatch check --from install-config.yaml
  helm template ./chart | hookwatch check --from - --strict")]
pub struct Args {
    /// Check a file: an install-config, a kubeadm, k3s or RKE2 configuration, the apiserver's
    /// pod, or webhook manifests; - for standard input
    #[arg(long, env = "HOOKWATCH_FROM", value_name = "FILE")]
    from: Vec<PathBuf>,
    /// Send no packet, not even to the API or a name server. Webhooks then come from the
    /// agent's cache
    #[arg(long, env = "HOOKWATCH_NO_DIAL", value_parser = clap::builder::FalseyValueParser::new())]
    no_dial: bool,
    /// Exit with 1 for warnings too
    #[arg(long, env = "HOOKWATCH_STRICT", value_parser = clap::builder::FalseyValueParser::new())]
    strict: bool,
    /// Wait this long for each TCP and each TLS handshake
    #[arg(long, env = "HOOKWATCH_TIMEOUT", value_name = "DURATION", default_value = "1500ms", value_parser = flags::threshold)]
    timeout: Duration,
    #[command(flatten)]
    selection: flags::Selection,
    #[command(flatten)]
    state: flags::StateDir,
}

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    super::raise_descriptor_limit();
    let mut plan = Plan::default();
    for path in &args.from {
        files::read(path, |documents| plan.add(&documents))?;
    }
    let mut list = Checklist::default();
    let process = find_apiserver(args, &mut list)?;
    let mut apiservers: Vec<Profile> =
        process.into_iter().map(|process| process.profile).chain(plan.apiservers.clone()).collect();
    let (mut cluster, stale) = read_cluster(args, &mut plan, &mut list)?;
    let has_cluster = cluster != Cluster::default();
    add_planned_webhooks(&plan, &mut cluster, &mut list);
    if !cluster.ranges.is_empty() || !args.selection.cidr.is_empty() {
        apiservers
            .iter_mut()
            .filter(|profile| profile.ranges_assumed)
            .for_each(|profile| profile.service_ranges.clear());
    }
    ensure!(
        !(apiservers.is_empty()
            && args.selection.cidr.is_empty()
            && args.from.is_empty()
            && !has_cluster
            && list.findings.is_empty()),
        "nothing to check: no apiserver runs on this host. Give --kubeconfig, --cidr or --from"
    );

    let mut host = Networks::new()?;
    let own = apiservers.iter().flat_map(|profile| &profile.service_ranges).chain(&cluster.ranges);
    let ranges: Vec<_> =
        if args.selection.cidr.is_empty() { own.copied().collect() } else { args.selection.cidr.clone() };
    plan.networks.iter().for_each(|networks| networks::check_planned(networks, &mut host, &mut list));
    ranges.iter().for_each(|range| networks::check_range(*range, &mut host, &mut list));
    names::check(&plan.api_names, &mut cluster, args.no_dial, &mut list);

    let directory = Directory::new(&cluster);
    let found = risks::in_cluster(&cluster, &directory)
        .into_iter()
        .chain(apiservers.iter().flat_map(|profile| risks::in_apiserver(profile, &cluster, &directory)));
    for risk in found {
        let fatal = breaks_calls(risk.cause()) || (risk.cause() == Cause::FamilyMismatch && risk.target.is_some());
        list.find(
            subject(&risk),
            Step::Configuration,
            if fatal { Severity::Error } else { Severity::Warning },
            Details { stale, ..risk },
        );
    }
    let dials_pods = apiservers.iter().any(|profile| profile.dials_pods);
    dialling::Round { timeout: (!args.no_dial).then_some(args.timeout), dials_pods, stale }
        .check(&cluster, &directory, &mut host, &mut list);

    let printed = print(&if format == Format::Json { list.json() } else { list.text(Palette::for_stdout()) });
    // The status must be right even if no one reads the table.
    printed.map(drop).or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })?;
    let failed = list.count(Severity::Error) > 0 || (args.strict && !list.findings.is_empty());
    Ok(ExitCode::from(u8::from(failed)))
}

fn subject(risk: &Details) -> String {
    risk.target.clone().or(risk.webhooks.first().map(|webhook| webhook.name.clone())).unwrap_or("apiserver".into())
}

/// Finds the apiserver, and moves to its network namespace while this is the only thread.
fn find_apiserver(args: &Args, list: &mut Checklist) -> Result<Option<Process>> {
    let (mut processes, home) = (args.selection.processes()?, network::netns_of("self")?);
    let mut found = args.selection.pids().map(|pid| processes.hold(pid, true, home)).collect::<Result<Vec<_>>>()?;
    let chosen = !found.is_empty();
    if args.from.is_empty() {
        found.extend(processes.candidates().into_iter().filter_map(|pid| processes.hold(pid, false, home).ok()));
    }
    // One in another namespace may serve another cluster, so it counts only if nothing else is given.
    let may_move =
        chosen || (found.len() == 1 && args.selection.cidr.is_empty() && args.selection.credentials(true).is_none());
    let own = found.iter().position(|process| process.netns == home).filter(|_| !chosen);
    let Some(process) = own.or(may_move.then_some(0)).map(|index| found.remove(index)) else { return Ok(None) };
    if process.netns != home {
        network::enter(process.pid)?;
    }
    list.note("apiserver", Step::Configuration, Outcome::Passed, format!("{} ({})", process.name, process.pid));
    Ok(Some(process))
}

/// The cluster from the API, or else the agent's last view of it, which is then stale.
fn read_cluster(args: &Args, plan: &mut Plan, list: &mut Checklist) -> Result<(Cluster, bool)> {
    // Files describe a cluster to be, so ambient credentials are for some other one.
    let credentials =
        args.selection.credentials(true).filter(|_| args.from.is_empty() || args.selection.kubeconfig.is_some());
    let remembered = || cluster::cache::Cache::in_folder(&args.state.state_dir).read().ok();
    let Some(credentials) = credentials else {
        if args.from.is_empty() {
            list.note(
                "webhooks",
                Step::Api,
                Outcome::Skipped,
                "no credentials: give --kubeconfig to check each webhook",
            );
        }
        return Ok((Cluster::default(), false));
    };
    let runtime = super::runtime()?;
    let server = runtime.block_on(credentials.config())?.cluster_url;
    let (api, host) = (
        server.authority().map_or("", |authority| authority.as_str()).rsplit('@').next().unwrap_or_default(),
        server.host().unwrap_or_default().trim_matches(['[', ']']),
    );
    if args.no_dial {
        let cluster = remembered();
        list.note(
            api,
            Step::Api,
            Outcome::Skipped,
            if cluster.is_some() {
                "--no-dial: using the agent's last view"
            } else {
                "--no-dial, and no agent has left a view: no webhook is checked"
            },
        );
        return Ok((cluster.unwrap_or_default(), true));
    }
    names::check_api(host, Severity::Error, list);
    plan.api_names.retain(|name| name != host);
    let client = runtime.block_on(credentials.client())?;
    let snapshot = runtime.block_on(cluster::snapshot(client));
    runtime.shutdown_background();
    match snapshot {
        Ok((cluster, forbidden)) => {
            list.note(api, Step::Api, Outcome::Passed, format!("{} webhooks", cluster.webhooks.len()));
            for resource in &forbidden {
                list.note(api, Step::Api, Outcome::Skipped, format!("these credentials may not read {resource}"));
            }
            let blind = forbidden.iter().any(|resource| {
                resource.ends_with("webhookconfigurations") || ["services", "endpointslices"].contains(resource)
            });
            ensure!(
                !blind,
                "these credentials may not read {}; docs/deploying.md lists the permissions",
                forbidden.join(", ")
            );
            if cluster.webhooks.iter().any(|webhook| webhook.id.name.ends_with(".openshift.io")) {
                host.strip_prefix("api.")
                    .into_iter()
                    .for_each(|domain| names::check_api(&format!("api-int.{domain}"), Severity::Warning, list));
            }
            Ok((cluster, false))
        }
        Err(error) => {
            let cluster = remembered();
            let (severity, then) = if cluster.is_some() {
                (Severity::Warning, "the agent's last view is used")
            } else {
                (Severity::Error, "no webhook was checked")
            };
            let fix = "Check that the apiserver runs, and that the kubeconfig's server and credentials are right";
            list.find(
                api,
                Step::Api,
                severity,
                Details::verdict(Cause::Unknown, format!("The API at {api} is unavailable, so {then}: {error}"), fix),
            );
            Ok((cluster.unwrap_or_default(), true))
        }
    }
}

fn add_planned_webhooks(plan: &Plan, cluster: &mut Cluster, list: &mut Checklist) {
    if plan.webhooks.is_empty() {
        return;
    }
    // A file's webhook will replace the cluster's of that name.
    cluster.webhooks.retain(|own| {
        !plan.webhooks.iter().any(|planned| (&planned.id.name, planned.id.kind) == (&own.id.name, own.id.kind))
    });
    cluster.webhooks.extend(plan.webhooks.iter().cloned());
    if !cluster.locks.iter().any(|lock| lock.resource == LockResource::Leases) {
        cluster.locks.push(Lock::controller_manager(LockResource::Leases));
    }
    // No file says whether anything still locks on the older kinds.
    let certain: Vec<_> =
        lease::risks(&cluster.webhooks, &cluster.locks).into_iter().flat_map(|risk| risk.webhooks).collect();
    for mut risk in
        lease::risks(&plan.webhooks, &[LockResource::ConfigMaps, LockResource::Endpoints].map(Lock::controller_manager))
    {
        if !certain.contains(&risk.webhooks[0]) {
            risk.summary =
                format!("Where leaders still lock this way, as older releases and operators do: {}", risk.summary);
            list.find(subject(&risk), Step::Configuration, Severity::Warning, risk);
        }
    }
}
