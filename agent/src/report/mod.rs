//! Putting events and state before people and programs.

pub mod board;
pub mod checklist;
pub mod control;
pub mod feed;
pub mod http;
pub mod journal;
pub mod metrics;
pub mod outlet;
pub mod runbook;
pub mod terminal;
pub mod text;

use crate::model::Status;

/// Asks the agent's loop for its state. `None` if the loop does not answer.
pub type AskStatus = std::sync::Arc<dyn Fn() -> futures_util::future::BoxFuture<'static, Option<Status>> + Send + Sync>;
