//! Inputs in, outputs out. Nothing here reads a clock or opens a socket.
//!
//! | folder | job |
//! |---|---|
//! | `engine` | Takes each input to its place, and queues the outputs. |
//! | `flows` | Says when a connection has stalled or failed. |
//! | `calls` | Counts the calls to each webhook, and finds the cause of each that failed. |
//! | `incidents` | Makes one incident of an outage's failures, and merges those of several masters. |
//! | `paths` | Says when the way to a range or target is cut, with no traffic. |
//! | `risks` | Finds configuration that will hurt. |
//! | `checks` | The one round of all this that `check` makes. |
//! | `trace` | The one connection that `trace` follows, step by step. |
//! | `causes` | Gathers the facts of a case, and names its cause. |
//! | `memory` | CacheFreshness, recent changes and counts, which all of the above share. |

mod calls;
pub mod causes;
mod checks;
mod context;
mod engine;
mod flows;
pub mod incidents;
mod look_ups;
mod memory;
mod paths;
mod risks;
mod trace;

pub use self::{
    causes::Probing,
    context::{Output, Sampling},
    engine::{Engine, Input, Setup},
    flows::{COUNTING_INTERVAL, Thresholds},
};
