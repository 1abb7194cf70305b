//! `run`, `check` and `trace` on a simulated host. These tests need no root, no network and no other program.

mod agent;
mod calls;
mod check;
mod cluster;
mod folding;
mod host;
mod paths;
mod risks;
mod trace;
