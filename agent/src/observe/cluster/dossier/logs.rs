//! Reading a bounded part of the logs of a failing target's pods.

use futures_util::future::join_all;

use super::requests::{PacedClient, Refusal};
use crate::model::{ContainerStatus, Log, LogLine, Part, PodObject, WallTime};

const MOST_PODS: usize = 3;
const MOST_CONTAINERS: usize = 2;
const END: &str = "tailLines=300&limitBytes=262144";
/// A Go program that rejects a flag says so in its first line, and then prints its usage.
const START: &str = "limitBytes=2048";

/// `named` is the pod that has failed, if that is known.
pub async fn read(client: &PacedClient, pods: &[PodObject], named: Option<&str>) -> Part<Log> {
    let mut pods = Vec::from_iter(pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()));
    pods.sort_by_key(|pod| (Some(pod.name()) != named, pod.status.holds("Ready").is_some()));
    let containers = pods.into_iter().take(MOST_PODS).flat_map(|pod| {
        // An init container that has done its work counts as ready.
        let inits = pod.status.init_container_statuses.iter().filter(|container| !container.ready);
        let have_run = inits
            .chain(&pod.status.container_statuses)
            .filter(|it| it.state.running.is_some() || it.last_exit().is_some());
        let mut own = Vec::from_iter(have_run);
        own.sort_by_key(|container| container.ready);
        own.into_iter().take(MOST_CONTAINERS).map(move |container| (pod, container))
    });
    join_all(containers.map(|(pod, container)| of_container(client, pod, container))).await.into_iter().collect()
}

async fn of_container(client: &PacedClient, pod: &PodObject, container: &ContainerStatus) -> Part<Log> {
    let path = format!("/api/v1/namespaces/{}/pods/{}/log", pod.metadata.namespace, pod.name());
    let get = async |is_previous: bool, extent: &str| {
        let url = format!("{path}?container={}&timestamps=true&previous={is_previous}&{extent}", container.name);
        client.get(&url, "*/*").await.map(|body| lines(&String::from_utf8_lossy(&body)))
    };
    let read = async {
        let mut all = Vec::new();
        if container.last_exit().is_some() {
            let is_previous = container.state.terminated.is_none();
            // The kubelet may have removed that container since.
            all = get(is_previous, START).await.unwrap_or_default();
            all.pop();
            let end = get(is_previous, END)
                .await
                .or_else(|why| if let Refusal::NotFound = why { Ok(Vec::new()) } else { Err(why) })?;
            all.retain(|line| !end.contains(line));
            all.extend(end);
        }
        if container.state.running.is_some() {
            all.extend(get(false, END).await?);
        }
        Ok(all)
    };
    let log = |lines| Part::Read(vec![Log { pod: pod.name().into(), container: container.name.clone(), lines }]);
    read.await.map_or_else(Refusal::part, log)
}

/// The kubelet puts its own time before each line.
pub fn lines(log: &str) -> Vec<LogLine> {
    let line = |line: &str| {
        let timed =
            line.split_once(' ').and_then(|(time, text)| Some((WallTime::try_from(time.to_owned()).ok()?, text)));
        LogLine { time: timed.map(|(time, _)| time), text: timed.map_or(line, |(_, text)| text).into() }
    };
    // In place of the log of a container that is gone, the kubelet gives its own error.
    log.lines().filter(|line| !line.starts_with("unable to retrieve container logs")).map(line).collect()
}
