//! The kernel side of hookwatch.
//!
//! | program | runs | job |
//! |---|---|---|
//! | `connect4`, `connect6` | per `connect()` | enter a watched process's attempt in the flow table |
//! | `state` | per TCP state change | count successes, report failures and ends |
//! | `release` | per closed socket | report an attempt that never sent a SYN |
//! | `dropped` | per dropped packet | note which flow lost it, and why |
//! | `sample` | when the agent calls it | report one flow as it is now |
//! | `adopt` | when the agent calls it | enter connections that are already open |
//!
//! The last two are attached to nothing. They are not BPF iterators, which some kernels refuse.
//!
//! No program runs for a delivered packet, none reads a payload, and the cgroup hooks always
//! allow. All of them load on Linux 5.10.
#![no_std]
#![no_main]
// The BPF target has no `fetch_add`: before Linux 5.12 an atomic add returns nothing.
#![feature(core_intrinsics)]
#![allow(internal_features)]

mod adopt;
mod connect;
mod dropped;
mod flows;
mod kernel;
mod process;
mod report;
mod state;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
