//! What the agent refuses, what it gives up, and what others cannot do to it.

use std::{
    io::Write,
    net::TcpStream,
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Command,
};

use hookwatch_lab::{
    Agent, Daemon, Dialer, Family, Net,
    agent::{Events, Place},
    api::http,
    netns::output,
    program, until,
};
use nix::sys::signal::Signal;

#[test]
fn with_no_flag_it_uses_the_default_places() {
    let net = Net::create();
    let mut dialer = Dialer::apiserver(&net);
    let mut command = net.host.command_after(
        "mount -t tmpfs run /run; mount -t tmpfs lib /var/lib; umount -R /sys/fs/cgroup",
        program("hookwatch"),
    );
    let agent = Place::new(&net).start_command(command.arg("run").env("HOOKWATCH_CGROUP", &net.cgroup.name));
    let started = &agent.all()[0];
    assert_eq!(started["ranges"].to_string(), r#"["10.96.0.0/16","fd00:96::/112"]"#);
    let limits = started["limits"].as_array().unwrap();
    assert!(limits.len() == 1 && limits[0].to_string().contains("not a Go program"), "{limits:?}");
    net.host.sh("ip route del default");
    dialer.dial(Family::V4.cluster_ip(1));
    agent.verdict(Family::V4.cluster_ip(1)).expect("no_route");
    assert_eq!(http(&net.host, 9447, "GET", "/healthz").unwrap().body, "ok\n");
    let mut tail = net.host.command("nsenter");
    assert!(
        output(
            tail.args(["-m", "-t", &agent.daemon.pid().to_string()])
                .arg(program("hookwatch"))
                .args(["tail", "--no-follow"])
        )
        .contains("flow_failed")
    );
}

#[test]
fn what_keeps_it_from_starting_is_said_once_with_status_2() {
    let net = Net::create();
    let (place, _busy) = (Place::new(&net), net.host.enter(|| std::net::TcpListener::bind("127.0.0.1:9000").unwrap()));
    let mut powerless = net.host.command("setpriv");
    powerless.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(program("hookwatch")).arg("run");
    let mut no_btf = net.host.command_after("mount -t tmpfs none /sys/kernel/btf", program("hookwatch"));
    no_btf.arg("run");
    let kubeconfig = format!("--kubeconfig={}", net.write("kubeconfig", "kind: Config\nusers: TOP-SECRET\n").display());
    let cases = [
        (powerless, "run it as root"),
        (no_btf, "CONFIG_DEBUG_INFO_BTF"),
        (place.command(&["run", "--cidr=10.96.0.0"]), "not a CIDR"),
        (place.command(&["run", "--listen=127.0.0.1:9000"]), "choose another with --listen"),
        (place.command(&["run", "--pid=4194999"]), "there is no process"),
        (place.command(&["run", "--connect-stall=soon"]), "write it like 250ms"),
        (place.command(&["run", &kubeconfig]), "kubeconfig: line 2: users should be"),
        (place.command(&["status"]), "no agent is running"),
        (place.command(&["check"]), "nothing to check"),
    ];
    for (mut command, message) in cases {
        let output = place.apply(&mut command).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2)
                && output.stdout.is_empty()
                && said.matches(message).count() == 1
                && !said.contains("SECRET"),
            "{message}: {output:?}"
        );
    }
}

#[test]
fn under_nohup_it_outlives_its_terminal() {
    let net = Net::create();
    let (place, mut dialer) = (Place::new(&net), Dialer::apiserver(&net));
    let agent = place.start_command(place.apply(net.host.command("nohup").arg(program("hookwatch")).arg("run")));
    agent.daemon.signal(Signal::SIGHUP);
    dialer.dial(Family::V4.cluster_ip(1));
    agent.verdict(Family::V4.cluster_ip(1)).expect("no_service_rule");
}

fn is_loaded(program: u64) -> bool {
    const BPF_PROG_GET_NEXT_ID: libc::c_int = 11;
    let mut ids = [program as u32 - 1, 0];
    // SAFETY: the kernel reads the first number and writes the second.
    unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_GET_NEXT_ID, ids.as_mut_ptr(), 8) };
    u64::from(ids[1]) == program
}

#[test]
fn nothing_stays_attached_and_no_privilege_stays_unneeded() {
    let net = Net::create();
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut agent = Agent::start(&net, &[]);
        for thread in std::fs::read_dir(format!("/proc/{}/task", agent.daemon.pid())).unwrap().flatten() {
            let status = std::fs::read_to_string(thread.path().join("status")).unwrap();
            // BPF, SYS_ADMIN, SYS_PTRACE, NET_ADMIN and DAC_READ_SEARCH.
            assert!(status.contains("CapPrm:\t0000008000281004") && status.contains("NoNewPrivs:\t1"), "{status}");
        }
        let programs = agent.daemon.fdinfo("prog_id");
        assert!(!programs.is_empty() && programs.iter().all(|program| is_loaded(*program)));
        agent.daemon.signal(signal);
        agent.daemon.wait();
        until("the programs to go", || !programs.iter().any(|program| is_loaded(*program)));
    }
}

#[test]
fn sys_admin_is_given_up_unless_the_kernels_uprobes_need_it() {
    const SYS_ADMIN: u64 = 1 << 21;
    let net = Net::create();
    let _apiserver = hookwatch_lab::stand_in::StandIn::start(&net);
    for (flags, is_kept) in [(&["--drop-sys-admin"][..], false), (&["--drop-sys-admin", "--oldest-kernel"], true)] {
        let agent = Agent::start(&net, flags);
        let status = std::fs::read_to_string(format!("/proc/{}/status", agent.daemon.pid())).unwrap();
        let permitted = status.lines().find_map(|line| line.strip_prefix("CapPrm:\t")).unwrap();
        assert_eq!(u64::from_str_radix(permitted, 16).unwrap() & SYS_ADMIN != 0, is_kept, "{flags:?}");
        agent.await_metric("calls_watched", &[], 1);
    }
}

#[test]
fn a_seccomp_profile_that_forbids_bpf_is_named_as_the_cause() {
    use std::os::unix::process::CommandExt;
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_bpf as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let forbid_bpf = move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the kernel only reads the program, which outlives the call.
        let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
        Ok(nix::errno::Errno::result(result).map(drop)?)
    };
    let net = Net::create();
    let mut command = hookwatch_lab::agent::Place::new(&net).command(&["run"]);
    // SAFETY: the closure makes one system call and allocates nothing.
    let refusal = unsafe { command.pre_exec(forbid_bpf) }.output().unwrap();
    let error = String::from_utf8_lossy(&refusal.stderr);
    assert!(refusal.status.code() == Some(2) && error.contains("seccomp") && !error.contains("locked"), "{error}");
}

#[test]
fn the_socket_is_for_root_and_one_group_and_http_is_bounded() {
    let net = Net::create();
    let copy = net.fresh("hookwatch");
    output(Command::new("cp").arg(program("hookwatch")).arg(&copy));
    for (flags, mode, allowed) in [(&[][..], 0o600, false), (&["--socket-group=4321"], 0o660, true)] {
        let agent = Agent::start(&net, flags);
        assert_eq!(std::fs::metadata(&agent.place.socket).unwrap().mode() & 0o777, mode);
        for (group, allowed) in [(4321, allowed), (4322, false)] {
            let output = agent
                .place
                .apply(Command::new(&copy).uid(65534).gid(group).args(["tail", "--no-follow"]))
                .output()
                .unwrap();
            assert_eq!(
                (output.status.success(), String::from_utf8_lossy(&output.stderr).contains("no permission")),
                (allowed, !allowed)
            );
        }
    }

    let agent = Agent::start(&net, &[]);
    let (port, before) = (agent.place.port, agent.daemon.descriptors());
    let code = |method, path: &str| http(&net.host, port, method, path).map(|reply| reply.code).ok();
    assert_eq!([code("POST", "/metrics"), code("GET", "/etc/passwd")], [Some(405), Some(404)]);
    assert_ne!(code("GET", &format!("/metrics?{}", "x".repeat(40_000))), Some(200));
    let mut idle =
        net.host.enter(|| Vec::from_iter((0..200).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap())));
    idle.iter_mut().for_each(|stream| _ = stream.write(b"GET /met"));
    assert_eq!(code("GET", "/healthz"), Some(200));
    assert!(agent.daemon.descriptors() <= before + 64);
    until("idle connections to be closed", || agent.daemon.descriptors() == before);
}

#[test]
fn a_processs_name_and_arguments_reach_no_terminal_and_hold_nothing_up() {
    let net = Net::create();
    let (name, place) = ("a\x1b[2J\u{9b}\n\"\u{202e}", Place::new(&net));
    let agent = place.start(&["--process", name]);
    let pipe = net.fresh("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::all()).unwrap();
    let mut command = net.host.command(Dialer::executable(net.folder(), name));
    net.cgroup.contain(&mut command).env("HTTPS_PROXY", "\x1b]0;title\x07");
    command.args(["dialer", "--service-cluster-ip-range=0.0.0.0/0", "--openshift-config=/dev/zero"]);
    command.arg("--egress-selector-config-file").arg(&pipe).args(["--etcd-servers=x:443", &"x".repeat(100_000)]);
    let mut dialer = Dialer::start(&mut command, net.folder());
    for number in 100..400 {
        dialer.ask(&format!("pend {} 1", Family::V4.cluster_ip(number)));
    }
    agent.first(|event| event["process"] == name && event.is("flow_stalled"));
    until("the addresses beyond the limit", || agent.find_metric("stalled_flows", &["\"other\""]) > Some(0));
    assert!(place.status()["targets"].as_array().unwrap().len() <= 257);

    for arguments in
        [&["tail", "--no-follow", "-otext"][..], &["tail", "--no-follow"], &["status", "-otext"], &["status"]]
    {
        let printed = output(&mut place.command(arguments));
        assert!(
            printed.contains("\\u009b")
                && !printed.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'),
            "{arguments:?}"
        );
    }
}

#[test]
fn a_process_that_ends_before_it_can_be_read_is_still_reported() {
    let net = Net::create();
    let mut daemon = Daemon::piped(&mut Place::new(&net).command(&["run", "--cidr=10.96.0.0/16"]), net.folder());
    let events = Events::collect(daemon.child.stdout.take().unwrap());
    events.first(|event| event.is("started"));
    net.host.sh("ip route del default");
    daemon.signal(Signal::SIGSTOP);
    Dialer::apiserver(&net).dial(Family::V4.cluster_ip(1));
    daemon.signal(Signal::SIGCONT);
    events.verdict(Family::V4.cluster_ip(1)).expect("no_route");
    events.first(|event| event.is("process_lost"));
}
