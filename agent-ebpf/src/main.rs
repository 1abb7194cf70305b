//! The kernel side of hookwatch.
//!
//! | module | runs | job |
//! |---|---|---|
//! | `cgroup_hooks` | for connections in the watched process's cgroup | follow each from `connect()` to its end |
//! | `host_wide` | for all connections, and only where those hooks cannot be used | the same |
//! | `calls` | on entry to a few of the apiserver's functions | report each webhook call and its outcome |
//! | `dropped` | for each dropped packet | note which flow lost it, and why |
//! | `discovery` | for each exec, rename and move to a cgroup | announce watched processes |
//! | `sample` | when the agent calls it | report one flow as it is now |
//! | `adopt` | when the agent calls it | enter connections that are already open |
//!
//! The last two are attached to nothing. They are not BPF iterators, which some kernels refuse.
//!
//! No program runs for a delivered packet, and none reads a packet's payload.
#![no_std]
#![no_main]
// The BPF target has no `fetch_add`: before Linux 5.12 an atomic add returns nothing.
#![feature(core_intrinsics)]
// For reading a uprobe's registers.
#![feature(asm_experimental_arch)]
#![allow(internal_features)]

mod adopt;
mod calls;
mod cgroup_hooks;
mod discovery;
mod dropped;
mod flows;
mod go;
mod host_wide;
mod kernel;
mod lifecycle;
mod process;
mod report;
mod sample;
mod sockaddr;
mod syn;
mod tunnels;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
