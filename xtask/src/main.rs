//! The project's chores. Each fetches what it needs, and asks for root only to run the lab.

mod arch;
mod archive;
mod binaries;
mod dist;
mod download;
mod ebpf;
mod fixtures;
mod go;
mod paths;
mod shell;
mod toolchain;
mod tools;
mod vm;

use std::{
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::Result;
use clap::Parser;

use crate::{
    arch::Arch,
    binaries::Build,
    shell::{Run, step},
    toolchain::cargo,
    tools::Needs,
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Break a real control plane in several ways, and show hookwatch's verdicts
    Demo,
    /// Run every test
    Test {
        /// Run the kernel scenarios in these guests instead [default: 6.1]
        #[arg(long, num_args = 0..=1, value_delimiter = ',', default_missing_value = "6.1")]
        vm: Option<Vec<vm::Guest>>,
        /// Run the scenarios on the optimised agent that is shipped
        #[arg(long)]
        release: bool,
        /// Only the tests with this in their name
        filter: Vec<String>,
    },
    /// Check the format, run clippy and `cargo check` on all code, and check the dependencies' licences
    Lint,
    /// Look the dependencies up in the RustSec database, which needs the network
    Advisories,
    /// Rebuild the committed eBPF object
    BuildEbpf {
        /// Only fail if it is stale
        #[arg(long)]
        check: bool,
    },
    /// Load the eBPF programs on Linux 5.10 in a guest, unless they have passed on this machine before
    LoadEbpf,
    /// Remake docs/causes.md, docs/event.schema.json and deploy/hookwatch.yaml
    Generate,
    /// Remake the recordings that the engine's tests replay
    Record,
    /// Remake the README's picture of the live view
    Picture,
    /// Stage an outage, run the commands that the manual shows, and put their output there
    Samples,
    /// Measure hookwatch beside its peers
    Bench {
        /// Only these parts: cost, connection, storm, stalls, idle, tables, latency, start, apiserver, calls, failures,
        /// names, check, files, filtered, silence, monitor, rest, timeouts, starved, history, webhooks
        parts: Vec<String>,
    },
    /// Run healthy traffic, random faults, or pod churn on the real cluster, for a long time
    Soak {
        #[arg(value_parser = ["healthy", "faults", "churn"])]
        kind: String,
        /// [default: 30 for faults, otherwise 10]
        minutes: Option<u32>,
    },
    /// Run each fuzz target
    Fuzz {
        #[arg(default_value_t = 180)]
        seconds: u32,
    },
    /// Build a tarball, a .deb, an .rpm, an OCI image and a krew plugin in target/dist
    Dist {
        #[arg(long, value_delimiter = ',', default_value = "amd64,arm64")]
        arch: Vec<Arch>,
    },
}

fn main() -> ExitCode {
    let done = match Task::parse() {
        Task::Demo => lab(Needs::Lab, Build::Lab, &["demo"]),
        Task::Test { vm: Some(guests), filter, .. } => guests.iter().try_for_each(|guest| vm::test(*guest, &filter)),
        Task::Test { vm: None, release, filter } => test(if release { Build::Release } else { Build::Lab }, &filter),

        Task::Lint => lint(),
        Task::Advisories => cargo_deny(&["advisories"]),
        Task::BuildEbpf { check } => ebpf::build(check),
        Task::LoadEbpf => vm::load_on_the_oldest_kernel(),
        Task::Generate => generate(),
        Task::Record => record(),
        Task::Picture => {
            tools::install_packages(&[("tmux", "tmux")]).and_then(|()| lab(Needs::Lab, Build::Lab, &["picture"]))
        }
        Task::Samples => lab(Needs::Tests, Build::Lab, &["samples"]),
        Task::Bench { parts } => lab(
            Needs::Benchmarks,
            Build::Release,
            &["bench"].into_iter().chain(parts.iter().map(String::as_str)).collect::<Vec<_>>(),
        ),
        Task::Soak { kind, minutes } => {
            let minutes = minutes.unwrap_or(if kind == "faults" { 30 } else { 10 });
            lab(
                if kind == "churn" { Needs::Tests } else { Needs::Lab },
                Build::Release,
                &["soak", &kind, &minutes.to_string()],
            )
        }
        Task::Fuzz { seconds } => fuzz(seconds),
        Task::Dist { arch } => dist::release(&arch),
    };
    done.map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// The lab's own programs, and the folder of those that were fetched for it.
struct Prepared {
    lab: binaries::Lab,
    tools: PathBuf,
}

impl Prepared {
    /// A command that runs as root, and finds these programs first.
    fn as_root(&self, program: &Path) -> Result<Command> {
        let own = [&self.lab.agent, &self.lab.program, &self.lab.go.webhook];
        let folders = own.into_iter().filter_map(|program| program.parent()).chain([self.tools.as_path()]);
        shell::as_root(program, &Vec::from_iter(folders))
    }
}

/// Fetches and builds all that the lab runs.
fn prepare(needs: Needs, build: Build) -> Result<Prepared> {
    let tools = tools::provide(needs)?;
    let lab = binaries::lab(build, Arch::HOST)?;
    if needs == Needs::Tests {
        dist::package(&[(Arch::HOST, fixtures::stripped(&lab.agent)?)], paths::test_packages())?;
        fixtures::lab_image(&lab.go.webhook)?;
    }
    Ok(Prepared { lab, tools })
}

fn lab(needs: Needs, build: Build, arguments: &[&str]) -> Result<()> {
    let prepared = prepare(needs, build)?;
    prepared.as_root(&prepared.lab.program)?.args(arguments).run()
}

fn record() -> Result<()> {
    let mut prepared = prepare(Needs::Lab, Build::Lab)?;
    prepared.lab.agent = binaries::recording_agent()?;
    prepared.as_root(&prepared.lab.program)?.arg("record").run()
}

fn test(build: Build, filter: &[String]) -> Result<()> {
    let prepared = prepare(Needs::Tests, build)?;
    let unit_tests = |flag: &str| {
        let mut command = cargo();
        command.args(["test", "--locked"]).args(binaries::lab_flags()?);
        command.args(["--lib", "--bins", "--test=simulated", "--", flag]).args(filter);
        anyhow::Ok(command)
    };
    let listed =
        unit_tests("--list")?.read()? + &Command::new(&prepared.lab.scenarios).arg("--list").args(filter).read()?;
    anyhow::ensure!(listed.contains(": test"), "no test matches {}", filter.join(" or "));
    step("Running the tests that need no root");
    unit_tests("--test-threads=4")?.run()?;
    step("Running the scenarios");
    prepared.as_root(&prepared.lab.scenarios)?.arg(format!("--test-threads={}", side_by_side())).args(filter).run()
}

/// At most. The lab lets fewer run while the cores are busy.
fn side_by_side() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(8) * 5
}

fn lint() -> Result<()> {
    step("Checking the format");
    for folder in [".", "agent-ebpf"] {
        cargo().current_dir(paths::root().join(folder)).args(["fmt", "--all", "--check"]).run()?;
    }
    step("Checking the dependencies' licences, sources and duplicates");
    cargo_deny(&["licenses", "sources", "bans"])?;
    step("Running clippy and cargo check");
    let all_code = ["--locked", "--workspace", "--all-targets", "--all-features", "--test=guest"];
    cargo().arg("clippy").args(all_code).args(["--", "-Dwarnings"]).run()?;
    cargo().arg("check").args(all_code).run()?;

    ebpf::clippy()?;
    check_for_macos()
}

fn cargo_deny(checks: &[&str]) -> Result<()> {
    for manifest in ["agent/Cargo.toml", "agent-ebpf/Cargo.toml"] {
        let mut deny = Command::new(tools::program("cargo-deny")?);
        deny.current_dir(paths::root()).args(["--locked", "--log-level=error", "--manifest-path", manifest]);
        deny.args(["check", "--config=deny.toml"]).args(checks).run()?;
    }
    Ok(())
}

/// Nothing is linked, so the dependencies' C is left uncompiled: it would take Apple's compiler.
fn check_for_macos() -> Result<()> {
    step("Checking the build for macOS");
    let mut command = cargo();
    command.envs([("TARGET_CC", "true"), ("TARGET_AR", "true"), ("SDKROOT", "/")]);
    command.args(["check", "--locked", "--package=hookwatch", "-Zbuild-std"]);
    toolchain::for_another_target(&mut command, "aarch64-apple-darwin")?.run()
}

fn generate() -> Result<()> {
    cargo().args(["test", "--test=simulated", "the_committed_schema"]).env("HOOKWATCH_GENERATE", "1").run()?;
    let runbook = cargo().args(["run", "--quiet", "--", "runbook"]).read()?;
    std::fs::write(paths::root().join("docs/causes.md"), runbook)?;
    let helm = tools::provide(Needs::Tests)?.join("helm");
    let manifest = Command::new(helm)
        .current_dir(paths::root())
        .args(["template", "hookwatch", "deploy/chart", "--namespace=kube-system", "--kube-version=1.34.0"])
        // A key in a published manifest would be no secret.
        .arg("--set=reader.createSecret=false")
        .read()?;
    Ok(std::fs::write(
        paths::root().join("deploy/hookwatch.yaml"),
        format!("# Made by `cargo xtask generate` from deploy/chart. Edit the chart.\n{manifest}"),
    )?)
}

fn fuzz(seconds: u32) -> Result<()> {
    if tools::find("cargo-fuzz").is_none() {
        cargo().args(["install", "--locked", "cargo-fuzz", "--root"]).arg(paths::cache()).run()?;
    }
    let fuzzer = || {
        let mut command = Command::new(tools::find("cargo-fuzz").unwrap_or_default());
        command.current_dir(paths::root()).arg("fuzz");
        command
    };
    for target in fuzzer().arg("list").read()?.lines() {
        step(&format!("Fuzzing {target}"));
        let corpus = paths::root().join("fuzz/corpus").join(target);
        std::fs::create_dir_all(&corpus)?;
        // With no sanitizer it builds on stable Rust. The dev profile checks for overflow, and links quickly.
        let mut run = fuzzer();
        run.env("CARGO_PROFILE_DEV_OPT_LEVEL", "1");
        run.args(["run", "--sanitizer=none", "--dev", target]).arg(corpus).arg(paths::root().join("tests/fixtures"));
        // Inputs would otherwise be as long as the longest fixture, and few would be tried.
        run.args(["--", "-max_len=4096", &format!("-max_total_time={seconds}")]);
        run.args(["-timeout=5", "-verbosity=0", "-print_final_stats=1"]).run()?;
    }
    Ok(())
}
