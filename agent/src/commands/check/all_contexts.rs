//! `check --all-contexts`. Each cluster has a thread of its own, since a program for credentials blocks the one it runs on.

use std::{
    process::ExitCode,
    sync::mpsc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::{CheckArgs, ChosenVia, MOST_DIALS_AT_ONCE};
use crate::{
    commands::{print_result, runtime},
    model::{Checklist, Plan},
    report::{
        checklist::{self, CheckedCluster},
        terminal::{Format, Palette},
    },
};

/// A login that waits for a browser must not keep the other clusters' results back for ever.
const LONGEST_CHECK: Duration = Duration::from_secs(90);

pub fn run(args: &CheckArgs, format: Format) -> Result<ExitCode> {
    let credentials = args.dialling.credentials().context("--all-contexts needs a kubeconfig, and none was found")?;
    let mut started = Vec::new();
    for context in credentials.contexts()? {
        let (mut own, (sender, result)) = (args.clone(), mpsc::channel());
        (own.via, own.dialling.context.context) = (ChosenVia::Apiserver, Some(context.clone()));
        std::thread::Builder::new()
            .spawn(move || sender.send(check(&own).map_err(|error| format!("{error:#}"))).is_ok())?;
        started.push((context, result));
    }
    let deadline = Instant::now() + LONGEST_CHECK;
    let clusters = Vec::from_iter(started.into_iter().map(|(context, result)| {
        let result = result.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        let result = result.unwrap_or_else(|_| Err(format!("its check did not end in {} s", LONGEST_CHECK.as_secs())));
        CheckedCluster { context, list: result.unwrap_or_else(|why| crate::diagnose::check::unreachable(&why)) }
    }));
    print_result(&match format {
        Format::Json => checklist::json_of_clusters(&clusters),
        _ => checklist::text_of_clusters(&clusters, args.detail(), Palette::for_stdout()),
    })?;
    Ok(ExitCode::from(u8::from(clusters.iter().any(|cluster| args.is_failed_by(&cluster.list)))))
}

fn check(args: &CheckArgs) -> Result<Checklist> {
    let runtime = runtime(MOST_DIALS_AT_ONCE)?;
    let checked = runtime.block_on(super::check(args, Plan::default(), None, |_| {})).map(|checked| checked.list);
    runtime.shutdown_background();
    checked
}
