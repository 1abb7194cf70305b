//! The paths of `check --from`, which are one input between them.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use walkdir::{DirEntry, WalkDir};

use crate::model::Plan;

const ENDINGS: [&str; 3] = ["yaml", "yml", "json"];

impl Plan {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut plan = Self::default();
        for path in paths {
            for file in plan.manifests_in(path)? {
                super::read(&file, |bytes| plan.add_file(&super::name(&file), bytes))?;
            }
        }
        // A file may be reached by two of the paths.
        let mut seen = BTreeSet::new();
        plan.webhooks.retain(|webhook| seen.insert((webhook.id.clone(), webhook.server.clone())));
        let left_out = String::from_iter(
            plan.left_out.iter().take(1).map(|(what, why)| format!(". Left out: {what}, since {why}")),
        );
        ensure!(
            paths.is_empty() || !plan.networks.is_empty() || !plan.webhooks.is_empty(),
            "{}: line 1: nothing to check: expected objects that configure webhooks, the kube-apiserver pod, or the cluster's \
             configuration for kubeadm, OpenShift, k3s, RKE2, k0s, kind, Talos or Cluster API{left_out}",
            Vec::from_iter(paths.iter().map(|path| super::name(path))).join(", ")
        );
        Ok(plan)
    }

    /// The path itself, unless it is a folder. Hidden files and folders, such as `.git`, hold no manifests.
    fn manifests_in(&mut self, path: &Path) -> Result<Vec<PathBuf>> {
        if !path.is_dir() {
            return Ok(vec![path.into()]);
        }
        let is_shown = |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        let mut manifests = Vec::new();
        for entry in WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_shown) {
            let entry = entry.with_context(|| format!("cannot read the folder {}", path.display()))?;
            let has_an_ending =
                entry.path().extension().is_some_and(|own| ENDINGS.iter().any(|it| own.eq_ignore_ascii_case(it)));
            if entry.file_type().is_file() && has_an_ending {
                manifests.push(entry.into_path());
            } else if !entry.file_type().is_dir() {
                self.left_out
                    .push((super::name(entry.path()), "it is no file that ends in .yaml, .yml or .json".into()));
            }
        }
        Ok(manifests)
    }
}
