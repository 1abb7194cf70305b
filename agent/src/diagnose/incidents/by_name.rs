//! Finding the latest incidents of a target among thousands.

use std::collections::BTreeMap;

use crate::model::{TargetKey, WallTime};

/// Incidents that share a name overlap only if they are of several network namespaces, or of several `url` webhooks.
const MOST_OVERLAPPING: usize = 8;

/// For each name, the starts of its incidents in order, each with its place in the caller's list.
#[derive(Default)]
pub struct ByName(BTreeMap<TargetKey<'static>, Vec<(WallTime, usize)>>);

impl ByName {
    pub fn add(&mut self, keys: &[TargetKey<'static>], start: WallTime, place: usize) {
        for key in keys {
            let starts = self.0.entry(key.clone()).or_default();
            if let Err(before) = starts.binary_search(&(start, place)) {
                starts.insert(before, (start, place));
            }
        }
    }

    /// The place of the latest incident that has one of these names, had begun by that time, and fits.
    pub fn latest(&self, keys: &[TargetKey], time: WallTime, fits: impl Fn(usize) -> bool) -> Option<usize> {
        let all: &BTreeMap<TargetKey, _> = &self.0;
        let latest_of = |key| {
            let starts = all.get(key)?;
            let begun = &starts[..starts.partition_point(|(start, _)| *start <= time)];
            begun.iter().rev().take(MOST_OVERLAPPING).find(|(_, place)| fits(*place))
        };
        keys.iter().filter_map(latest_of).max().map(|(_, place)| *place)
    }
}
