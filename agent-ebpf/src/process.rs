//! Which processes and destinations are watched.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::{bpf_get_current_pid_tgid, bpf_get_current_uid_gid, generated},
    macros::map,
    maps::{HashMap, LpmTrie, lpm_trie::Key},
};
use hookwatch_common::{Field, MAX_NAMES, MAX_PROCESSES, MAX_RANGES, RawEndpoint, Watch, follow};

use crate::kernel::{Pointer, SETTINGS, volatile};

/// Watched processes, and as many that the agent has turned down.
#[map]
static PROCESSES: HashMap<u32, Watch> = HashMap::with_max_entries(2 * MAX_PROCESSES, 0);

#[map]
static RANGES: LpmTrie<RawEndpoint, u8> = LpmTrie::with_max_entries(MAX_RANGES, BPF_F_NO_PREALLOC);

/// A process's name as the kernel keeps it: 16 bytes, padded with zeros.
pub type ProcessNameBytes = [u64; 2];

#[derive(Clone, Copy)]
pub struct Watched {
    pub pid: u32,
    follow: u32,
    /// It has a watched name, and the agent has not seen it yet.
    pub is_new: bool,
    has_kubelet: bool,
}

impl Watched {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        let pid = current_pid()?;
        let started = || {
            if volatile(&SETTINGS.typed_task) == 0 {
                start_of(Pointer::current_task())
            } else {
                Pointer(Pointer::current_typed_task().load(Field::TaskLeader)).load(Field::TaskStart)
            }
        };
        match Self::known(pid, started) {
            Some(known) => (known.follow != follow::NOTHING).then_some(known),
            // All of a new process's connections are followed, so a restart loses none.
            None if is_watched(current_name) && is_followed_for_its_name() => {
                Some(Self { pid, follow: follow::EVERYTHING, is_new: true, has_kubelet: false })
            }
            None => None,
        }
    }

    /// Only a process that the agent has read.
    #[inline(always)]
    pub fn task(task: Pointer) -> Option<Self> {
        Self::known(pid_of(task)?, || start_of(task)).filter(|known| known.follow != follow::NOTHING)
    }

    #[inline(always)]
    fn known(pid: u32, started: impl FnOnce() -> u64) -> Option<Self> {
        // SAFETY: the value is plain numbers, copied at once from memory that the map never frees.
        let watch = unsafe { *PROCESSES.get(pid)? };
        (started() <= watch.since).then_some(Self {
            pid,
            follow: watch.follow,
            is_new: false,
            has_kubelet: watch.has_kubelet != 0,
        })
    }

    #[inline(always)]
    pub fn covers(self, socket: Pointer, destination: &RawEndpoint) -> bool {
        // The kubelet sets SO_LINGER before it dials for a probe, and the apiserver never does.
        let is_kubelets = self.has_kubelet && socket.untyped().read::<u64>(Field::LingerTime) != 0;
        !is_kubelets && (self.follow == follow::EVERYTHING || RANGES.get(Key::new(144, *destination)).is_some())
    }
}

/// Whether the current process is root's, on the agent's own network. Any other could be anyone's, and is followed
/// only once the agent has seen what it is.
#[inline(always)]
pub fn is_followed_for_its_name() -> bool {
    let netns = Pointer::current_task().follow(Field::TaskNamespaces).netns(Field::NamespacesNet);
    bpf_get_current_uid_gid() as u32 == 0 && netns == volatile(&SETTINGS.home_netns)
}

#[inline(always)]
fn start_of(task: Pointer) -> u64 {
    task.follow(Field::TaskLeader).read(Field::TaskStart)
}

#[inline(always)]
pub fn current_name() -> ProcessNameBytes {
    let mut name = [0; 2];
    // SAFETY: the helper writes at most the 16 bytes that `name` has.
    unsafe { generated::bpf_get_current_comm(name.as_mut_ptr().cast(), 16) };
    name
}

#[inline(always)]
pub fn is_watched(name: impl FnOnce() -> ProcessNameBytes) -> bool {
    let count = volatile(&SETTINGS.name_count) as usize;
    if count == 0 {
        return false;
    }
    let name = name();
    (0..MAX_NAMES)
        .any(|i| i < count && volatile(&SETTINGS.names[i][0]) == name[0] && volatile(&SETTINGS.names[i][1]) == name[1])
}

#[inline(always)]
pub fn current_pid() -> Option<u32> {
    if volatile(&SETTINGS.pid_namespace) == 0 {
        Some((bpf_get_current_pid_tgid() >> 32) as u32)
    } else {
        pid_of(Pointer::current_task())
    }
}

/// A task's PID as the agent sees it.
#[inline(always)]
pub fn pid_of(task: Pointer) -> Option<u32> {
    const DEEPEST: u64 = 4;
    if volatile(&SETTINGS.pid_namespace) == 0 {
        return Some(task.read(Field::TaskGroup));
    }
    // `struct pid` ends in one `{ int nr; struct pid_namespace *ns; }` for each nested namespace.
    let pid = task.follow(Field::TaskLeader).follow(Field::TaskPid);
    let depth = u64::from(pid.read::<u32>(Field::PidLevel));
    for level in 1..=DEEPEST {
        if level > depth {
            break;
        }
        let [number, namespace]: [u64; 2] = pid.at(Field::PidNumbers).read_at(level * 16);
        if Pointer(namespace).read::<u32>(Field::PidNamespaceInode) == volatile(&SETTINGS.pid_namespace) {
            return Some(number as u32);
        }
    }
    None
}
