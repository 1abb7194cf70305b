//! A TCP load balancer, which gives each new connection to the next server that takes it.

use std::{
    io::copy,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
};

use crate::Netns;

/// The servers are ports on the namespace's loopback.
pub fn start(netns: &Netns, address: SocketAddr, ports: Vec<u16>) {
    let (listener, netns) = (netns.enter(|| TcpListener::bind(address).unwrap()), netns.clone());
    std::thread::spawn(move || {
        let mut turns = ports.iter().cycle();
        for client in listener.incoming().flatten() {
            let connect = |port: &u16| netns.enter(|| TcpStream::connect(("127.0.0.1", *port))).ok();
            if let Some(server) = turns.by_ref().take(ports.len()).find_map(connect) {
                pass_on(&client, &server);
                pass_on(&server, &client);
            }
        }
    });
}

pub fn pass_on(from: &TcpStream, to: &TcpStream) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let _ = copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Both);
    });
}
