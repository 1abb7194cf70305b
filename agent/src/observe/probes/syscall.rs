//! Two `bpf()` commands for the hot path, with no allocation for each call.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use hookwatch_common::FLOW_BYTES;

const BPF_PROG_TEST_RUN: libc::c_int = 10;
const BPF_MAP_LOOKUP_BATCH: libc::c_int = 24;

/// Runs a program that is attached to nothing, here and now, and returns its result.
pub fn run(program: BorrowedFd, arguments: &[u64]) -> io::Result<u32> {
    #[repr(C)]
    #[derive(Default)]
    struct Run {
        program: u32,
        result: u32,
        packet: [u64; 4],
        context_size: u32,
        context_size_out: u32,
        context: u64,
    }
    let mut run = Run {
        program: program.as_raw_fd() as u32,
        context_size: size_of_val(arguments) as u32,
        context: arguments.as_ptr() as u64,
        ..Run::default()
    };
    // SAFETY: the kernel reads `arguments`, whose size is given, and writes only `result`.
    unsafe { bpf(BPF_PROG_TEST_RUN, &mut run) }.map(|()| run.result)
}

/// The keys of the flow table. Unlike a walk from key to key, this does not start over when
/// an entry goes, and misses none that stays.
pub fn flow_keys(map: BorrowedFd, keys: &mut Vec<u64>) -> io::Result<()> {
    const BATCH: usize = 128;
    #[repr(C)]
    #[derive(Default)]
    struct Batch {
        from: u64,
        to: u64,
        keys: u64,
        values: u64,
        count: u32,
        map: u32,
    }
    let (mut some, mut values, mut place) = ([0u64; BATCH], [0u8; BATCH * FLOW_BYTES], 0u64);
    let place = &raw mut place as u64;
    let mut batch = Batch {
        to: place,
        keys: some.as_mut_ptr() as u64,
        values: values.as_mut_ptr() as u64,
        map: map.as_raw_fd() as u32,
        ..Batch::default()
    };
    keys.clear();
    loop {
        batch.count = BATCH as u32;
        // SAFETY: the arrays have room for `count` entries: the keys are addresses, and the
        // probes assert at build time that a value is `FLOW_BYTES` long.
        let result = unsafe { bpf(BPF_MAP_LOOKUP_BATCH, &mut batch) };
        let last = matches!(&result, Err(error) if error.kind() == io::ErrorKind::NotFound);
        result.or_else(|error| if last { Ok(()) } else { Err(error) })?;
        keys.extend_from_slice(&some[..batch.count as usize]);
        if last {
            return Ok(());
        }
        batch.from = place;
    }
}

/// # Safety
///
/// The addresses in `attributes` must be valid for whatever `command` does with them.
unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<()> {
    // SAFETY: `attributes` is writable and its size is given; the caller vouches for the rest.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
