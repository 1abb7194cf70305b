//! Runs the live view. Agents are asked on other threads, so that a slow one holds up no key.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, SyncSender},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyEventKind},
};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::{REFRESH, RemoteAgents, StatusArgs};
use crate::report::{
    control_client::{self, Feed, FeedItem},
    status::live::{AfterKey, LiveView, ScreenUpdate},
};

const WAIT_FOR_KEY: Duration = Duration::from_millis(100);
const QUEUE: usize = 4096;

pub fn run(args: &StatusArgs, remote: Option<RemoteAgents>) -> Result<()> {
    let (sender, updates) = mpsc::sync_channel(QUEUE);
    if let Some(mut remote) = remote {
        ask_again_and_again(sender, move || ScreenUpdate::Masters(remote.ask()));
    } else {
        let (socket, feed) = (args.socket.socket.clone(), Feed::new(&args.socket.socket, &args.state.state_dir));
        control_client::status(&socket)?;
        let status = move || {
            control_client::status(&socket).map(|(status, _)| Box::new(status)).map_err(|error| format!("{error:#}"))
        };
        ask_again_and_again(sender.clone(), move || ScreenUpdate::Status(status()));
        std::thread::spawn(move || pass_events(feed, &sender));
    }
    // The terminal must be put back however the view ends.
    let is_stopped = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_stopped.clone())?;
    }
    let shown = ratatui::try_init()
        .context("cannot use this terminal")
        .and_then(|mut screen| show(&mut screen, &updates, &is_stopped));
    let _ = ratatui::try_restore();
    shown
}

fn ask_again_and_again(sender: SyncSender<ScreenUpdate>, mut ask: impl FnMut() -> ScreenUpdate + Send + 'static) {
    std::thread::spawn(move || {
        while sender.send(ask()).is_ok() {
            std::thread::sleep(REFRESH);
        }
    });
}

fn pass_events(mut feed: Feed, sender: &SyncSender<ScreenUpdate>) -> Option<()> {
    loop {
        if let FeedItem::Event { line, .. } = feed.read()
            && let Ok(record) = serde_json::from_str(&line.json)
        {
            sender.send(ScreenUpdate::Event(record)).ok()?;
        }
    }
}

fn show(screen: &mut DefaultTerminal, updates: &mpsc::Receiver<ScreenUpdate>, is_stopped: &AtomicBool) -> Result<()> {
    let (mut view, mut has_changed) = (LiveView::default(), true);
    while !is_stopped.load(Relaxed) {
        for update in updates.try_iter().take(QUEUE) {
            view.update(update);
            has_changed = true;
        }
        if has_changed {
            screen.draw(|frame| view.draw(frame))?;
        }
        has_changed = event::poll(WAIT_FOR_KEY)?;
        if has_changed
            && let Event::Key(key) = event::read()?
            && key.kind == KeyEventKind::Press
            && view.press(key) == AfterKey::Quit
        {
            break;
        }
    }
    Ok(())
}
