//! Reading the address that is passed to `connect()`.

use aya_ebpf::helpers::generated;
use hookwatch_common::RawEndpoint;

use crate::kernel::{AF_INET, AF_INET6, Pointer};

#[derive(Clone, Copy)]
pub enum AddressSpace {
    User,
    Kernel,
}

#[inline(always)]
pub fn read(address: u64, memory: AddressSpace) -> Option<RawEndpoint> {
    // `sockaddr_in` and `sockaddr_in6` both begin with the family and the port.
    let [start, v4] = words::<2>(address, memory);
    let port = (start >> 16) as u16;
    match start as u16 {
        AF_INET => Some(RawEndpoint::v4(v4, port)),
        AF_INET6 => Some(RawEndpoint::v6(words(address + 8, memory), port)),
        _ => None,
    }
}

#[inline(always)]
fn words<const N: usize>(address: u64, memory: AddressSpace) -> [u32; N] {
    match memory {
        AddressSpace::Kernel => Pointer(address).read_at(0),
        AddressSpace::User => {
            let mut words = [0; N];
            // SAFETY: the helper survives faults and writes no more than the size given.
            unsafe { generated::bpf_probe_read_user(words.as_mut_ptr().cast(), 4 * N as u32, address as *const _) };
            words
        }
    }
}
