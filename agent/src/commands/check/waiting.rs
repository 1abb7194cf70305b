//! `check --wait`: checks again and again, until all works or the time is up.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep, timeout_at};

use super::{CheckArgs, check};
use crate::{
    model::{Checklist, Plan, Process},
    report::checklist,
};

const PAUSE: Duration = Duration::from_millis(500);

/// The first round is never cut short, so that there are always findings to show.
pub async fn until_all_works(
    args: &CheckArgs,
    plan: &Plan,
    apiserver: Option<&Process>,
    patience: Duration,
) -> Result<Checklist> {
    let round = async || anyhow::Ok(check(args, plan.clone(), apiserver.cloned(), |_| {}).await?.list);
    let deadline = Instant::now() + patience;
    let (mut list, mut said) = (round().await?, String::new());
    while args.is_failed_by(&list) {
        let awaited = checklist::awaited(&list);
        if awaited != said {
            eprint!("{awaited}");
            said = awaited;
        }
        let next_round = async {
            sleep(PAUSE).await;
            round().await
        };
        let Ok(next) = timeout_at(deadline, next_round).await else { break };
        list = next?;
    }
    Ok(list)
}
