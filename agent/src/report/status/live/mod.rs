//! The full-screen view of `status --watch`: what it shows, and what the keys do.

mod details;
mod draw;

use std::collections::VecDeque;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::masters::{self, MergedTarget};
use crate::model::{Event, Master, Overview, Record, Status};

const MOST_EVENTS: usize = 2000;

/// What the view is told, as it comes.
pub enum ScreenUpdate {
    /// From this host's agent, or why it did not answer.
    Status(Result<Box<Status>, String>),
    Masters(Vec<Master>),
    Event(Box<Record>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    List,
    TypingFilter,
    /// The selected target has the whole screen.
    Details,
}

#[derive(PartialEq, Eq)]
pub enum AfterKey {
    GoOn,
    Quit,
}

#[derive(Default)]
pub struct LiveView {
    masters: Vec<Master>,
    /// Only this host's agent gives these.
    events: VecDeque<Record>,
    mode: Mode,
    filter: String,
    /// The title of the chosen target, which stays chosen as the order changes. Otherwise it is the worst.
    chosen: Option<String>,
    first_row: usize,
    first_detail: usize,
    /// How many rows or lines were last drawn.
    page: usize,
}

impl LiveView {
    pub fn update(&mut self, update: ScreenUpdate) {
        match update {
            ScreenUpdate::Status(status) => {
                let overview = status.as_ref().map(|status| Overview::from(&**status)).map_err(String::clone);
                self.masters = vec![Master { name: String::new(), url: String::new(), overview, status }];
            }
            ScreenUpdate::Masters(masters) => self.masters = masters,
            ScreenUpdate::Event(record)
                if record.event.keys().is_empty() || matches!(record.event, Event::Suppressed { .. }) => {}
            ScreenUpdate::Event(record) => {
                self.events.drain(..(self.events.len() + 1).saturating_sub(MOST_EVENTS));
                self.events.push_back(*record);
            }
        }
    }

    /// Those of the agents that show their verdicts.
    fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.masters.iter().filter_map(|master| master.status.as_deref().ok())
    }

    fn is_local(&self) -> bool {
        matches!(&self.masters[..], [only] if only.url.is_empty())
    }

    /// Those that the filter lets through, worst first.
    fn rows(&self) -> Vec<MergedTarget<'_>> {
        let wanted = self.filter.to_lowercase();
        let fits = |row: &MergedTarget| {
            let registrations =
                self.statuses().flat_map(|status| &status.registrations).filter(|own| own.target == row.title);
            let names = row
                .webhooks()
                .iter()
                .map(|webhook| webhook.name.clone())
                .chain(registrations.filter_map(|own| own.configuration.clone()));
            let mut words = names
                .chain([row.title.clone(), row.worst().to_string()])
                .chain(row.causes().into_iter().map(|cause| cause.to_string()));
            wanted.is_empty() || words.any(|word| word.to_lowercase().contains(&wanted))
        };
        masters::merge(&self.masters).into_iter().filter(fits).collect()
    }

    fn selected(&self, rows: &[MergedTarget]) -> usize {
        rows.iter().position(|row| Some(&row.title) == self.chosen.as_ref()).unwrap_or(0)
    }

    pub fn press(&mut self, key: KeyEvent) -> AfterKey {
        let page = self.page.max(1) as isize;
        match (self.mode, key.code) {
            (_, KeyCode::Char('c')) if key.modifiers.contains(KeyModifiers::CONTROL) => return AfterKey::Quit,
            (Mode::TypingFilter, KeyCode::Char(letter)) => self.filter.push(letter),
            (Mode::TypingFilter, KeyCode::Backspace) => _ = self.filter.pop(),
            (Mode::TypingFilter, KeyCode::Enter) | (Mode::Details, KeyCode::Enter | KeyCode::Esc) => {
                self.mode = Mode::List
            }
            (_, KeyCode::Esc) => (self.mode, self.filter, self.chosen) = Default::default(),
            (_, KeyCode::Char('q')) => return AfterKey::Quit,
            (_, KeyCode::Char('/')) => (self.mode, self.filter) = (Mode::TypingFilter, String::new()),
            (_, KeyCode::Enter) => {
                self.scroll(0);
                (self.mode, self.first_detail) = (Mode::Details, 0);
            }
            (_, KeyCode::Down | KeyCode::Char('j')) => self.scroll(1),
            (_, KeyCode::Up | KeyCode::Char('k')) => self.scroll(-1),
            (_, KeyCode::PageDown | KeyCode::Char(' ')) => self.scroll(page),
            (_, KeyCode::PageUp) => self.scroll(-page),
            (_, KeyCode::End | KeyCode::Char('G')) => self.scroll(isize::MAX),
            (Mode::Details, KeyCode::Home | KeyCode::Char('g')) => self.first_detail = 0,
            (_, KeyCode::Home | KeyCode::Char('g')) => self.chosen = None,
            _ => {}
        }
        AfterKey::GoOn
    }

    fn scroll(&mut self, by: isize) {
        if self.mode == Mode::Details {
            self.first_detail = self.first_detail.saturating_add_signed(by);
        } else {
            let rows = self.rows();
            self.chosen =
                rows.get(self.selected(&rows).saturating_add_signed(by)).or(rows.last()).map(|row| row.title.clone());
        }
    }
}
