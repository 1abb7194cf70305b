//! Reading a Go function's arguments on entry. All that is read is untrusted, and a bad address
//! gives zeros.

use core::arch::asm;

use aya_ebpf::{EbpfContext, helpers::generated, programs::ProbeContext};

use crate::kernel::{SETTINGS, volatile};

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

/// The offsets in `pt_regs` of what Go's calling convention uses. They are part of the kernel's interface.
struct Registers {
    /// The first words of a function's arguments. The rest are on the stack, after the return address.
    arguments: &'static [usize],
    goroutine: usize,
    stack: usize,
    instruction: usize,
}

/// The arguments are in ax, bx, cx, di, si and r8 to r11, and the goroutine is in r14.
const X86: Registers =
    Registers { arguments: &[80, 40, 88, 112, 104, 72, 64, 56, 48], goroutine: 8, stack: 152, instruction: 128 };
/// The arguments are in x0 to x15, and the goroutine is in x28.
const ARM64: Registers = Registers {
    arguments: &[0, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120],
    goroutine: 224,
    stack: 248,
    instruction: 256,
};

impl Registers {
    /// The register that holds a word of the arguments, or else the stack pointer.
    const fn leading_to(&self, index: usize) -> usize {
        if index < self.arguments.len() { self.arguments[index] } else { self.stack }
    }
}

/// Reads a register with one instruction, where a helper would take fifty times as long.
///
/// The verifier wants the offset in that instruction, and the compiler would merge the two architectures' loads into one
/// whose offset is computed.
macro_rules! register {
    ($frame:expr, $($offset:tt)+) => {{
        let value: u64;
        // SAFETY: the context is this architecture's `pt_regs`, and the verifier checks the offset against its size.
        unsafe {
            if is_arm64() {
                asm!("{} = *(u64 *)({} + {})", out(reg) value, in(reg) $frame.0, const ARM64.$($offset)+);
            } else {
                asm!("{} = *(u64 *)({} + {})", out(reg) value, in(reg) $frame.0, const X86.$($offset)+);
            }
        }
        value
    }};
}

#[inline(always)]
fn is_arm64() -> bool {
    volatile(&SETTINGS.is_arm64) != 0
}

/// A uprobe's context.
#[derive(Clone, Copy)]
pub struct GoFrame(*mut core::ffi::c_void);

impl GoFrame {
    #[inline(always)]
    pub fn of(ctx: &ProbeContext) -> Self {
        Self(ctx.as_ptr())
    }

    #[inline(always)]
    pub fn goroutine(self) -> u64 {
        register!(self, goroutine)
    }

    #[inline(always)]
    pub fn instruction(self) -> u64 {
        register!(self, instruction)
    }

    /// A word of the arguments. A string or an interface takes two, and a slice three. This holds
    /// only while no argument straddles the last register.
    #[inline(always)]
    pub fn word<const INDEX: usize>(self) -> u64 {
        let (value, in_registers) = (register!(self, leading_to(INDEX)), X86.arguments.len());
        if INDEX < in_registers || is_arm64() { value } else { word(value + 8 * (1 + INDEX - in_registers) as u64) }
    }
}
