//! Any other system runs no apiserver, and its routes do not matter.

use std::net::SocketAddr;

use anyhow::Result;

use super::Search;
use crate::{
    commands::flags::Selection,
    model::{Answer, Flow, Netns, Process, Query},
};

pub struct System {
    pub netns: Netns,
}

impl System {
    pub fn open() -> Result<Self> {
        Ok(Self { netns: Netns::default() })
    }

    pub async fn answer(&self, _: Query) -> Answer {
        Answer::Unavailable
    }

    pub async fn watch<T>(&self, _: SocketAddr, dialling: impl Future<Output = T>) -> (T, Option<Flow>) {
        (dialling.await, None)
    }
}

pub fn find_apiserver(_: &Selection, _: Search) -> Result<Option<Process>> {
    Ok(None)
}
