//! Keeping a monitor's incidents in a ConfigMap, so that they outlast its pod with no volume.

use std::{
    cell::{Cell, RefCell},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::ConfigMap;
use tokio::{sync::Notify, time::timeout};

use crate::{
    model::ServiceName,
    observe::cluster::Credentials,
    state::{
        journal::Journal,
        snapshot::{self, Snapshot},
    },
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// A change is saved after this pause, in which the journal is written too.
const PAUSE: Duration = Duration::from_secs(1);
/// The pod that this one has replaced may have written last.
const COMPARE_EVERY: Duration = Duration::from_mins(1);
const TRIES_TO_RESTORE: usize = 3;

pub struct Backup {
    /// The ConfigMap's namespace and name.
    pub name: ServiceName,
    credentials: Credentials,
    folder: PathBuf,
    changed: Notify,
    /// A write would call a webhook that fails, and be counted as one of the outage's requests.
    is_blocked: Cell<bool>,
    error: RefCell<Option<String>>,
}

impl Backup {
    pub fn new(name: ServiceName, credentials: Credentials, folder: PathBuf) -> Self {
        Self { name, credentials, folder, changed: Notify::new(), is_blocked: false.into(), error: None.into() }
    }

    /// Only a folder with no journal is filled. If that fails, the next pod gets the incidents of both.
    pub async fn restore(&self) {
        let is_empty = || Journal::in_folder(&self.folder).last_seq() == 0;
        for _ in (0..TRIES_TO_RESTORE).take_while(|_| is_empty()) {
            let restoring = async { Ok(snapshot::restore(&data(&self.read().await?.1), &self.folder)?) };
            if self.attempt(restoring).await {
                return;
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    pub fn note_change(&self, is_blocked: bool) {
        self.is_blocked.set(is_blocked);
        self.changed.notify_one();
    }

    pub async fn keep_saved(&self) -> ! {
        loop {
            tokio::time::sleep(PAUSE).await;
            self.save().await;
            let _ = timeout(COMPARE_EVERY, self.changed.notified()).await;
        }
    }

    pub async fn save(&self) {
        let saving = async {
            let (api, mut stored) = self.read().await?;
            let (folder, earlier) = (self.folder.clone(), data(&stored));
            let latest = tokio::task::spawn_blocking(move || snapshot::take(&folder, &earlier)).await??;
            if stored.data.replace(latest.clone()) != Some(latest) {
                api.replace(self.name.parts().1, &Default::default(), &stored).await.map_err(reason)?;
            }
            Ok(())
        };
        if !self.is_blocked.get() {
            self.attempt(saving).await;
        }
    }

    pub fn limit(&self) -> Option<String> {
        let why = self.error.borrow().clone()?;
        Some(format!("Incidents would go with this pod, since the ConfigMap {} cannot be used: {why}", self.name))
    }

    async fn read(&self) -> Result<(kube::Api<ConfigMap>, ConfigMap)> {
        let (namespace, name) = self.name.parts();
        let api = kube::Api::namespaced(self.credentials.client().await?, namespace);
        let stored = api.get(name).await.map_err(reason)?;
        Ok((api, stored))
    }

    /// Says whether it worked.
    async fn attempt(&self, work: impl Future<Output = Result<()>>) -> bool {
        let result = timeout(TIMEOUT, work).await.unwrap_or_else(|_| Err(anyhow!("the API does not answer")));
        self.error.replace(result.as_ref().err().map(|error| format!("{error:#}")));
        result.is_ok()
    }
}

fn data(stored: &ConfigMap) -> Snapshot {
    stored.data.clone().unwrap_or_default()
}

fn reason(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("the API answers {} {}", status.code, status.reason),
        _ => anyhow!("the API does not answer"),
    }
}
