use std::{
    io::{self, BufRead, IsTerminal},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};

use super::{flags, print};
use crate::{
    model::Status,
    report::{
        control::{self, ControlRequest},
        status_table,
        terminal::{Format, Palette, harmless},
    },
};

/// One row for each target, worst first
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  sudo hookwatch status --watch\n  sudo hookwatch status | jq '.targets[] | select(.state != \"ok\")'"
)]
pub struct StatusArgs {
    /// Keep it live
    #[arg(long, short, env = "HOOKWATCH_WATCH", value_parser = clap::builder::FalseyValueParser::new())]
    watch: bool,
    #[command(flatten)]
    socket: flags::SocketPath,
    // Accepted so that one set of flags serves `run`, `tail` and `status`.
    #[arg(long, hide = true)]
    state_dir: Option<std::path::PathBuf>,
}

pub fn run(args: &StatusArgs, format: Format) -> Result<()> {
    let redraw = args.watch && format == Format::Text && io::stdout().is_terminal();
    let mut first = true;
    loop {
        let page = match page(&args.socket.socket, format) {
            Ok(page) => page,
            Err(error) if first => return Err(error),
            // The agent may be restarting.
            Err(error) if format == Format::Text => harmless(&format!("{error:#}")) + "\n",
            Err(_) => String::new(),
        };
        // Overwriting in place does not flicker as clearing does.
        print(&if redraw {
            format!("{}\x1b[H{}\x1b[J", if first { "\x1b[2J" } else { "" }, page.replace('\n', "\x1b[K\n"))
        } else {
            page
        })?;
        if !args.watch {
            return Ok(());
        }
        first = false;
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn page(socket: &Path, format: Format) -> Result<String> {
    let mut line = String::new();
    control::ask(socket, &ControlRequest::Status)
        .and_then(|mut answer| answer.read_line(&mut line))
        .map_err(|error| unreachable(socket, &error))?;
    let status: Status =
        serde_json::from_str(&line).context("the agent gave no answer; it may be overloaded or stopping")?;
    Ok(if format == Format::Json {
        harmless(line.trim_end()) + "\n"
    } else {
        status_table::render(&status, Palette::for_stdout())
    })
}

pub fn unreachable(socket: &Path, error: &io::Error) -> anyhow::Error {
    let socket = socket.display();
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            anyhow!("no permission for {socket}: use sudo, or join the agent's --socket-group")
        }
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            anyhow!("no agent is running on {socket}: start one with `sudo hookwatch run`, or give its --socket")
        }
        io::ErrorKind::WouldBlock => anyhow!("the agent on {socket} does not answer"),
        _ => anyhow!("cannot talk to the agent on {socket}: {error}"),
    }
}
