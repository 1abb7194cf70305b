//! Upgrades from an old release, which keep its settings and its state.

mod chart;
mod deb;
