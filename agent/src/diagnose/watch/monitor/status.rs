//! The monitor's state: the engine's, with what the monitor cannot see.

use std::collections::BTreeMap;

use strum::VariantArray;

use super::Monitor;
use crate::model::{ApiState, Moment, MonitorStatus, State, Status, WebhookKind, listed};

impl Monitor {
    pub fn status(&self, now: Moment) -> Status {
        let mut status = self.engine.status(now);
        let api_up = !matches!(self.api, ApiState::Unavailable(_)) || self.api_down_at.is_some();
        for row in &mut status.targets {
            row.state = match row.state {
                State::Idle if row.up == Some(true) => State::Ok,
                State::Ok if !api_up => State::Idle,
                state => state,
            };
        }
        status.targets.sort_by_key(|row| row.state);

        let apiservers = self.counting.latest.iter().flatten().map(|(read, _)| *read).sum();
        let counted = WebhookKind::VARIANTS
            .iter()
            .filter(|kind| kind.traits().has_counters && self.counting.baselines.has_begun());
        Status {
            calls_watched: api_up && self.counting.is_complete(),
            watched_kinds: counted.copied().collect(),
            limits: [self.limits(), status.limits].concat(),
            monitor: Some(MonitorStatus { api_up, apiservers, rounds: self.rounds }),
            ..status
        }
    }

    fn limits(&self) -> Vec<String> {
        let mut limits = Vec::new();
        if let ApiState::Read { forbidden } = &self.api
            && !forbidden.is_empty()
        {
            limits.push(format!("These credentials may not {}", forbidden.join(", nor ")));
        }
        match &self.counting.latest {
            Some(Err(why)) => limits.push(format!("Calls are not counted, since {why}")),
            Some(Ok((read, Some(all)))) if read < all => {
                limits.push(format!("Counts are lower bounds: only {read} of {all} apiservers are reached"))
            }
            Some(Ok((_, None))) => limits.push(
                "Counts may be lower bounds: the apiservers' Leases cannot be read, so their number is not known"
                    .into(),
            ),
            _ => {}
        }
        limits.extend(
            self.counting.gap.map(|(time, why)| format!("Counts from before {} are lower bounds: {why}", time.short())),
        );

        let mut skipped = BTreeMap::<_, Vec<_>>::new();
        for (name, history) in &self.histories {
            history.skipped.iter().for_each(|what| skipped.entry(what).or_default().push(name));
        }
        limits.extend(skipped.into_iter().map(|(what, names)| match names.split_at_checked(3) {
            Some((first, rest @ [_, ..])) => format!("{what} ({} and {} more)", listed(first), rest.len()),
            _ => format!("{what} ({})", listed(&names)),
        }));
        limits
    }
}
