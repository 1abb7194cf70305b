//! Gathering dossiers. Nothing here is watched, so a healthy cluster pays nothing for it.

pub mod logs;
mod of_one_target;
mod requests;
mod secrets;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender},
    time::{Instant, timeout},
};

use self::{
    of_one_target::Gathering,
    requests::{Lists, PacedClient},
};
use super::Credentials;
use crate::model::{Dossier, DossierRequest};

/// The time between two requests, however many targets fail. A command that someone waits for may be quicker.
const GAP_OF_A_DAEMON: Duration = Duration::from_millis(100);
const GAP_OF_A_COMMAND: Duration = Duration::from_millis(20);
/// A command does without what it has not asked for by then.
const PATIENCE_OF_A_COMMAND: Duration = Duration::from_secs(4);
/// A daemon closes its connection after this long with no target that fails.
const IDLE: Duration = Duration::from_secs(90);
const AT_ONCE: usize = 4;
/// For more targets than this in one namespace, its objects are listed once for all of them.
const FEW_TARGETS: usize = 3;

/// What may be read besides the objects that hold no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ObjectsOnly,
    AlsoLogs,
    /// Whatever the credentials allow, with the Secrets and ConfigMaps that the pods mount.
    Everything,
}

pub type Gathered = (Arc<str>, Dossier);

/// Answers each request once, for as long as the engine runs.
pub async fn serve(
    credentials: Credentials,
    access: Access,
    mut requests: UnboundedReceiver<DossierRequest>,
    answers: UnboundedSender<Gathered>,
) {
    let mut client = None;
    loop {
        let mut batch = Vec::new();
        match timeout(IDLE, requests.recv_many(&mut batch, usize::MAX)).await {
            Ok(0) => return,
            Ok(_) if client.is_none() => {
                client = credentials.client().await.ok().map(|client| PacedClient::new(client, GAP_OF_A_DAEMON, None))
            }
            Ok(_) => {}
            Err(_) => client = None,
        }
        let answer = |gathered| drop(answers.send(gathered));
        match &client {
            Some(client) => gather(client, access, batch, &answer).await,
            None => batch.into_iter().for_each(|request| answer((request.target, Dossier::default()))),
        }
    }
}

/// For a command that runs with its caller's rights.
pub async fn gather_once(client: kube::Client, requests: Vec<DossierRequest>) -> Vec<Gathered> {
    let client = PacedClient::new(client, GAP_OF_A_COMMAND, Some(Instant::now() + PATIENCE_OF_A_COMMAND));
    let all = std::cell::RefCell::new(Vec::new());
    gather(&client, Access::Everything, requests, &|gathered| all.borrow_mut().push(gathered)).await;
    all.into_inner()
}

/// Each dossier is given to `answer` as soon as it is whole.
async fn gather(client: &PacedClient, access: Access, mut requests: Vec<DossierRequest>, answer: &dyn Fn(Gathered)) {
    requests.sort_by(|one, other| one.service.cmp(&other.service));
    let (cluster, is_a_disaster) = (&Lists::new(client), requests.len() > FEW_TARGETS);
    let of_namespace = async |requests: &[DossierRequest]| {
        let (namespace, is_shared) = (&Lists::new(client), requests.len() > FEW_TARGETS);
        let of_target = async |request| {
            let gathering = Gathering { request, access, cluster, namespace, is_shared, is_a_disaster };
            answer((request.target.clone(), Box::pin(gathering.dossier()).await));
        };
        stream::iter(requests).for_each_concurrent(AT_ONCE, of_target).await;
    };
    let namespaces = requests.chunk_by(|one, next| one.service.parts().0 == next.service.parts().0);
    stream::iter(namespaces).for_each_concurrent(AT_ONCE, of_namespace).await;
}
