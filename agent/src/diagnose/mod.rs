//! From observations to verdicts. Nothing here reads a clock or opens a socket.
//!
//! | module | job |
//! |---|---|
//! | `targets` | The webhooks, Services and pods that are known. |
//! | `lookup` | Asks the kernel about the path to an address. |
//! | `causes` | For each cause: its rule, its words, its page and its place on the path. |
//! | `advice` | Fits a finding to the pod that failed, and adds what is blocked and the way out. |
//! | `watch` | The engine of `run`, which follows flows, calls, paths and risks. |
//! | `check`, `trace` | Those two commands, over the same look-ups and rules. |
//! | `incidents` | Reads incidents back from the records of one master or several. |

mod advice;
pub mod causes;
pub mod check;
pub mod incidents;
pub mod lookup;
mod targets;
pub mod trace;
mod watch;

pub use self::watch::{COUNTING_INTERVAL, Engine, Input, Monitor, Output, Probing, Round, Sampling, Setup, Thresholds};
