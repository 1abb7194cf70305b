//! What the probes and the agent share: settings going in, records coming out.
//!
//! Every type is `Pod`, so the compiler proves that it has no padding. The verifier refuses to
//! hand uninitialised bytes to a map.
#![no_std]

mod calls;
mod fields;
mod records;
mod settings;

pub use calls::*;
pub use fields::Field;
pub use records::*;
pub use settings::*;
