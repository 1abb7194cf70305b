//! hookwatch says why kube-apiserver cannot reach a webhook, while the call still hangs.
//!
//! Data goes one way: [`observe`] reads the outside world, [`diagnose`] turns observations into
//! events, and [`report`] puts those before people and programs. [`model`] holds the types that
//! pass between them, [`state`] what outlasts a restart, and [`commands`] wires them together.
//!
//! The supported interface is the command line. This library exists for the binary, its tests
//! and its fuzz targets.
#![doc(hidden)]
// Without `run` and `trace`, much of the engine has no caller.
#![cfg_attr(not(target_os = "linux"), allow(unused))]

pub mod commands;
pub mod diagnose;
#[cfg(target_os = "linux")]
pub mod fuzzing;
pub mod model;
pub mod observe;
pub mod report;
pub mod state;
