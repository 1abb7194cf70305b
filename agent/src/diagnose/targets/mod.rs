//! The webhooks, Services and pods that are known, and which of them each process calls.

mod directory;
mod scope;

pub use self::{
    directory::{Absence, Directory, Target, UnavailableApi},
    scope::Scope,
};
