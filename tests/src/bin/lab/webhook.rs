//! An admission and conversion webhook on rustls. The object under review says how to behave.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    time::Duration,
};

use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    version::{TLS12, TLS13},
};
use serde_json::{Value, json};

pub fn serve(address: (&str, u16), pem: &str, version: &str, tickets: bool) {
    let builder = ServerConfig::builder_with_provider(hookwatch_lab::api::tls_provider())
        .with_protocol_versions(&[if version == "1.2" { &TLS12 } else { &TLS13 }]);
    let (chain, key) = (vec![CertificateDer::from_pem_file(pem).unwrap()], PrivateKeyDer::from_pem_file(pem).unwrap());
    let mut config = builder.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap();
    if tickets {
        config.ticketer = rustls::crypto::ring::Ticketer::new().unwrap();
    } else {
        config.send_tls13_tickets = 0;
    }
    let (config, listener) = (Arc::new(config), TcpListener::bind(address).unwrap());
    println!("listening");
    for stream in listener.incoming().flatten() {
        let tls = ServerConnection::new(config.clone()).unwrap();
        std::thread::spawn(move || converse(StreamOwned::new(tls, stream)));
    }
}

fn converse(stream: StreamOwned<ServerConnection, TcpStream>) -> io::Result<()> {
    stream.sock.set_nodelay(true)?;
    let mut stream = BufReader::new(stream);
    loop {
        let head: Vec<_> = (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let Some(length) = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok()) else {
            break;
        };
        let mut body = vec![0; length];
        stream.read_exact(&mut body)?;
        let review: Value = serde_json::from_slice(&body)?;
        let request = &review["request"];
        let asked = |name: &str| request["object"]["data"][name].as_str().map_or(0, |number| number.parse().unwrap());
        if asked("sleep") > 0 {
            println!("sleeping");
            std::thread::sleep(Duration::from_millis(asked("sleep")));
        }
        let mut converted = request["objects"].as_array().cloned().unwrap_or_default();
        converted.iter_mut().for_each(|object| object["apiVersion"] = request["desiredAPIVersion"].clone());
        let response = json!({"uid": request["uid"], "allowed": true, "convertedObjects": converted, "result": {"status": "Success"}});
        let answer = json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response})
            .to_string()
            + &" ".repeat(asked("answer") as usize);
        stream.get_mut().write_all(
            format!(
                "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{answer}",
                answer.len()
            )
            .as_bytes(),
        )?;
        stream.get_mut().flush()?;
        stream
            .get_ref()
            .sock
            .set_read_timeout(Some(Duration::from_millis(asked("close"))).filter(|idle| !idle.is_zero()))?;
    }
    stream.get_mut().conn.send_close_notify();
    let StreamOwned { conn, sock } = stream.get_mut();
    conn.write_tls(sock).map(drop)
}
