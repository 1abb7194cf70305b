//! Fitting the committed object to this kernel, and attaching it.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Btf, EbpfLoader,
    programs::{BtfTracePoint, CgroupSock, CgroupSockAddr, FEntry, KProbe, ProgramError, RawTracePoint, SockOps},
};
use bytemuck::Zeroable;
use caps::{CapSet, Capability};
use hookwatch_common::{MAX_NAMES, Settings};

use super::{
    ProbeOptions,
    btf::{self, Layout},
    programs::{CONNECT_FUNCTION, Programs},
};

pub static OBJECT: &[u8] = aya::include_bytes_aligned!("probes.bpf.o");
const LOCKDOWN: &str = "kernel lockdown is in confidentiality mode, which forbids BPF programs to read kernel memory: boot with \
                        lockdown=integrity. `hookwatch check` works under lockdown";
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct Loaded {
    pub programs: Programs,
    pub layout: Layout,
    pub limits: Vec<String>,
}

/// Fails, saying what to do, unless the probes have a chance of loading.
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
    Ok(())
}

/// A container has no securityfs of its own.
fn is_locked_down() -> bool {
    let modes =
        ["", "/proc/1/root"].map(|root| std::fs::read_to_string(format!("{root}/sys/kernel/security/lockdown")));
    modes.into_iter().flatten().any(|mode| mode.contains("[confidentiality]"))
}

pub fn load(options: &ProbeOptions) -> Result<Loaded> {
    ensure!(options.names.len() <= MAX_NAMES, "at most {MAX_NAMES} process names can be watched: use --pid for more");
    // Before Linux 5.11, maps count as locked memory.
    let _ = nix::sys::resource::setrlimit(
        nix::sys::resource::Resource::RLIMIT_MEMLOCK,
        libc::RLIM_INFINITY,
        libc::RLIM_INFINITY,
    );
    // aya parses the BTF twice, and that is most of the start-up.
    let (layout, types, mut loader) = std::thread::scope(|scope| {
        let (layout, types) = (scope.spawn(Layout::read), scope.spawn(Btf::from_sys_fs));
        let loader = EbpfLoader::new();
        layout.join().ok().zip(types.join().ok()).map(|(layout, types)| (layout, types, loader))
    })
    .context("cannot parse the kernel's BTF")?;
    let (mut layout, types) =
        (layout.context("this kernel is not supported")?, types.context("cannot parse the kernel's BTF")?);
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
        .context("cannot create the probes' maps; on Linux 5.10, raise the locked memory limit (ulimit -l)")?;
    let mut programs = Programs { ebpf, refused: Default::default() };
    load_programs(&mut programs, &types, options)?;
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

/// Loads every program while the agent still may, and attaches those that stay attached.
fn load_programs(programs: &mut Programs, types: &Btf, options: &ProbeOptions) -> Result<()> {
    let mut drop_probe = |name| {
        let program = programs.get::<BtfTracePoint>(name)?;
        program.load("kfree_skb", types).and_then(|()| program.attach()).map(drop).map_err(refused(name))
    };
    if options.oldest_kernel || drop_probe("dropped_with_loads").is_err() {
        drop_probe("dropped")?;
    }
    for (name, tracepoint) in
        [("executed", "sched_process_exec"), ("renamed", "task_rename"), ("moved", "cgroup_attach_task")]
    {
        let program = programs.get::<RawTracePoint>(name)?;
        program.load().and_then(|()| program.attach(tracepoint)).map_err(refused(name))?;
    }
    for name in ["sample", "adopt", "destroyed", "connect_syscall"] {
        programs.get::<RawTracePoint>(name)?.load().map_err(refused(name))?;
    }
    programs
        .get::<BtfTracePoint>("state_changed")?
        .load("inet_sock_set_state", types)
        .map_err(refused("state_changed"))?;
    let optional = [
        ("connect_fentry", programs.get::<FEntry>("connect_fentry")?.load(CONNECT_FUNCTION, types)),
        ("connect_kprobe", programs.get::<KProbe>("connect_kprobe")?.load()),
        ("connect4", programs.get::<CgroupSockAddr>("connect4")?.load()),
        ("connect6", programs.get::<CgroupSockAddr>("connect6")?.load()),
        ("tcp_event", programs.get::<SockOps>("tcp_event")?.load()),
        ("release", programs.get::<CgroupSock>("release")?.load()),
    ];
    programs.refused.extend(optional.into_iter().filter_map(|(name, loaded)| Some((name, last_lines(loaded.err()?)))));
    Ok(())
}

fn settings(options: &ProbeOptions, layout: &Layout, pid_namespace: u64) -> Settings {
    let mut settings = Settings {
        name_count: options.names.len() as u32,
        pid_namespace: if pid_namespace == HOST_PID_NAMESPACE { 0 } else { pid_namespace as u32 },
        go: layout.go_registers,
        argument_registers: layout.argument_registers,
        connect_syscall: libc::SYS_connect as u32,
        typed_task: layout.typed_task.into(),
        drop_reasons: (!layout.drop_reasons.is_empty()).into(),
        flow_capacity: options.flows,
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

fn refused(name: &str) -> impl Fn(ProgramError) -> anyhow::Error {
    move |error| {
        let end = last_lines(error);
        // Lockdown withdraws the helpers that read kernel memory, and says no more than that.
        if end.contains("unknown func bpf_probe_read") || end.contains("cannot use helper bpf_probe_read") {
            return anyhow!(LOCKDOWN);
        }
        anyhow!(
            "the kernel refused the {name} probe; it needs Linux 5.10 or later, and no seccomp policy against BPF: {end}"
        )
    }
}
