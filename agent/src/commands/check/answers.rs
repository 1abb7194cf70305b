//! Answers the engine's queries until it has a result. Those that wait on a network run side by side.

use anyhow::Result;
use socket2::Socket;
use tokio::task::JoinSet;

use super::{
    host::Host,
    progress::{Progress, REDRAW_EVERY},
};
use crate::{
    diagnose::{Engine, Input, Output, Setup},
    model::{Answer, CheckRequest, Checklist, Dial, Dialled, Query},
    observe::{
        cluster::relay::{self, HasTunnel},
        dial::dial,
        now,
    },
};

pub async fn drive(request: CheckRequest, mut host: Host, client: Option<kube::Client>) -> Result<Checklist> {
    let (mut engine, mut running, mut progress) = (Engine::new(Setup::default()), JoinSet::new(), Progress::start());
    // While a failed socket is held, its conntrack and neighbour entries can be looked up.
    let (mut failed_sockets, mut done, has_tunnel) = (Vec::new(), 0, HasTunnel::default());
    engine.handle(Input::Check(request.into()), now());
    loop {
        let (query, answer) = match engine.poll() {
            Some(Output::Checked(list)) => return Ok(list),
            Some(Output::Query(Query::Kernel(netns, query))) => {
                (Query::Kernel(netns, query), host.answer(netns, query).await)
            }
            Some(Output::Query(query)) => {
                running.spawn(ask(query, client.clone(), has_tunnel.clone()));
                continue;
            }
            Some(_) => continue,
            None => {
                progress.show(done, running.len());
                let Ok(next) = tokio::time::timeout(REDRAW_EVERY, running.join_next()).await else { continue };
                let (query, answer, socket) = next.expect("the engine waits for an answer")??;
                failed_sockets.extend(socket);
                done += 1;
                (query, answer)
            }
        };
        engine.handle(Input::Answer(query, answer), now());
    }
}

async fn ask(
    query: Query,
    client: Option<kube::Client>,
    has_tunnel: HasTunnel,
) -> Result<(Query, Answer, Option<Socket>)> {
    let (answer, socket) = match (&query, &client) {
        (Query::Relay(request), Some(client)) => {
            (Answer::Relayed(relay::relay(client, request, &has_tunnel).await), None)
        }
        (Query::Dial(request @ Dial { through: Some(pod), .. }), Some(client)) => {
            let outcome = relay::forward(client, request.clone(), pod).await;
            (Answer::Dialled(Dialled { outcome, source: None, flow: None }), None)
        }
        (Query::Dial(request), _) => {
            let request = request.clone();
            let (dialled, socket) = tokio::task::spawn_blocking(move || dial(&request)).await?;
            (Answer::Dialled(dialled), socket)
        }
        _ => (Answer::Unavailable, None),
    };
    Ok((query, answer, socket))
}
