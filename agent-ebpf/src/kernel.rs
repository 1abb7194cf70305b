//! Reading the settings and the kernel's memory.

use aya_ebpf::{
    EbpfContext,
    helpers::{bpf_ktime_get_ns, generated},
    programs::RawTracePointContext,
};
use bytemuck::{Pod, Zeroable};
use hookwatch_common::{Field, RawEndpoint, Settings};

pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;
pub const IPPROTO_TCP: u16 = 6;
const SOCK_STREAM: u16 = 1;

#[unsafe(no_mangle)]
// SAFETY: `Settings` is `Pod`, so zero bytes are a value of it.
pub static SETTINGS: Settings = unsafe { core::mem::zeroed() };

/// Reads a value that changes behind the compiler's back, as the loader changes [`SETTINGS`].
#[inline(always)]
pub fn volatile<T: Copy>(member: &T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(member) }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { bpf_ktime_get_ns() }
}

/// Roughly, and wrapping around.
#[inline(always)]
pub fn milliseconds(nanoseconds: u64) -> u32 {
    (nanoseconds >> 20) as u32
}

#[inline(always)]
pub fn add(counter: *mut i64, amount: i64) {
    use core::intrinsics::{AtomicOrdering, atomic_xadd};
    // SAFETY: the verifier refuses the program unless this is an aligned pointer into a map.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(counter, amount) };
}

/// Zeroes a record a word at a time. The compiler would call a `memset` that goes byte by byte,
/// and whose frame counts against the 512 bytes of stack.
#[inline(always)]
pub fn zeroed<T: Pod>(place: &mut core::mem::MaybeUninit<T>) -> &mut T {
    const { assert!(align_of::<T>() == 8) };
    // SAFETY: `T` is whole aligned words, all of which are written, and zeros are a `Pod`.
    unsafe {
        (0..size_of::<T>() / 8).for_each(|word| place.as_mut_ptr().cast::<u64>().add(word).write_volatile(0));
        place.assume_init_mut()
    }
}

/// An argument of a raw tracepoint, or of a program that the agent runs itself.
#[inline(always)]
pub fn argument(ctx: &RawTracePointContext, index: usize) -> u64 {
    // SAFETY: the context is an array of numbers, and the kernel runs no program with fewer
    // than it reads.
    unsafe { ctx.as_ptr().cast::<u64>().add(index).read_volatile() }
}

/// The address of something in the kernel.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Pointer(pub u64);

impl Pointer {
    #[inline(always)]
    pub fn current_task() -> Self {
        // SAFETY: the helper takes nothing and cannot fail.
        Self(unsafe { generated::bpf_get_current_task() })
    }

    /// The current task, with its type known to the verifier. Needs [`Settings::typed_task`].
    #[inline(always)]
    pub fn current_typed_task() -> Self {
        // SAFETY: the helper takes nothing and cannot fail.
        Self(unsafe { generated::bpf_get_current_task_btf() } as u64)
    }

    /// Turns a pointer that the verifier allows no arithmetic on into a plain number.
    #[inline(always)]
    pub fn untyped(self) -> Self {
        Self(Self(&raw const self as u64).read_at(0))
    }

    /// Reads through a helper. A bad address gives zeros.
    #[inline(always)]
    pub fn read_at<T: Pod>(self, offset: u64) -> T {
        let mut value = core::mem::MaybeUninit::<T>::uninit();
        let (to, from) = (value.as_mut_ptr().cast(), self.0.wrapping_add(offset) as *const _);
        // SAFETY: the helper survives faults and always fills `value`, with zeros on failure.
        // Any bytes are a `Pod`.
        unsafe {
            generated::bpf_probe_read_kernel(to, size_of::<T>() as u32, from);
            value.assume_init()
        }
    }

    #[inline(always)]
    pub fn at(self, field: Field) -> Self {
        Self(self.0 + u64::from(volatile(&SETTINGS.offsets[field as usize])))
    }

    /// The structure of which this is the given member.
    #[inline(always)]
    pub fn container(self, field: Field) -> Self {
        Self(self.0.wrapping_sub(Self(0).at(field).0))
    }

    #[inline(always)]
    pub fn read<T: Pod>(self, field: Field) -> T {
        self.at(field).read_at(0)
    }

    #[inline(always)]
    pub fn follow(self, field: Field) -> Self {
        Self(self.read(field))
    }

    /// Reads with one instruction. Only for pointers whose type the verifier knows.
    #[inline(always)]
    pub fn load<T: Pod>(self, field: Field) -> T {
        self.at(field).load_at(0)
    }

    #[inline(always)]
    pub fn load_at<T: Pod>(self, offset: u64) -> T {
        // SAFETY: the verifier checks the load against BTF, and makes it survive faults.
        unsafe { core::ptr::read_volatile((self.0 + offset) as *const T) }
    }

    /// One of a call's first two arguments, where this is a `pt_regs`.
    #[inline(always)]
    pub fn argument(self, index: usize) -> Self {
        Self(self.0 + u64::from(volatile(&SETTINGS.argument_registers[index])))
    }

    /// The open file with this number, where this is a task's descriptor table.
    #[inline(always)]
    pub fn file(self, descriptor: u64) -> Self {
        Self(self.follow(Field::TableFiles).read_at(descriptor * 8))
    }

    /// The descriptor table of this task.
    #[inline(always)]
    pub fn descriptors(self) -> Self {
        self.follow(Field::TaskFiles).follow(Field::FilesTable)
    }

    /// The socket behind this file, if it is one.
    #[inline(always)]
    pub fn socket(self) -> Option<Self> {
        const S_IFMT: u16 = 0o170000;
        const S_IFSOCK: u16 = 0o140000;
        let is_socket = self.0 != 0 && self.follow(Field::FileInode).read::<u16>(Field::InodeMode) & S_IFMT == S_IFSOCK;
        is_socket.then(|| self.follow(Field::FileData).follow(Field::SocketSock))
    }

    #[inline(always)]
    pub fn is_tcp(self) -> bool {
        self.read::<u16>(Field::Protocol) == IPPROTO_TCP && self.read::<u16>(Field::SocketType) == SOCK_STREAM
    }

    /// The inode of the network namespace that `field` points to.
    #[inline(always)]
    pub fn netns(self, field: Field) -> u32 {
        self.follow(field).read(Field::NetInode)
    }

    #[inline(always)]
    pub fn peer(self) -> RawEndpoint {
        self.endpoint(Field::PeerV4, Field::PeerV6, Field::PeerPort)
    }

    #[inline(always)]
    pub fn local(self) -> RawEndpoint {
        self.endpoint(Field::LocalV4, Field::LocalV6, Field::LocalPort)
    }

    #[inline(always)]
    fn endpoint(self, v4: Field, v6: Field, port: Field) -> RawEndpoint {
        if self.read::<u16>(Field::Family) == AF_INET {
            RawEndpoint::v4(self.read(v4), self.read(port))
        } else {
            RawEndpoint::v6(self.read(v6), self.read(port))
        }
    }
}
