//! The pod behind each connection that calls are sent on. Where the apiserver has dialled a ClusterIP, only
//! conntrack knows, and it is asked once for each connection.

use std::{collections::BTreeMap, net::SocketAddr};

use super::{carrier::CallRoute, known::Known};
use crate::diagnose::lookup::Path;
use crate::model::{CallSocket, Pid, Process};

/// A full table is emptied, and its connections are looked up again.
const MOST_CONNECTIONS: usize = 4096;

#[derive(Debug, Default)]
pub struct CallBackends(BTreeMap<(Pid, CallSocket), Option<SocketAddr>>);

impl CallBackends {
    /// Returns the path to look up, for a connection whose backend is not known yet.
    pub fn note(&mut self, process: &Process, socket: CallSocket, known: &Known) -> Option<Path> {
        let CallSocket::Open { asked, local, peer, .. } = socket else { return None };
        if peer != asked || self.0.contains_key(&(process.pid, socket)) {
            return None;
        }
        if self.0.len() >= MOST_CONNECTIONS {
            self.0.clear();
        }
        self.0.insert((process.pid, socket), None);
        Some(Path { source: Some(local), ..known.path(process, asked) })
    }

    pub fn found(&mut self, pid: Pid, socket: CallSocket, path: &Path) {
        // A ClusterIP that is translated out of sight is no backend.
        let backend = (!path.is_untranslated()).then(|| path.far_end());
        self.0.entry((pid, socket)).and_modify(|own| *own = backend);
    }

    pub fn of(&self, process: &Process, route: &CallRoute, known: &Known) -> Option<SocketAddr> {
        match route.own_socket() {
            Some(CallSocket::Open { asked, peer, .. }) if peer != asked => Some(peer),
            Some(socket @ CallSocket::Open { .. }) => *self.0.get(&(process.pid, socket))?,
            _ => route.destination().filter(|address| known.scope.service_range(process, *address).is_none()),
        }
    }
}
