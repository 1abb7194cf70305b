//! From the steps of Go's HTTP transport to how far each call has got, and on which socket.
//!
//! A call that finds no idle connection queues a request for one, and another goroutine dials. The call
//! takes whichever connection is ready first, and the dial then goes on without it.

use std::{collections::HashMap, net::SocketAddr};

use super::record::TransportStep;
use crate::model::{CallId, CallStage, CallWay, Moment};

/// For each table. One that is full is emptied, and the calls then under way lose their ties.
const MOST_ENTRIES: usize = 16_384;
/// After this many requests in a row whose connection cannot be read, Go's structures must have changed.
const MOST_UNREADABLE: u32 = 8;

#[derive(Debug, Default)]
struct Dial {
    /// The call that asked for it, and that call's request for a connection.
    wanted_by: Option<(CallId, u64)>,
    tunnelled_to: Option<SocketAddr>,
}

/// A call that has had to wait for a connection.
#[derive(Debug)]
struct WaitingCall {
    request: u64,
    way: CallWay,
    /// The connection that its own dial has made.
    connection: Option<u64>,
}

/// The keys that are numbers are addresses in the apiserver, which Go reuses.
#[derive(Debug, Default)]
pub struct Connections {
    waiting: HashMap<CallId, WaitingCall>,
    /// The call that has queued each request for a connection.
    requests: HashMap<u64, CallId>,
    /// By the goroutine that dials.
    dials: HashMap<u64, Dial>,
    /// Where each connection through a tunnel leads.
    far_ends: HashMap<u64, SocketAddr>,
    unreadable_in_a_row: u32,
}

fn insert_bounded<V>(table: &mut HashMap<u64, V>, key: u64, value: V) {
    if table.len() >= MOST_ENTRIES {
        table.clear();
    }
    table.insert(key, value);
}

impl Connections {
    pub fn are_unreadable(&self) -> bool {
        self.unreadable_in_a_row >= MOST_UNREADABLE
    }

    /// For a call that has ended.
    pub fn forget(&mut self, id: CallId) {
        if let Some(call) = self.waiting.remove(&id)
            && self.requests.get(&call.request) == Some(&id)
        {
            self.requests.remove(&call.request);
        }
    }

    /// `call` is the one under way on that goroutine. Returns the call that has got further, if any has.
    pub fn take(
        &mut self,
        goroutine: u64,
        call: Option<CallId>,
        step: TransportStep,
        at: Moment,
    ) -> Option<(CallId, CallWay)> {
        match step {
            TransportStep::DialQueued { request } => {
                self.requests.remove(&request);
                let (id, way) =
                    (call?, CallWay { stage: CallStage::Dialling, since: at, socket: None, tunnelled_to: None });
                self.forget(id);
                self.requests.insert(request, id);
                self.waiting.insert(id, WaitingCall { request, way, connection: None });
                Some((id, way))
            }
            TransportStep::DialBegan { request } => {
                let wanted_by = self.requests.get(&request).map(|id| (*id, request));
                insert_bounded(&mut self.dials, goroutine, Dial { wanted_by, tunnelled_to: None });
                None
            }
            TransportStep::Connect(socket) => {
                self.advance(goroutine, CallStage::Dialling, at, |call| call.way.socket = Some(socket))
            }
            TransportStep::TunnelAsked(address) => {
                self.dials.get_mut(&goroutine)?.tunnelled_to = address;
                self.advance(goroutine, CallStage::AskingTunnel, at, |call| call.way.tunnelled_to = address)
            }
            TransportStep::Handshake { connection, socket } => {
                match self.dials.get(&goroutine).and_then(|dial| dial.tunnelled_to) {
                    Some(address) => insert_bounded(&mut self.far_ends, connection, address),
                    None => drop(self.far_ends.remove(&connection)),
                }
                self.advance(goroutine, CallStage::Handshaking, at, |call| {
                    call.connection = Some(connection);
                    call.way.socket = socket.or(call.way.socket);
                })
            }
            TransportStep::Send { connection, socket, protocol } => {
                let id = call?;
                self.unreadable_in_a_row = if connection == 0 { self.unreadable_in_a_row.saturating_add(1) } else { 0 };
                let is_new = self.waiting.get(&id).is_some_and(|call| call.connection == Some(connection));
                // The call stays known, since its function is entered again if its stack has to grow.
                self.waiting.entry(id).and_modify(|call| call.way.stage = CallStage::Sent { protocol, is_new });
                let tunnelled_to = self.far_ends.get(&connection).copied();
                Some((id, CallWay { stage: CallStage::Sent { protocol, is_new }, since: at, socket, tunnelled_to }))
            }
        }
    }

    /// Moves on the call that a goroutine dials for, if it still waits for that dial.
    fn advance(
        &mut self,
        goroutine: u64,
        stage: CallStage,
        at: Moment,
        note: impl FnOnce(&mut WaitingCall),
    ) -> Option<(CallId, CallWay)> {
        let (id, request) = self.dials.get(&goroutine)?.wanted_by?;
        let still_waits =
            |call: &&mut WaitingCall| call.request == request && !matches!(call.way.stage, CallStage::Sent { .. });
        let call = self.waiting.get_mut(&id).filter(still_waits)?;
        (call.way.stage, call.way.since) = (stage, at);
        note(call);
        Some((id, call.way))
    }
}

#[cfg(test)]
mod tests {
    use super::{TransportStep::*, *};
    use crate::model::Protocol;

    const CALLER: u64 = 1;
    const DIALLER: u64 = 2;

    fn send(connection: u64) -> TransportStep {
        Send { connection, socket: None, protocol: Protocol::Http1 }
    }

    /// Each step is given twice, as when a stack grows.
    fn take(connections: &mut Connections, goroutine: u64, call: u64, step: TransportStep) -> Option<CallWay> {
        let call = (goroutine == CALLER).then_some(CallId(call));
        let [first, second] = [(); 2].map(|()| connections.take(goroutine, call, step, Moment::default()));
        assert_eq!(first, second);
        first.map(|(_, way)| way)
    }

    #[test]
    fn a_call_follows_its_own_dial_until_it_gets_any_connection() {
        let (mut all, pod) = (Connections::default(), "10.0.0.1:8443".parse().ok());
        let sent = |is_new| CallStage::Sent { protocol: Protocol::Http1, is_new };
        take(&mut all, CALLER, 1, DialQueued { request: 7 });
        take(&mut all, DIALLER, 1, DialBegan { request: 7 });
        assert_eq!(take(&mut all, DIALLER, 1, TunnelAsked(pod)).unwrap().stage, CallStage::AskingTunnel);
        assert_eq!(
            take(&mut all, DIALLER, 1, Handshake { connection: 8, socket: None }).unwrap().stage,
            CallStage::Handshaking
        );
        let way = take(&mut all, CALLER, 1, send(8)).unwrap();
        assert_eq!((way.stage, way.tunnelled_to), (sent(true), pod));
        all.forget(CallId(1));

        take(&mut all, CALLER, 2, DialQueued { request: 7 });
        take(&mut all, DIALLER, 2, DialBegan { request: 7 });
        let way = take(&mut all, CALLER, 2, send(8)).unwrap();
        assert_eq!((way.stage, way.tunnelled_to), (sent(false), pod));
        // Its dial goes on, and Go gives the new connection the memory of the old.
        assert_eq!(take(&mut all, DIALLER, 2, Handshake { connection: 8, socket: None }), None);
        assert_eq!(take(&mut all, CALLER, 3, send(8)).unwrap().tunnelled_to, None);
        all.forget(CallId(2));
        assert!(all.waiting.is_empty() && all.requests.is_empty());
    }
}
