//! Takes `docs/live-view.svg` from a real terminal, during an outage in the lab.

use hookwatch_lab::{
    Agent, Cluster, Family, Fault, Hook,
    callers::Callers,
    hook::{Ask, Tls},
    sleep_ms, source,
    terminal::Terminal,
};
use serde_json::json;

pub fn take() {
    let mut cluster = Cluster::start();
    let agent = Agent::start(&cluster.net, &[&cluster.kubeconfig_flag(), "--node=cp-1"]);
    let mut hooks = [3, 10, 10, 2, 30, 10]
        .map(|timeout| Hook::deploy_with(&cluster, Family::V4, Tls::GO, &json!({"timeoutSeconds": timeout})));
    let busy = hooks[1..].iter().zip([0, 20, 700, 5]).map(|(hook, ms)| Callers::start(hook, 1, Ask::sleep(ms)));
    let _callers = Vec::from_iter(busy);
    Fault::PodPortFiltered.stage(&mut cluster, &mut hooks[0]);
    let _failing = Callers::start(&hooks[0], 5, Ask::default());
    sleep_ms(15_000);
    let terminal = Terminal::run(&cluster.net, &agent.place, "status --watch");
    println!("{}", terminal.await_words(&["✗ [network]", "events"]));
    let picture = anstyle_svg::Term::new()
        .palette(anstyle_svg::WIN10_CONSOLE)
        .min_width_px(700)
        .render_svg(terminal.painted().trim_end());
    std::fs::write(source("docs/live-view.svg"), picture).unwrap();
}
