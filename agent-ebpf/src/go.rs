//! Reading a Go function's arguments on entry. All that is read is untrusted, and a bad address
//! gives zeros.

use aya_ebpf::helpers::generated;
use hookwatch_common::GoRegisters;

use crate::kernel::{Pointer, SETTINGS, volatile};

/// A Go string or slice.
#[derive(Clone, Copy)]
pub struct GoBytes {
    pub address: u64,
    pub length: u64,
}

impl GoBytes {
    pub const NONE: Self = Self { address: 0, length: 0 };

    /// One of the pieces of `size` bytes that it falls into. Beyond its end they are empty.
    #[inline(always)]
    pub fn part(self, index: usize, size: usize) -> Self {
        let start = (index * size) as u64;
        Self { address: self.address.wrapping_add(start), length: self.length.saturating_sub(start).min(size as u64) }
    }

    /// The one whose header is at `address`.
    #[inline(always)]
    pub fn at(address: u64) -> Self {
        let [address, length] = words(address);
        Self { address, length }
    }
}

#[inline(always)]
pub fn words<const N: usize>(address: u64) -> [u64; N] {
    let mut words = core::mem::MaybeUninit::<[u64; N]>::uninit();
    // SAFETY: the helper survives faults and always fills `words`, with zeros on failure.
    unsafe {
        generated::bpf_probe_read_user(words.as_mut_ptr().cast(), 8 * N as u32, address as *const _);
        words.assume_init()
    }
}

#[inline(always)]
pub fn word(address: u64) -> u64 {
    words::<1>(address)[0]
}

/// A uprobe's context.
#[derive(Clone, Copy)]
pub struct GoFrame(pub Pointer);

impl GoFrame {
    /// A context can be read only at offsets that are in the instruction, so a helper reads it.
    #[inline(always)]
    fn register(self, offset: impl FnOnce(&GoRegisters) -> &u16) -> u64 {
        self.0.read_at(volatile(offset(&SETTINGS.go)).into())
    }

    #[inline(always)]
    pub fn goroutine(self) -> u64 {
        self.register(|go| &go.goroutine)
    }

    #[inline(always)]
    pub fn instruction(self) -> u64 {
        self.register(|go| &go.instruction)
    }

    /// A word of the arguments. A string or an interface takes two, and a slice three. This holds
    /// only while no argument straddles the last register.
    #[inline(always)]
    pub fn word(self, index: usize) -> u64 {
        let count = usize::from(volatile(&SETTINGS.go.count));
        if index < count {
            self.register(|go| &go.arguments[index])
        } else {
            word(self.register(|go| &go.stack) + 8 * (1 + index - count) as u64)
        }
    }

    #[inline(always)]
    pub fn string(self, index: usize) -> GoBytes {
        GoBytes { address: self.word(index), length: self.word(index + 1) }
    }
}
