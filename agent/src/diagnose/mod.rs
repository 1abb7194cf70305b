//! From observations to verdicts. Nothing here reads a clock or opens a socket.
//!
//! | module | job |
//! |---|---|
//! | `targets` | The webhooks, Services and pods that are known. |
//! | `lookup` | Asks the kernel about the path to an address. |
//! | `causes` | For each cause: its rule, its words, its page and its place on the path. |
//! | `root_causes` | Says why a target fails, from its dossier. |
//! | `advice` | Makes a finding of a diagnosis, with what is blocked and the way out. |
//! | `bypass` | Plans the change that lets a failing webhook's requests through, and its undoing. |
//! | `watch` | The engine of `run`, which follows flows, calls, paths and risks. |
//! | `check`, `trace` | Those two commands, over the same look-ups and rules. |
//! | `incidents` | Reads incidents back from the records of one master or several. |

mod advice;
pub mod bypass;
pub mod causes;
pub mod check;
pub mod incidents;
pub mod lookup;
pub(crate) mod root_causes;
pub(crate) mod targets;
pub mod trace;
mod watch;

pub use self::watch::{COUNTING_INTERVAL, Engine, Input, Monitor, Output, Probing, Round, Sampling, Setup, Thresholds};
