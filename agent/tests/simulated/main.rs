//! `run`, `check` and `trace` on a simulated host, and the promises to users.
//! These tests need no root, no network and no other program.

mod advice;
mod agent;
mod availability;
mod bypass;
mod calls;
mod check;
mod cluster;
mod dossier;
mod early_warnings;
mod files;
mod flows;
mod folding;
mod forecast;
mod host;
mod incidents;
mod monitor;
mod paths;
mod pods;
mod present_faults;
mod recordings;
mod risks;
mod root_causes;
mod schema;
mod stored_state;
mod trace;
mod tunnels;
