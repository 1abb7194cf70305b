//! Telling the agent that a process needs hooks: it has taken a watched name, or changed cgroup.

use aya_ebpf::{helpers::generated, macros::raw_tracepoint, programs::RawTracePointContext};
use hookwatch_common::{Field, kind};

use crate::{
    kernel::{Pointer, argument},
    process::{ProcessNameBytes, Watched, current_name, is_followed_for_its_name, is_watched, pid_of},
    report,
};

/// `sched_process_exec`.
#[raw_tracepoint]
pub fn executed(_: RawTracePointContext) -> i32 {
    announce(Pointer::current_task(), current_name());
    0
}

/// `task_rename`, for a program that names itself, as k3s does.
#[raw_tracepoint]
pub fn renamed(ctx: RawTracePointContext) -> i32 {
    let (task, mut name) = (Pointer(argument(&ctx, 0)), [0; 2]);
    // SAFETY: the helper survives faults, and writes at most the 16 bytes that `name` has.
    unsafe { generated::bpf_probe_read_kernel_str(name.as_mut_ptr().cast(), 16, argument(&ctx, 1) as *const _) };
    // An exec renames the task before its arguments can be read, and `executed` follows.
    if is_watched(|| name)
        && task.follow(Field::TaskLeader).0 == task.0
        && task.follow(Field::TaskMemory).read::<u64>(Field::ArgumentsEnd) != 0
    {
        announce(task, name);
    }
    0
}

/// `cgroup_attach_task`.
#[raw_tracepoint]
pub fn moved(ctx: RawTracePointContext) -> i32 {
    if let Some(process) = Watched::task(Pointer(argument(&ctx, 2))) {
        report::about_process(kind::MOVED, process.pid, 0, [0; 2]);
    }
    0
}

#[inline(always)]
fn announce(task: Pointer, name: ProcessNameBytes) {
    if is_watched(|| name)
        && let Some(pid) = pid_of(task)
    {
        report::about_process(
            if is_followed_for_its_name() { kind::NEW_PROCESS } else { kind::CANDIDATE },
            pid,
            task.follow(Field::TaskNamespaces).netns(Field::NamespacesNet),
            name,
        );
    }
}
