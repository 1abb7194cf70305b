use serde_json::json;
use strum::VariantArray;

use crate::{
    diagnose::causes::definition,
    model::Cause,
    report::{
        runbook,
        terminal::{self, Format, Palette},
    },
};

/// Say what a cause means, and how to confirm and fix it
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  hookwatch explain                  list the causes\n  hookwatch explain mtu_blackhole"
)]
pub struct ExplainArgs {
    /// With none, all causes are listed
    #[arg(ignore_case = true, hide_possible_values = true)]
    cause: Option<Cause>,
}

/// Prose stays prose in a pipe, for the sake of pagers.
pub fn render(args: &ExplainArgs, format: Option<Format>) -> String {
    let as_json = |&cause: &Cause| json!({"cause": cause, "meaning": definition(cause).meaning, "confirm": definition(cause).confirm, "fix": definition(cause).fix});
    match (args.cause, format) {
        (Some(cause), Some(Format::Json)) => terminal::json(&as_json(&cause)) + "\n",
        (None, Some(Format::Json)) => {
            Cause::VARIANTS.iter().map(|cause| terminal::json(&as_json(cause)) + "\n").collect()
        }
        (Some(cause), _) => runbook::explain(cause, Palette::for_stdout()),
        (None, _) => runbook::index(Palette::for_stdout()),
    }
}
