//! What each kind of work costs on the bare host, under hookwatch and under its peers.

use std::collections::BTreeMap;

use hookwatch_lab::{
    Daemon, Dialer, Net,
    agent::Place,
    bpf::Statistics,
    net::{filter, serve},
    program, sleep_ms,
};

use super::{Sample, print_programs};

const ROUNDS: usize = 15;
/// `empty` is a program on the drop tracepoint that only returns.
const TOOLS: [&str; 6] = ["bare", "empty", "hookwatch", "tcpstates", "tcplife", "bpftrace"];
/// Only the watched process dials this port, which gives the peers their cheapest filter.
const PORT: u16 = 4443;

/// Follows the same connects, retransmissions and drops, for one process.
const SCRIPT: &str = r#"
tracepoint:sock:inet_sock_set_state /args->dport == PORT/ {
  if (args->newstate == 2 && pid == PID) { @began[(uint64)args->skaddr] = nsecs; }
  if (args->oldstate == 2 && @began[(uint64)args->skaddr]) {
    if (args->newstate == 1) { @ok = hist(nsecs - @began[(uint64)args->skaddr]); } else { printf("failed %d\n", args->sport); }
    delete(@began[(uint64)args->skaddr]);
  }
}
tracepoint:tcp:tcp_retransmit_skb /args->dport == PORT/ { printf("retransmit %d\n", args->sport); }
tracepoint:skb:kfree_skb { $sk = ((struct sk_buff *)args->skbaddr)->sk; if ($sk != 0 && @began[(uint64)$sk]) { printf("drop %d\n", args->reason); } }
"#;

struct Work {
    name: &'static str,
    watched: bool,
    command: String,
    count: usize,
}

fn start(tool: &str, net: &Net, watched: u32) -> Option<Daemon> {
    let port = PORT.to_string();
    let mut command = net.host.command_after(
        "mount -t tracefs none /sys/kernel/tracing",
        program(if ["bare", "empty"].contains(&tool) { return None } else { tool }),
    );
    match tool {
        "hookwatch" => Place::new(net).apply(command.args(["run", "--cidr=127.96.0.0/16"])),
        "bpftrace" => command.args(["-e", &SCRIPT.replace("PORT", &port).replace("PID", &watched.to_string())]),
        _ => command.args(["-D", &port]),
    };
    let mut daemon = Daemon::start(&mut command, net.folder());
    daemon.await_ready(tool, |daemon| !daemon.fdinfo("prog_id").is_empty());
    sleep_ms(400);
    Some(daemon)
}

/// A host with the watched process, and a server for it.
fn host() -> (Net, Dialer) {
    let net = Net::create();
    let mut watched = Dialer::apiserver(&net);
    // Sockets in TIME-WAIT would slow each round more than the last.
    net.host.sysctl("ipv4/tcp_max_tw_buckets", "0");
    filter(&net.host, "input", "udp dport 9 drop");
    // With no flow at all, hookwatch would not even look at a dropped packet.
    serve(&net.host, "127.96.0.2:443".parse().unwrap());
    watched.open("127.96.0.2:443");
    // As for a real webhook, the accepting end is outside the watched cgroup.
    let listener = net.host.enter(|| std::net::TcpListener::bind(("127.96.0.1", PORT)).unwrap());
    socket2::SockRef::from(&listener).listen(4096).unwrap();
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|mut it| _ = std::io::Read::read(&mut it, &mut [0]))
    });
    (net, watched)
}

/// The time in programs for one watched connection, beside that of bpftrace.
pub fn connection() {
    const COUNT: u32 = 4000;
    const PASSES: usize = 5;
    let ((net, mut watched), mut times) = (host(), [Sample::default(), Sample::default()]);
    let (pid, command) = (watched.daemon.pid(), format!("connects 127.96.0.1:{PORT} {COUNT}"));
    // bpftrace takes seconds to start, so each start serves for several passes.
    for round in 0..ROUNDS / PASSES {
        for (tool, times) in ["hookwatch", "bpftrace"].into_iter().zip(&mut times) {
            let (daemon, statistics) = (start(tool, &net, pid).unwrap(), Statistics::enable());
            for _ in 0..PASSES {
                let before = statistics.of(&daemon).1;
                watched.ask(&command);
                times.0.push((statistics.of(&daemon).1 - before) / f64::from(COUNT));
            }
            if round == 0 {
                print_programs(tool, &daemon, COUNT, || _ = watched.ask(&command));
            }
        }
    }
    let ratios = Sample(times[0].0.iter().zip(&times[1].0).map(|(ours, theirs)| ours / theirs).collect());
    println!("a watched connection: {} ns in programs, and {} with bpftrace; {ratios:.2} times", times[0], times[1]);
}

pub fn cost() {
    let (net, mut watched) = host();
    let mut other = Dialer::bystander(&net, &net.host);
    let work =
        |name, watched, command: &str, count| Work { name, watched, command: format!("{command} {count}"), count };
    let works = [
        work("others' bulk transfer, per MiB", false, "bulk", 200),
        work("others' request and response", false, "pingpong", 5000),
        work("others' system call", false, "syscalls", 100_000),
        work("others' dropped packet", false, "flood 127.0.0.1:9", 30_000),
        work("others' connection", false, "churn 127.0.0.1:5555", 4000),
        work("others' connection, a tenth as many", false, "churn 127.0.0.1:5555", 400),
        work("watched connection", true, &format!("connects 127.96.0.1:{PORT}"), 4000),
        work("watched connection, a tenth as many", true, &format!("connects 127.96.0.1:{PORT}"), 400),
    ];

    // For each work and tool: time, runs, time in programs, and the tool's own CPU.
    let mut results: BTreeMap<(usize, usize), [Sample; 4]> = BTreeMap::new();
    for round in 0..ROUNDS {
        eprintln!("round {} of {ROUNDS}", round + 1);
        for tool in (0..TOOLS.len()).map(|step| (step + round) % TOOLS.len()) {
            let _empty = (TOOLS[tool] == "empty").then(|| hookwatch_lab::bpf::empty_program(c"kfree_skb"));
            let daemon = start(TOOLS[tool], &net, watched.daemon.pid());
            for (index, work) in works.iter().enumerate() {
                let (dialer, each) =
                    (if work.watched { &mut watched } else { &mut other }, |total: f64| total / work.count as f64);
                let (samples, cpu) = (results.entry((index, tool)).or_default(), || {
                    daemon.as_ref().map_or(0.0, |daemon| daemon.cpu().as_nanos() as f64)
                });
                let before = cpu();
                samples[0].0.push(each(dialer.ask(&work.command) as f64));
                samples[3].0.push(each(cpu() - before));
                // The statistics cost two clock readings for each run, so they get a pass of their own.
                let statistics = Statistics::enable();
                let read = || daemon.as_ref().map_or((0.0, 0.0), |daemon| statistics.of(daemon));
                let before = read();
                dialer.ask(&work.command);
                samples[1].0.push(each(read().0 - before.0));
                samples[2].0.push(each(read().1 - before.1));
            }
        }
    }
    println!(
        "| work | tool | ns each | ns more than bare in the same round | program runs each | ns in programs | ns in the tool's process |\n|---|---|---|---|---|---|---|"
    );
    for ((work, tool), [time, runs, in_programs, in_process]) in &results {
        let added = Sample(time.0.iter().zip(&results[&(*work, 0)][0].0).map(|(own, bare)| own - bare).collect());
        println!(
            "| {} | {} | {time} | {added} | {:.2} | {in_programs} | {in_process} |",
            works[*work].name,
            TOOLS[*tool],
            runs.percentile(50)
        );
    }
}
