//! The figures of docs/performance.md. Each size is also run at a tenth.

mod peers;
mod scale;
mod timing;

use std::fmt;

pub fn run(chosen: &[&str]) {
    let parts: [(&str, fn()); 9] = [
        ("cost", peers::cost),
        ("storm", scale::storm),
        ("stalls", scale::stalls),
        ("idle", scale::idle),
        ("tables", timing::tables),
        ("latency", timing::latency),
        ("start", timing::start),
        ("apiserver", timing::apiserver),
        ("names", scale::names),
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

/// While this lives, the kernel counts and times each run of each BPF program.
pub struct KernelStatistics(#[expect(dead_code, reason = "held for its effect")] std::os::fd::OwnedFd);

impl KernelStatistics {
    pub fn enable() -> Self {
        const BPF_ENABLE_STATS: libc::c_int = 32;
        Self(hookwatch_lab::balancer::bpf(BPF_ENABLE_STATS, &[0]))
    }

    /// The runs of a process's programs so far, and their nanoseconds.
    pub fn of(&self, daemon: &hookwatch_lab::Daemon) -> (f64, f64) {
        use hookwatch_lab::daemon::field;
        let programs = daemon.fdinfos().into_iter().filter_map(|info| {
            Some((field(&info, "prog_id")?, (field(&info, "run_cnt")?, field(&info, "run_time_ns")?)))
        });
        programs
            .collect::<std::collections::BTreeMap<_, _>>()
            .values()
            .fold((0.0, 0.0), |sum, own| (sum.0 + own.0 as f64, sum.1 + own.1 as f64))
    }
}
