//! The machine that `check` and `trace` run on: its kernel, and the handshakes that they make from it.

#[cfg(target_os = "linux")]
mod own_flow;
#[cfg(target_os = "linux")]
#[path = "linux.rs"]
mod system;
#[cfg(not(target_os = "linux"))]
#[path = "elsewhere.rs"]
mod system;

use std::cell::RefCell;

use anyhow::Result;
use socket2::Socket;

pub use self::system::find_apiserver;
use crate::{
    diagnose::lookup::{Dialler, Kernel},
    model::{Answer, Dial, Dialled, Query},
    observe::dial,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Search {
    ByName,
    /// Only one that `--pid` gives.
    OnlyChosen,
}

pub struct ThisHost {
    pub system: system::System,
    /// While a failed socket is held, its conntrack and neighbour entries can be looked up.
    failed_sockets: RefCell<Vec<Socket>>,
}

impl ThisHost {
    pub fn open() -> Result<Self> {
        Ok(Self { system: system::System::open()?, failed_sockets: RefCell::default() })
    }
}

impl Kernel for ThisHost {
    async fn ask(&self, query: Query) -> Answer {
        self.system.answer(query).await
    }
}

impl Dialler for ThisHost {
    async fn dial(&self, request: &Dial) -> Dialled {
        let dialling = dial::in_background(request.clone());
        let ((dialled, socket), flow) = self.system.watch(request.address, dialling).await;
        self.failed_sockets.borrow_mut().extend(socket);
        Dialled { flow: flow.map(Box::new), ..dialled }
    }
}
