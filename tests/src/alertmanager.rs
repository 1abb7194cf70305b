//! A real Alertmanager, and the pager that it calls.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::{Daemon, Net, api::http, program};

pub const PORT: u16 = 9093;

pub struct Alertmanager {
    pages: Arc<Mutex<Vec<Value>>>,
    _daemon: Daemon,
}

impl Alertmanager {
    /// It pages for critical alerts alone, and groups none, so that a second alert would be a second page.
    pub fn start(net: &Net) -> Self {
        let pager = net.host.enter(|| TcpListener::bind("127.0.0.1:0").unwrap());
        let webhook = json!({"url": format!("http://{}", pager.local_addr().unwrap()), "send_resolved": false});
        let critical = json!({"receiver": "pager", "matchers": ["severity=critical"]});
        let config = json!({
            "route": {"receiver": "nobody", "group_by": ["..."], "group_wait": "1s", "group_interval": "5s", "routes": [critical]},
            "receivers": [{"name": "nobody"}, {"name": "pager", "webhook_configs": [webhook]}],
        });
        // Debian's build reads its templates from /usr/share, and it is only unpacked.
        let file = program("prometheus-alertmanager").canonicalize().unwrap();
        let share = file.ancestors().nth(2).unwrap().join("share");
        let mut command = net.host.command_after(&format!("mount --bind {} /usr/share", share.display()), file);
        command.arg("--config.file").arg(net.write("alertmanager.yml", config.to_string()));
        command.arg("--storage.path").arg(net.fresh("alerts"));
        command.args([&format!("--web.listen-address=127.0.0.1:{PORT}"), "--cluster.listen-address="]);
        let mut daemon = Daemon::start(&mut command, net.folder());
        daemon.await_ready("Alertmanager", |_| http(&net.host, PORT, "GET", "/-/ready").is_ok());

        let pages = Arc::<Mutex<Vec<Value>>>::default();
        let received = pages.clone();
        std::thread::spawn(move || {
            for mut caller in pager.incoming().flatten() {
                let mut request = BufReader::new(&caller);
                (&mut request).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
                let body = serde_json::Deserializer::from_reader(request).into_iter::<Value>().next().unwrap().unwrap();
                received.lock().unwrap().extend(body["alerts"].as_array().unwrap().clone());
                caller.write_all(b"HTTP/1.0 200 OK\r\n\r\n").unwrap();
            }
        });
        Self { pages, _daemon: daemon }
    }

    pub fn pages(&self) -> Vec<Value> {
        self.pages.lock().unwrap().clone()
    }
}
