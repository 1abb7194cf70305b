//! Fitting the committed object to this kernel, and attaching it.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Btf, Ebpf, EbpfLoader,
    programs::{BtfTracePoint, CgroupAttachMode, CgroupSock, CgroupSockAddr, ProgramFd, RawTracePoint},
};
use bytemuck::Zeroable;
use caps::{CapSet, Capability};
use hookwatch_common::{MAX_NAMES, Settings};

use super::{
    Options,
    btf::{self, Layout},
    cgroup,
};

static OBJECT: &[u8] = aya::include_bytes_aligned!("probes.bpf.o");
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct Loaded {
    pub ebpf: Ebpf,
    pub layout: Layout,
    pub sample: ProgramFd,
    pub adopt: ProgramFd,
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
    Ok(())
}

pub fn load(options: &Options) -> Result<Loaded> {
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
        (layout.second_argument, layout.drop_reasons) = (None, Default::default());
    }
    let cgroup = cgroup::find();
    let sees_all = cgroup.as_ref().is_some_and(|cgroup| cgroup.is_root);
    let pid_namespace = std::fs::metadata("/proc/self/ns/pid")
        .map(|file| file.ino())
        .context("/proc must be mounted for the agent's own PID namespace")?;
    let settings = settings(options, &layout, sees_all, pid_namespace);

    let mut ebpf = loader
        .btf(None)
        .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
        .map_max_entries("FLOWS", options.flows)
        .map_max_entries("REPORTS", options.ring_bytes)
        .load(OBJECT)
        .context("cannot create the probes' maps; on Linux 5.10, raise the locked memory limit (ulimit -l)")?;
    // Ends before beginnings, so that no flow is entered that nothing would remove.
    for (name, tracepoint) in [("state", "inet_sock_set_state"), ("dropped", "kfree_skb")] {
        let program: &mut BtfTracePoint = program(&mut ebpf, name)?;
        program.load(tracepoint, &types).and_then(|()| program.attach()).map_err(|error| refused(name, error))?;
    }
    if let Some(cgroup) = &cgroup {
        // A link always stands beside other programs' hooks, and goes when the agent does.
        let release: &mut CgroupSock = program(&mut ebpf, "release")?;
        release
            .load()
            .and_then(|()| release.attach(&cgroup.directory, CgroupAttachMode::Single))
            .map_err(|error| refused("release", error))?;
        for name in ["connect4", "connect6"] {
            let program: &mut CgroupSockAddr = program(&mut ebpf, name)?;
            program
                .load()
                .and_then(|()| program.attach(&cgroup.directory, CgroupAttachMode::Single))
                .map_err(|error| refused(name, error))?;
        }
    }
    let (sample, adopt) = (callable(&mut ebpf, "sample")?, callable(&mut ebpf, "adopt")?);

    let limits = [
        (layout.drop_reasons.is_empty(), "This kernel gives no reasons for dropped packets (Linux 5.17 does)"),
        (
            layout.second_argument.is_none(),
            "Behind a socket load balancer, this kernel shows the backend and not the ClusterIP (Linux 5.15 shows both)",
        ),
        (
            !sees_all,
            "The root of the cgroup v2 hierarchy is out of reach, so a connect() that fails before its SYN shows only as path_broken",
        ),
        (
            pid_namespace != HOST_PID_NAMESPACE,
            "The agent is in a PID namespace of its own and sees only the processes in it; in a pod, set hostPID",
        ),
    ];
    let limits = limits.into_iter().filter(|(applies, _)| *applies).map(|(_, limit)| limit.to_owned()).collect();
    Ok(Loaded { ebpf, layout, sample, adopt, limits })
}

fn settings(options: &Options, layout: &Layout, sees_all: bool, pid_namespace: u64) -> Settings {
    let mut settings = Settings {
        name_count: options.names.len() as u32,
        pid_namespace: if pid_namespace == HOST_PID_NAMESPACE { 0 } else { pid_namespace as u32 },
        second_argument: layout.second_argument.unwrap_or(0).into(),
        drop_reasons: (!layout.drop_reasons.is_empty()).into(),
        hooks_see_all: sees_all.into(),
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

fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut aya::programs::Program, Error = aya::programs::ProgramError>,
{
    Ok(ebpf.program_mut(name).with_context(|| format!("the object has no program {name}"))?.try_into()?)
}

fn callable(ebpf: &mut Ebpf, name: &str) -> Result<ProgramFd> {
    let program: &mut RawTracePoint = program(ebpf, name)?;
    program.load().map_err(|error| refused(name, error))?;
    Ok(program.fd()?.try_clone()?)
}

/// The verifier's log can run to megabytes, and only its end says why.
fn refused(name: &str, error: aya::programs::ProgramError) -> anyhow::Error {
    let text = format!("{:#}", anyhow::Error::from(error));
    let lines: Vec<_> = text.lines().collect();
    let end = lines[lines.len().saturating_sub(12)..].join("\n");
    anyhow!(
        "the kernel refused the {name} probe; it needs Linux 5.10 or later, and no lockdown or seccomp policy against BPF: {end}"
    )
}
