//! What `check` asks of the machine that it runs on. Only Linux can answer.

pub use self::system::Host;

#[cfg(target_os = "linux")]
mod system {
    use anyhow::Result;

    use crate::{
        commands::{
            check::CheckArgs,
            local_apiserver::{self, Search},
        },
        model::{Answer, KernelQuery, Netns, Process},
        observe::network::Networks,
    };

    pub struct Host(Networks);

    impl Host {
        /// Also moves to its network namespace, so this must be the only thread.
        pub fn find_apiserver(args: &CheckArgs) -> Result<Option<Process>> {
            // Files describe a cluster to be, which an apiserver that runs here is no part of.
            let search = if args.from.is_empty() && args.dialling.context.context.is_none() {
                Search::ByName
            } else {
                Search::OnlyChosen
            };
            local_apiserver::find_and_enter(&args.dialling.selection, search)
        }

        pub fn open() -> Result<(Self, Netns)> {
            Networks::new().map(|networks| (networks.home, networks)).map(|(home, networks)| (Self(networks), home))
        }

        pub async fn answer(&mut self, netns: Netns, query: KernelQuery) -> Answer {
            self.0.answer(netns, query).await
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use anyhow::Result;

    use crate::{
        commands::check::CheckArgs,
        model::{Answer, KernelQuery, Netns, Process},
    };

    pub struct Host;

    impl Host {
        pub fn find_apiserver(_: &CheckArgs) -> Result<Option<Process>> {
            Ok(None)
        }

        pub fn open() -> Result<(Self, Netns)> {
            Ok((Self, Netns::default()))
        }

        pub async fn answer(&mut self, _: Netns, _: KernelQuery) -> Answer {
            Answer::Unavailable
        }
    }
}
