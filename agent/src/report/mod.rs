//! Putting events and state before people and programs.

pub mod background_writer;
pub mod bypass;
pub mod checklist;
pub mod commands;
pub mod control;
pub mod control_client;
pub mod digest;
mod finding_json;
pub mod http;
pub mod incidents;
pub mod metrics;
pub mod publisher;
pub mod runbook;
pub mod status;
pub mod terminal;
pub mod text;
pub mod trace;

use crate::model::Status;

/// Asks the agent's loop for its state. `None` if the loop does not answer.
pub type AskStatus = std::sync::Arc<dyn Fn() -> futures_util::future::BoxFuture<'static, Option<Status>> + Send + Sync>;
