//! Which processes and destinations are watched.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::{bpf_get_current_pid_tgid, generated},
    macros::map,
    maps::{HashMap, LpmTrie, lpm_trie::Key},
};
use hookwatch_common::{Endpoint, Field, MAX_NAMES, MAX_PROCESSES, MAX_RANGES, Watch};

use crate::kernel::{Address, SETTINGS, setting};

#[map]
static PROCESSES: HashMap<u32, Watch> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[map]
static RANGES: LpmTrie<Endpoint, u8> = LpmTrie::with_max_entries(MAX_RANGES, BPF_F_NO_PREALLOC);

#[derive(Clone, Copy)]
pub struct Watched {
    pub pid: u32,
    /// It has a watched name, and the agent has not read its ranges yet.
    pub stranger: bool,
    everything: bool,
}

impl Watched {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        let pid = if setting(&SETTINGS.pid_namespace) == 0 {
            (bpf_get_current_pid_tgid() >> 32) as u32
        } else {
            pid_in_agents_namespace(Address::current_task())?
        };
        // A stranger's connections are all followed, so a restart loses none.
        Self::known(pid, Address::current_task)
            .or_else(|| has_watched_name().then_some(Self { pid, stranger: true, everything: true }))
    }

    #[inline(always)]
    pub fn task(task: Address) -> Option<Self> {
        if setting(&SETTINGS.pid_namespace) == 0 {
            Self::known(task.read(Field::TaskGroup), || task)
        } else {
            Self::known(pid_in_agents_namespace(task)?, || task)
        }
    }

    #[inline(always)]
    fn known(pid: u32, task: impl FnOnce() -> Address) -> Option<Self> {
        // SAFETY: the value is two numbers, copied at once from memory that the map never frees.
        let watch = unsafe { *PROCESSES.get(pid)? };
        let started: u64 = task().follow(Field::TaskLeader).read(Field::TaskStart);
        (started <= watch.since).then_some(Self { pid, stranger: false, everything: watch.everything != 0 })
    }

    #[inline(always)]
    pub fn covers(self, destination: &Endpoint) -> bool {
        self.everything || RANGES.get(Key::new(144, *destination)).is_some()
    }
}

#[inline(always)]
fn has_watched_name() -> bool {
    let count = setting(&SETTINGS.name_count) as usize;
    if count == 0 {
        return false;
    }
    let mut name = [0u64; 2];
    // SAFETY: the helper writes at most the 16 bytes that `name` has.
    unsafe { generated::bpf_get_current_comm(name.as_mut_ptr().cast(), 16) };
    (0..MAX_NAMES)
        .any(|i| i < count && setting(&SETTINGS.names[i][0]) == name[0] && setting(&SETTINGS.names[i][1]) == name[1])
}

/// `struct pid` ends in one `{ int nr; struct pid_namespace *ns; }` for each nested namespace.
#[inline(always)]
fn pid_in_agents_namespace(task: Address) -> Option<u32> {
    const DEEPEST: u64 = 4;
    let pid = task.follow(Field::TaskLeader).follow(Field::TaskPid);
    let depth = u64::from(pid.read::<u32>(Field::PidLevel));
    for level in 1..=DEEPEST {
        if level > depth {
            break;
        }
        let [number, namespace]: [u64; 2] = pid.at(Field::PidNumbers).read_at(level * 16);
        if Address(namespace).read::<u32>(Field::PidNamespaceInode) == setting(&SETTINGS.pid_namespace) {
            return Some(number as u32);
        }
    }
    None
}
