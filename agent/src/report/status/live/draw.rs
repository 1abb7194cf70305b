//! The live view's layout: a heading, the targets, the selected one's details, and the keys.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style},
    text::{Line, Span},
    widgets::{Block, Borders, Paragraph, Row, Table, TableState},
};

use super::{LiveView, Mode, details};
use crate::{
    model::State,
    report::{
        status::{
            FIGURES, figures, heading,
            masters::{self, MergedTarget},
            plain, state,
        },
        terminal::{self, Cell, Tone, escape_controls},
    },
};

/// The details get this many lines, or half of a smaller screen.
const DETAIL_LINES: u16 = 13;

/// The only way that text gets to the screen.
pub fn span((tone, text): &Cell) -> Span<'static> {
    let style = match tone {
        Tone::Bad => Style::new().fg(Color::Red).bold(),
        Tone::Warning => Style::new().fg(Color::Yellow).bold(),
        Tone::Good => Style::new().fg(Color::Green),
        Tone::Strong => Style::new().bold(),
        Tone::Faint => Style::new().dim(),
        Tone::Plain => Style::new(),
    };
    Span::styled(escape_controls(text), style)
}

impl LiveView {
    pub fn draw(&mut self, frame: &mut Frame) {
        let (top, area, rows) = (self.top_lines(frame.area().width.into()), frame.area(), self.rows());
        let list_lines = match self.mode {
            Mode::Details => 0,
            _ => (rows.len().clamp(1, 1000) as u16 + 1)
                .min(area.height.saturating_sub(top.len() as u16 + 1 + DETAIL_LINES.min(area.height / 2))),
        };
        let heights = [
            Constraint::Length(top.len() as u16),
            Constraint::Length(list_lines),
            Constraint::Fill(1),
            Constraint::Length(1),
        ];
        let [top_area, list_area, detail_area, bottom] = Layout::vertical(heights).areas(area);
        frame.render_widget(Paragraph::new(top), top_area);

        let selected = self.selected(&rows);
        let first_row = self.first_row.min(rows.len().saturating_sub(usize::from(list_lines.saturating_sub(1))));
        let mut place = TableState::new().with_offset(first_row).with_selected(Some(selected));
        frame.render_stateful_widget(self.table(&rows, area.width), list_area, &mut place);
        let first_detail = rows.get(selected).map_or(0, |row| self.draw_details(row, frame, detail_area));
        frame.render_widget(self.bottom_line(selected, rows.len()), bottom);

        let page = if self.mode == Mode::Details { detail_area.height } else { list_area.height };
        (self.first_row, self.first_detail, self.page) = (place.offset(), first_detail, page.saturating_sub(1).into());
    }

    fn top_lines(&self, width: usize) -> Vec<Line<'static>> {
        let paragraph = |(tone, text): Cell| details::wrapped(width, "", &(tone, text));
        let mut lines = match (self.statuses().next().filter(|_| self.is_local()), &self.masters[..]) {
            (Some(status), _) => vec![span(&(Tone::Strong, heading(status))).into()],
            (None, []) => vec![span(&(Tone::Faint, "Asking".into())).into()],
            (None, [only]) if self.is_local() => {
                paragraph((Tone::Bad, only.overview.as_ref().err().cloned().unwrap_or_default()))
            }
            (None, all) => {
                let line = |(master, title): (_, String)| {
                    Line::from(vec![
                        span(&(Tone::Strong, format!("{title:<9}"))),
                        span(&masters::describe(master, &title)),
                    ])
                };
                all.iter().zip(masters::column_titles(all)).map(line).collect()
            }
        };
        let (all, mut counts) = (masters::merge(&self.masters), Vec::new());
        for alike in all.chunk_by(|one, next| one.worst() == next.worst()) {
            let (tone, name) = state(alike[0].worst());
            counts.push((tone, format!("{} {name}  ", alike.len())));
        }
        let ranges = self.statuses().flat_map(|status| &status.ranges).filter(|range| !range.up);
        counts.extend(ranges.map(|range| (Tone::Bad, format!("no way to {}  ", range.range))));
        let is_limited = self.statuses().any(|status| !status.limits.is_empty());
        counts.extend(is_limited.then(|| (Tone::Warning, "limited: see `status`  ".into())));
        counts.extend((!all.is_empty()).then(|| (Tone::Faint, "(figures of the last minute)".into())));
        lines.push(counts.iter().map(span).collect());
        lines
    }

    fn table(&self, targets: &[MergedTarget], screen_width: u16) -> Table<'static> {
        let (states, shown_figures) =
            if self.is_local() { (vec!["STATE".into()], 0..3) } else { (masters::column_titles(&self.masters), 1..2) };
        let titles = ["TARGET"]
            .into_iter()
            .chain(states.iter().map(String::as_str))
            .chain(["CAUSE"])
            .chain(FIGURES[shown_figures.clone()].iter().copied());
        let titles = Vec::from_iter(titles.map(|title| (Tone::Faint, title.to_owned())));
        let cells = |target: &MergedTarget| {
            let mut cells =
                vec![(if target.worst() == State::Idle { Tone::Faint } else { Tone::Plain }, target.title.clone())];
            cells.extend(target.states(&self.masters).chain([plain(target.causes().first())]));
            cells.extend_from_slice(&figures(&target.recent())[shown_figures.clone()]);
            cells
        };
        let rows = Vec::from_iter(targets.iter().map(cells));
        let width = |column: usize| {
            rows.iter().chain([&titles]).map(|cells| terminal::width(&cells[column].1)).max().unwrap_or(0) as u16
        };
        // The figures give way to the names, from the right. Each column has two spaces before it.
        let needed =
            |columns: usize| (0..columns).map(|column| width(column).saturating_add(2)).fold(0, u16::saturating_add);
        let least = titles.len() - shown_figures.len();
        let columns = (least..=titles.len()).rfind(|columns| needed(*columns) <= screen_width).unwrap_or(least);
        let room = usize::from(screen_width.saturating_sub(needed(columns) - width(0)));
        let widths =
            [Constraint::Fill(1)].into_iter().chain((1..columns).map(|column| Constraint::Length(width(column))));
        let row = |cells: &Vec<Cell>| {
            Row::new([span(&shortened(&cells[0], room))].into_iter().chain(cells[1..columns].iter().map(span)))
        };
        Table::new(rows.iter().map(row), widths)
            .header(row(&titles))
            .column_spacing(2)
            .highlight_symbol("> ")
            .row_highlight_style(Style::new().reversed())
    }

    /// Returns the first line that was drawn.
    fn draw_details(&self, target: &MergedTarget, frame: &mut Frame, area: Rect) -> usize {
        let (width, height) = (area.width.into(), usize::from(area.height.saturating_sub(1)));
        let sections = details::sections(self, target, width);
        let lines = if self.mode == Mode::Details {
            sections.into_iter().flat_map(|section| section.lines).collect()
        } else {
            details::fit(sections, height)
        };
        let first =
            if self.mode == Mode::Details { self.first_detail.min(lines.len().saturating_sub(height)) } else { 0 };
        let block = Block::new().borders(Borders::TOP).title(span(&(Tone::Strong, format!("{} ", target.title))));
        frame.render_widget(Paragraph::new(Vec::from_iter(lines.into_iter().skip(first))).block(block), area);
        first
    }

    fn bottom_line(&self, selected: usize, count: usize) -> Line<'static> {
        let filter = if self.filter.is_empty() { String::new() } else { format!(" with \"{}\"", self.filter) };
        let place =
            if count == 0 { format!("No target{filter}") } else { format!("{} of {count}{filter}", selected + 1) };
        let (now, keys) = match self.mode {
            Mode::TypingFilter => (format!("/{}_", self.filter), "enter keep  esc clear"),
            Mode::Details => (place, "↑↓ scroll  esc back  q quit"),
            Mode::List => (place, "↑↓ select  enter details  / filter  q quit"),
        };
        Line::from(vec![span(&(Tone::Strong, now)), span(&(Tone::Faint, format!("   {keys}")))])
    }
}

/// Services of one namespace differ at their ends, so a name that is too long loses its middle.
fn shortened((tone, name): &Cell, room: usize) -> Cell {
    let letters = Vec::from_iter(name.chars());
    if letters.len() <= room || room < 4 {
        return (*tone, name.clone());
    }
    let (start, end) = (&letters[..room / 4], &letters[letters.len() - (room - room / 4 - 1)..]);
    (*tone, start.iter().chain(&['…']).chain(end).collect())
}
