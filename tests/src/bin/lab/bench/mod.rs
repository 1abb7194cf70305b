//! The figures of docs/performance.md. Each size is also run at a tenth.

mod check;
mod history;
mod large_cluster;
mod peers;
mod scale;
mod silent_pods;
mod timing;

use std::fmt;

use hookwatch_lab::{Daemon, bpf::Statistics};

pub fn run(chosen: &[&str]) {
    let parts: [(&str, fn()); 22] = [
        ("cost", peers::cost),
        ("connection", peers::connection),
        ("storm", scale::storm),
        ("stalls", scale::stalls),
        ("idle", scale::idle),
        ("tables", timing::tables),
        ("latency", timing::latency),
        ("start", timing::start),
        ("apiserver", timing::apiserver),
        ("calls", timing::calls),
        ("failures", timing::failures),
        ("names", scale::names),
        ("check", check::webhooks),
        ("files", check::files),
        ("filtered", silent_pods::one_filtered_port),
        ("silence", silent_pods::all_at_once),
        ("monitor", check::monitor),
        ("rest", scale::rest),
        ("timeouts", scale::timeouts),
        ("starved", scale::starved),
        ("history", history::read),
        ("webhooks", large_cluster::webhooks),
    ];
    assert!(
        chosen.iter().all(|name| parts.iter().any(|(own, _)| own == name)),
        "the parts are {:?}",
        parts.map(|(name, _)| name)
    );
    for (name, part) in parts.into_iter().filter(|(name, _)| chosen.is_empty() || chosen.contains(name)) {
        println!("\n## {name}");
        part();
    }
}

/// Each BPF program's share in one of the `count` operations that `work` does.
fn print_programs(name: &str, tool: &Daemon, count: u32, work: impl FnOnce()) {
    let statistics = Statistics::enable();
    let before = statistics.by_name(tool);
    work();
    for (program, (runs, nanoseconds)) in statistics.by_name(tool) {
        let each = |now: u64, then: u64| (now - then) as f64 / f64::from(count);
        let (runs, nanoseconds) = (each(runs, before[&program].0), each(nanoseconds, before[&program].1));
        if runs >= 0.1 {
            println!("{name}: {runs:.1} runs of {program}, {nanoseconds:.0} ns in all");
        }
    }
}

/// Shown as its median, with its quartiles.
#[derive(Clone, Default)]
pub struct Sample(pub Vec<f64>);

impl Sample {
    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() * percent).div_ceil(100).saturating_sub(1)]
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let digits = f.precision().unwrap_or(0);
        write!(
            f,
            "{:.digits$} ({:.digits$} to {:.digits$})",
            self.percentile(50),
            self.percentile(25),
            self.percentile(75)
        )
    }
}
