//! Real programs that stand at the far end of the apiserver's calls.

use std::{net::SocketAddr, path::Path};

use crate::{Daemon, Net, program};

/// Open Policy Agent in the pod namespace. It answers a POST to `/` with the policy's `main`.
pub fn opa(net: &Net, address: SocketAddr, certificate: &Path, policy: &str) -> Daemon {
    let mut command = net.pod.command(program("opa"));
    command.args(["run", "--server", "--skip-version-check", &format!("--addr={address}")]);
    command.arg("--tls-cert-file").arg(certificate).arg("--tls-private-key-file").arg(certificate);
    command.arg(net.write(&format!("policy-{}.rego", address.port()), format!("package system\n{policy}")));
    let mut server = Daemon::start(&mut command, net.folder());
    server.await_ready("OPA", |_| net.pod.enter(|| std::net::TcpStream::connect(address)).is_ok());
    server
}

pub const SQUID: &str = "192.0.2.254:3128";

/// squid on the router. `access` is the rest of its `http_access` line.
pub fn squid(net: &Net, access: &str, hosts: &str) -> Daemon {
    let settings = [
        &format!("http_port {SQUID}"),
        &format!("http_access {access}"),
        &format!("hosts_file {}", net.write("hosts", hosts).display()),
        "visible_hostname squid\ndns_nameservers 127.0.0.1\ndns_timeout 1 seconds\npid_filename none\naccess_log none\ncache_log /dev/null",
        "cache deny all\nmime_table /dev/null\nicon_directory /\nerror_directory /\nunlinkd_program /bin/true\npinger_enable off",
        "logfile_daemon /bin/true\nmax_filedescriptors 1024\ncache_mem 0",
    ];
    let mut command = net.router.command(program("squid"));
    command.args(["-N", "-d1", "-f"]).arg(net.write("squid.conf", settings.join("\n")));
    let mut server = Daemon::start(&mut command, net.folder());
    server.await_ready("squid", |server| server.log().contains("Accepting HTTP"));
    server
}
