//! The apiserver whose way to the webhooks `check` and `trace` test.

use anyhow::Result;

use super::flags::Selection;
use crate::{
    model::Process,
    observe::{
        cluster::Caller,
        network,
        processes::{ChosenBy, Depth, Identity, Reading},
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Search {
    ByName,
    /// Only one that `--pid` gives.
    OnlyChosen,
}

/// Also moves to its network namespace, so this must be the only thread.
pub fn find_and_enter(selection: &Selection, search: Search) -> Result<Option<Process>> {
    let (selector, home) = (selection.selector()?, network::netns_of("self")?);
    let read = |identity: Identity| {
        if let Reading::Apiserver(process) = identity.read(Depth::Files) { Some(process) } else { None }
    };
    let chosen = selection.pids().map(|pid| selector.identify(pid, ChosenBy::Pid, home)).collect::<Result<Vec<_>>>()?;
    let process = chosen.into_iter().find_map(read).or_else(|| {
        let candidates = selector.candidates().into_iter().filter(|_| search == Search::ByName);
        let mut found: Vec<_> =
            candidates.filter_map(|pid| read(selector.identify(pid, ChosenBy::Name, home).ok()?)).collect();
        // One in another namespace may serve another cluster, so it counts only if nothing else is given.
        let is_the_only_lead = found.len() == 1
            && selection.cidr.is_empty()
            && selection.api.credentials(Caller::Person { context: None }).is_none();
        found.retain(|process| process.netns == home || is_the_only_lead);
        found.into_iter().next()
    });
    if let Some(process) = process.as_ref().filter(|process| process.netns != home) {
        network::enter(process.pid)?;
    }
    Ok(process)
}
