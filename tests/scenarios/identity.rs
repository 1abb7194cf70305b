//! A process is an apiserver by what it is and who started it.

use std::{path::PathBuf, process::Command};

use hookwatch_lab::{
    Agent, Cluster, Dialer, Family, Hook, Net, Netns, cluster::ProxyMode, netns::output, program, stand_in::StandIn,
    until,
};

const USER: u32 = 4321;

/// A copy of the Go stand-in under the apiserver's name, which any user may run.
fn apiserver_owned_by(net: &Net, owner: u32) -> PathBuf {
    let file = net.fresh("bin").join("kube-apiserver");
    std::fs::create_dir(file.parent().unwrap()).unwrap();
    output(Command::new("cp").arg(program("go-standin")).arg(&file));
    std::os::unix::fs::chown(&file, Some(owner), None).unwrap();
    file
}

fn as_the_user(net: &Net) -> Command {
    let mut command = net.host.command("setpriv");
    command.args([&format!("--reuid={USER}"), "--pdeathsig=KILL"]);
    command
}

fn outside_any_pod<'a>(net: &Net, command: &'a mut Command) -> &'a mut Command {
    net.cgroup.contain_in(&format!("{}/session", net.cgroup.name), command)
}

/// Waits for the agent to say why it watches nothing, and asserts that it has raised nothing.
#[track_caller]
fn assert_turned_down(agent: &Agent, why: &str) {
    until(why, || agent.place.status()["limits"].to_string().contains(why));
    agent.assert_silent();
    assert_eq!(agent.matching(|event| event.is("process_found") || event.is("incident_opened")).len(), 0);
}

#[test]
fn a_program_that_only_has_the_name_is_not_watched_and_crowds_nothing_out() {
    let net = Net::create();
    let agent = Agent::start(&net, &["--max-flows=64", "--cidr=10.96.0.0/16"]);
    let start = |_| {
        let mut command = as_the_user(&net);
        command.arg(Dialer::executable(net.folder(), "kube-apiserver")).args(Dialer::ARGUMENTS);
        let impostor = Dialer::start(net.cgroup.contain(&mut command), net.folder());
        // Its connections are followed for as long as the agent is checking its executable.
        let its_name = format!("Process {} ", impostor.daemon.pid());
        until("the agent to judge it", || agent.place.status()["limits"].to_string().contains(&its_name));
        impostor
    };
    let mut impostors = Vec::from_iter((0..20).map(start));
    assert_turned_down(&agent, "its executable is not an apiserver's");
    for impostor in &mut impostors {
        impostor.ask(&format!("pend {} 20", Family::V4.cluster_ip(2)));
    }
    agent.assert_silent();

    let mut real = Dialer::apiserver(&net);
    real.dial(Family::V4.cluster_ip(1));
    assert_eq!(agent.verdict(Family::V4.cluster_ip(1)).expect("no_service_rule")["pid"], real.daemon.pid());
    assert_eq!((agent.metric("watched_processes", &[]), agent.alarms().len()), (1, 1));
}

#[test]
fn a_wrapper_with_the_name_is_watched_once_it_has_become_the_apiserver() {
    let net = Net::create();
    let (agent, wrapper) = (Agent::start(&net, &[]), net.folder().join("kube-apiserver"));
    std::os::unix::fs::symlink("/bin/sh", &wrapper).unwrap();
    let mut command = as_the_user(&net);
    command.arg(wrapper).args(["-c", "read -r _; echo starting; exec \"$0\""]).arg(apiserver_owned_by(&net, 0));
    let mut apiserver = StandIn(hookwatch_lab::Daemon::piped(outside_any_pod(&net, &mut command), net.folder()));
    assert_turned_down(&agent, "its executable is not an apiserver's");

    assert_eq!(apiserver.ask("go on"), "starting");
    agent.await_metric("calls_watched", &[], 1);
    apiserver.ask(&format!("validate Fail guard.example.com https://{}/", Family::V4.cluster_ip(1)));
    agent.failed_call("guard.example.com");
}

#[test]
fn an_apiserver_that_a_user_or_a_tenant_has_started_is_not_watched() {
    let from_a_shell = |net: &Net| {
        let mut command = as_the_user(net);
        command.args(["sh", "-c", "setpriv --pdeathsig=KILL \"$0\"; true"]).arg(apiserver_owned_by(net, 0));
        outside_any_pod(net, &mut command);
        command
    };
    let from_the_users_own_file = |net: &Net| {
        let mut command = as_the_user(net);
        outside_any_pod(net, command.arg(apiserver_owned_by(net, USER)));
        command
    };
    let as_root_in_a_pod = |net: &Net| {
        let mut command = Netns::create().command(apiserver_owned_by(net, 0));
        net.cgroup.contain(&mut command);
        command
    };
    let table = [
        (&from_a_shell as &dyn Fn(&Net) -> Command, "an ordinary user has started it"),
        (&from_the_users_own_file, "belongs to the ordinary user"),
        (&as_root_in_a_pod, "does not have its node's network"),
    ];
    for (command, why) in table {
        let net = Net::create();
        let agent = Agent::start(&net, &[]);
        let mut impostor = StandIn(hookwatch_lab::Daemon::piped(&mut command(&net), net.folder()));
        for _ in 0..3 {
            assert_eq!(impostor.ask("validate Fail guard.example.com https://127.0.0.1:1/"), "rejected");
        }
        assert_turned_down(&agent, why);
    }
}

#[test]
fn an_apiserver_that_roots_supervisor_runs_as_its_own_user_is_watched() {
    let net = Net::create();
    let (agent, mut command) = (Agent::start(&net, &[]), as_the_user(&net));
    outside_any_pod(&net, command.arg(apiserver_owned_by(&net, 0)));
    let mut apiserver = StandIn(hookwatch_lab::Daemon::piped(&mut command, net.folder()));
    agent.await_metric("calls_watched", &[], 1);
    apiserver.ask("validate Fail guard.example.com https://127.0.0.1:1/");
    agent.failed_call("guard.example.com").expect("refused");
}

/// As on Talos, and with kubeadm's control plane that has no root.
#[test]
fn a_real_apiserver_that_runs_as_another_user_in_its_pod_is_watched() {
    use std::os::unix::process::CommandExt;
    let net = Net::create();
    let cluster = Cluster::start_with(net, ProxyMode::Nftables, |apiserver| {
        // A copy, since other users may not reach the cache.
        output(
            Command::new("cp").arg("--remove-destination").arg(program("kube-apiserver")).arg(apiserver.get_program()),
        );
        let become_the_user = || {
            nix::unistd::setuid(USER.into())?;
            Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?)
        };
        // SAFETY: the closure makes two system calls and allocates nothing.
        unsafe { apiserver.pre_exec(become_the_user) };
    });
    assert_eq!(cluster.plane.apiserver.status("Uid"), u64::from(USER));
    let (agent, mut hook) = (Agent::start(&cluster.net, &[]), Hook::go(&cluster));
    hook.server = None;
    assert!(!hook.caller()(Default::default()).is_ok());
    agent.failed_call(&hook.webhook()).expect("refused");
}
