//! Fitting the committed object to this kernel, and attaching it.

use std::{collections::BTreeMap, os::unix::fs::MetadataExt};

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Btf, Ebpf, EbpfLoader,
    programs::{Program, ProgramError, RawTracePoint},
};
use bytemuck::Zeroable;
use caps::{CapSet, Capability};
use hookwatch_common::{MAX_NAMES, Settings};

use super::{
    BpfOptions,
    btf::{self, Layout},
    programs::{CONNECT_FUNCTION, Programs},
};

pub static OBJECT: &[u8] = aya::include_bytes_aligned!("probes.bpf.o");
const LOCKDOWN: &str = "kernel lockdown is in confidentiality mode, which forbids BPF programs to read kernel memory: boot with \
                        lockdown=integrity. `hookwatch check` works under lockdown";
/// The programs that another can stand in for.
const REPLACEABLE: [&str; 6] = ["connect_fentry", "connect_kprobe", "connect4", "connect6", "tcp_event", "release"];
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct Loaded {
    pub programs: Programs,
    pub layout: Layout,
    pub limits: Vec<String>,
}

/// Fails, saying what to do, unless the BPF programs have a chance of loading.
pub fn check_host() -> Result<()> {
    let held = caps::read(None, CapSet::Effective)?;
    let covered = |capability: &Capability| {
        held.contains(capability)
            || (*capability != Capability::CAP_NET_ADMIN && held.contains(&Capability::CAP_SYS_ADMIN))
    };
    let needed = [Capability::CAP_BPF, Capability::CAP_PERFMON, Capability::CAP_NET_ADMIN];
    let missing: Vec<_> = needed.iter().filter(|capability| !covered(capability)).map(ToString::to_string).collect();
    ensure!(
        missing.is_empty(),
        "missing privileges ({}): run it as root with sudo, or grant those capabilities. `hookwatch check` needs none",
        missing.join(", ")
    );
    ensure!(
        std::fs::File::open(btf::PATH).is_ok(),
        "this kernel's BTF is not at {}: use Linux 5.10 or later built with CONFIG_DEBUG_INFO_BTF=y, and in a container mount /sys. `hookwatch check` works without it",
        btf::PATH
    );
    ensure!(!is_locked_down(), "{LOCKDOWN}");
    ensure!(
        !super::syscall::is_forbidden(),
        "bpf() is refused though the agent has the capabilities, by a seccomp profile, a security module or a user namespace: in a pod, set seccompProfile to Unconfined. `hookwatch check` works without it"
    );
    Ok(())
}

/// A container has no securityfs of its own.
fn is_locked_down() -> bool {
    let modes =
        ["", "/proc/1/root"].map(|root| std::fs::read_to_string(format!("{root}/sys/kernel/security/lockdown")));
    modes.into_iter().flatten().any(|mode| mode.contains("[confidentiality]"))
}

pub fn load(options: &BpfOptions) -> Result<Loaded> {
    ensure!(options.names.len() <= MAX_NAMES, "at most {MAX_NAMES} process names can be watched: use --pid for more");
    // Before Linux 5.11, maps count as locked memory.
    let _ = nix::sys::resource::setrlimit(
        nix::sys::resource::Resource::RLIMIT_MEMLOCK,
        libc::RLIM_INFINITY,
        libc::RLIM_INFINITY,
    );
    // aya's loader parses all the BTF, whether or not it will use it.
    let (layout, mut loader) = side_by_side(Layout::read, EbpfLoader::new);
    let mut layout = layout.context("this kernel is not supported")?;
    if options.oldest_kernel {
        (layout.typed_task, layout.uprobe_links, layout.drop_reasons) = (false, false, Default::default());
    }
    let pid_namespace = std::fs::metadata("/proc/self/ns/pid")
        .map(|file| file.ino())
        .context("/proc must be mounted for the agent's own PID namespace")?;
    let settings = settings(options, &layout, pid_namespace);

    // aya rounds a ring buffer up to the size of a page.
    let page = 4096;
    let log_level = if options.log { aya_log::Level::Debug as u8 } else { 0 };
    let ebpf = loader
        .btf(None)
        .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
        .map_max_entries("CALLS", if options.calls { hookwatch_common::CALL_RING_BYTES } else { page })
        .map_max_entries("FLOWS", options.flows)
        .override_global(aya_log::LEVEL, &log_level, true)
        .map_max_entries("AYA_LOGS", if options.log { 1 << 17 } else { page })
        .load(OBJECT)
        .context("cannot create the probes' maps; on Linux 5.10, raise the locked memory limit (ulimit -l), or in a pod add the capability SYS_RESOURCE")?;
    let programs = load_programs(ebpf, options)?;
    let limits = [
        (layout.drop_reasons.is_empty(), "This kernel gives no reasons for dropped packets (Linux 5.17 does)"),
        (
            !layout.typed_task,
            "Behind a socket load balancer on the apiserver's own cgroup, this kernel shows the backend and not the ClusterIP (Linux 5.15 shows both)",
        ),
        (
            pid_namespace != HOST_PID_NAMESPACE,
            "The agent is in a PID namespace of its own and sees only the processes in it; in a pod, set hostPID",
        ),
    ];
    let limits = limits.into_iter().filter(|(applies, _)| *applies).map(|(_, limit)| limit.to_owned()).collect();
    Ok(Loaded { programs, layout, limits })
}

/// Parsing the BTF and verifying the programs are nearly all of the start-up.
fn side_by_side<A: Send, B>(one: impl FnOnce() -> A + Send, other: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let (one, other) = (scope.spawn(one), other());
        (one.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), other)
    })
}

/// Loads every program while the agent still may, and attaches those that stay attached.
fn load_programs(mut ebpf: Ebpf, options: &BpfOptions) -> Result<Programs> {
    let (typed, plain) =
        ebpf.programs_mut().partition(|(_, program)| matches!(program, Program::BtfTracePoint(_) | Program::FEntry(_)));
    let (typed, plain) = side_by_side(|| load_typed(typed, options), || load_plain(plain));
    let refused =
        typed?.into_iter().chain(plain).filter_map(|(name, loaded)| Some((name.to_owned(), last_lines(loaded.err()?))));
    let mut programs = Programs { refused: refused.collect(), ebpf };
    if let Some((name, why)) = programs.refused.iter().find(|(name, _)| !REPLACEABLE.contains(&name.as_str())) {
        return Err(refusal(name, why));
    }
    for (name, tracepoint) in
        [("executed", "sched_process_exec"), ("renamed", "task_rename"), ("moved", "cgroup_attach_task")]
    {
        programs.get::<RawTracePoint>(name)?.attach(tracepoint).map_err(|error| refusal(name, &last_lines(error)))?;
    }
    Ok(programs)
}

type ByName<'a, T> = BTreeMap<&'a str, T>;

/// Those that name a kernel function by its BTF ID. The drop program is attached too.
fn load_typed<'a>(
    mut programs: ByName<'a, &mut Program>,
    options: &BpfOptions,
) -> Result<ByName<'a, Result<(), ProgramError>>> {
    let types = Btf::from_sys_fs().context("cannot parse the kernel's BTF")?;
    let mut load = |name| match programs.get_mut(name) {
        Some(Program::FEntry(program)) => program.load(CONNECT_FUNCTION, &types),
        Some(Program::BtfTracePoint(program)) if name == "state_changed" => program.load("inet_sock_set_state", &types),
        Some(Program::BtfTracePoint(program)) => {
            program.load("kfree_skb", &types).and_then(|()| program.attach()).map(drop)
        }
        _ => Err(ProgramError::UnexpectedProgramType),
    };
    let fallback = (options.oldest_kernel || load("dropped_with_loads").is_err()).then_some("dropped");
    Ok(fallback.into_iter().chain(["state_changed", "connect_fentry"]).map(|name| (name, load(name))).collect())
}

/// The uprobes are left to [`super::CallProgram`].
fn load_plain<'a>(programs: ByName<'a, &mut Program>) -> ByName<'a, Result<(), ProgramError>> {
    let load = |program: &mut Program| match program {
        Program::RawTracePoint(program) => program.load(),
        Program::KProbe(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        Program::SockOps(program) => program.load(),
        Program::CgroupSock(program) => program.load(),
        _ => Ok(()),
    };
    programs.into_iter().map(|(name, program)| (name, load(program))).collect()
}

fn settings(options: &BpfOptions, layout: &Layout, pid_namespace: u64) -> Settings {
    let mut settings = Settings {
        name_count: options.names.len() as u32,
        pid_namespace: if pid_namespace == HOST_PID_NAMESPACE { 0 } else { pid_namespace as u32 },
        is_arm64: cfg!(target_arch = "aarch64").into(),
        argument_registers: layout.argument_registers,
        connect_syscall: libc::SYS_connect as u32,
        typed_task: layout.typed_task.into(),
        drop_reasons: (!layout.drop_reasons.is_empty()).into(),
        home_netns: options.home.0,
        ..Settings::zeroed()
    };
    for (slot, name) in settings.names.iter_mut().zip(options.names) {
        let name = crate::observe::processes::as_the_kernel_keeps(name);
        bytemuck::bytes_of_mut(slot)[..name.len()].copy_from_slice(name);
    }
    settings.offsets[..layout.offsets.len()].copy_from_slice(&layout.offsets);
    for (number, name) in &layout.drop_reasons {
        settings.harmless_drops[usize::from(*number)] = btf::is_harmless(name).into();
    }
    settings
}

/// The verifier's log can run to megabytes, and only its end says why.
fn last_lines(error: ProgramError) -> String {
    let text = format!("{:#}", anyhow::Error::from(error));
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(12)..].join("\n")
}

fn refusal(name: &str, why: &str) -> anyhow::Error {
    // Lockdown withdraws the helpers that read kernel memory, and says no more than that.
    if why.contains("unknown func bpf_probe_read") || why.contains("cannot use helper bpf_probe_read") {
        return anyhow!(LOCKDOWN);
    }
    anyhow!(
        "the kernel refused the {name} probe; it needs Linux 5.10 or later, and no seccomp policy against BPF: {why}"
    )
}
