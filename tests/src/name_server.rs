//! A name server on the router.

use std::net::UdpSocket;

use simple_dns::{CLASS, Packet, RCODE, ResourceRecord, rdata::RData};

use crate::{Net, sleep_ms};

/// With no error for its `code`, it answers 127.0.0.1 for every name.
pub fn name_server(net: &Net, address: &str, delay_ms: u64, code: RCODE) {
    net.router.sh(&format!("ip addr add {address}/32 dev lo"));
    let socket = net.router.enter(|| UdpSocket::bind((address, 53)).unwrap());
    std::thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            let mut reply = Packet::parse(&buffer[..length]).unwrap().into_reply();
            let question = reply.questions[0].clone();
            *reply.rcode_mut() = code;
            if code == RCODE::NoError && question.qtype == simple_dns::TYPE::A.into() {
                sleep_ms(delay_ms);
                reply.answers.push(ResourceRecord::new(
                    question.qname,
                    CLASS::IN,
                    1,
                    RData::A(std::net::Ipv4Addr::LOCALHOST.into()),
                ));
            }
            socket.send_to(&reply.build_bytes_vec().unwrap(), client).unwrap();
        }
    });
}
