//! Writing for a terminal, or for a pipe: the format, the colours, and keeping outside text text.

use std::{
    fmt::{Display, Write},
    io::IsTerminal,
};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

pub const WIDTH: usize = 80;
const GAP: usize = 2;
const NO_BREAK: &str = "\u{a0}";
const LEAST_COLUMN: usize = 16;
const LEAST_PROSE: usize = 30;

pub type Cell = (Tone, String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    /// For `incidents`. Other commands take it as text
    Markdown,
}

impl Format {
    pub fn or_default(chosen: Option<Self>) -> Self {
        chosen.unwrap_or(if std::io::stdout().is_terminal() { Self::Text } else { Self::Json })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Bad,
    Warning,
    Good,
    Strong,
    Faint,
    Plain,
}

#[derive(Clone, Copy, Debug)]
pub struct Palette {
    pub coloured: bool,
}

impl Palette {
    pub const PLAIN: Self = Self { coloured: false };

    pub fn for_stdout() -> Self {
        let unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self { coloured: std::io::stdout().is_terminal() && !unwanted }
    }

    /// The only way that text gets to a terminal.
    pub fn paint(self, tone: Tone, text: impl Display) -> String {
        let style = match tone {
            _ if !self.coloured => Style::new(),
            Tone::Bad => AnsiColor::Red.on_default().bold(),
            Tone::Warning => AnsiColor::Yellow.on_default().bold(),
            Tone::Good => AnsiColor::Green.on_default(),
            Tone::Strong => Style::new().bold(),
            Tone::Faint => Style::new().dimmed(),
            Tone::Plain => Style::new(),
        };
        format!("{style}{}{style:#}", escape_controls(&text.to_string()))
    }

    /// Lines of cells in columns, under a heading. The last column is prose: it wraps, and goes below the
    /// others where they leave it little room. A first cell that is too long gets a line of its own.
    pub fn table(self, heading: &[&str], rows: &[Vec<Cell>]) -> String {
        let heading = Vec::from_iter(heading.iter().map(|title| (Tone::Faint, (*title).to_owned())));
        let lines = || std::iter::once(&heading).chain(rows);
        let longest = |column: usize| lines().map(|line| width(&line[column].1) + GAP).max().unwrap_or(0);
        let mut widths = Vec::from_iter((0..heading.len() - 1).map(longest));
        widths[0] = widths[0].min((WIDTH + GAP).saturating_sub(widths[1..].iter().sum()).max(LEAST_COLUMN));
        let used: usize = widths.iter().sum();
        let is_below = used + longest(widths.len()).min(LEAST_PROSE) > WIDTH + GAP;
        let line = |cells: &Vec<Cell>| {
            let mut out = String::new();
            for ((tone, text), room) in cells.iter().zip(&widths) {
                out += &self.paint(*tone, text);
                out += &room
                    .checked_sub(width(text) + GAP)
                    .map_or(format!("\n{:room$}", ""), |left| " ".repeat(left + GAP));
            }
            let (tone, prose) = &cells[widths.len()];
            let indent = " ".repeat(if is_below { 4 } else { used });
            let rest = wrap(&indent, &indent, &self.paint(*tone, prose));
            match () {
                () if prose.is_empty() => format!("{}\n", out.trim_end()),
                () if is_below => format!("{}\n{rest}", out.trim_end()),
                () => out + &rest[used..],
            }
        };
        lines().map(line).collect()
    }
}

/// The columns that outside text takes on a terminal.
pub fn width(text: &str) -> usize {
    textwrap::core::display_width(&escape_controls(text))
}

/// Breaks painted text at spaces, after `first` and then after `later`. A longer word stays whole, and so does a
/// command in backticks.
pub fn wrap(first: &str, later: &str, painted: &str) -> String {
    wrap_to(WIDTH, first, later, painted)
}

pub fn wrap_to(width: usize, first: &str, later: &str, painted: &str) -> String {
    let options = textwrap::Options::new(width)
        .initial_indent(first)
        .subsequent_indent(later)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    let is_command = |index: usize, part: &str| index % 2 == 1 && part.len() + later.len() + 4 <= width;
    let parts = painted
        .split('`')
        .enumerate()
        .map(|(index, part)| if is_command(index, part) { part.replace(' ', NO_BREAK) } else { part.into() });
    textwrap::fill(&Vec::from_iter(parts).join("`"), options).replace(NO_BREAK, " ") + "\n"
}

/// Breaks a shell command into lines that still run when they are pasted: with a backslash between words, and
/// after a comma or a colon in quoted JSON, where white space does no harm.
pub fn wrap_command(width: usize, command: &str) -> Vec<String> {
    // Each piece, with what must end its line if the next does not follow on it.
    let mut pieces = vec![(String::new(), "")];
    let (mut in_quotes, mut in_json, mut in_string, mut previous) = (false, false, false, ' ');
    for letter in escape_controls(command).chars() {
        let is_escaped = previous == '\\';
        match letter {
            '\'' if in_quotes || !is_escaped => in_quotes = !in_quotes,
            '[' | '{' if in_quotes && previous == '\'' => in_json = true,
            '"' if in_json && !is_escaped => in_string = !in_string,
            ' ' if !in_quotes => in_json = false,
            _ => {}
        }
        previous = if is_escaped && letter == '\\' { ' ' } else { letter };
        let (piece, ending) = pieces.last_mut().expect("there is always one");
        piece.push(letter);
        if (letter == ' ' && !in_quotes) || (in_json && !in_string && matches!(letter, ',' | ':')) {
            *ending = if in_quotes { "" } else { "\\" };
            pieces.push((String::new(), ""));
        }
    }
    let (mut lines, mut line, mut line_ending) = (Vec::new(), String::new(), "");
    for (piece, ending) in pieces {
        if !line.is_empty() && self::width(&line) + self::width(&piece) + ending.len() > width {
            lines.push(std::mem::take(&mut line) + line_ending);
        }
        line += &piece;
        line_ending = ending;
    }
    lines.push(line);
    lines
}

/// Says something on standard error. Only a terminal gets it wrapped, so that a log keeps it on one line.
pub fn warn(message: &str) {
    let lines = Vec::from_iter(format!("hookwatch: {message}").lines().map(escape_controls)).join("\n");
    let text = if std::io::stderr().is_terminal() { wrap("", "  ", &lines) } else { lines + "\n" };
    let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
}

/// Control characters, line separators, and the marks that reorder text.
fn is_dangerous(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells dangerous characters out as JSON does, so this is right inside JSON strings too.
pub fn escape_controls(text: &str) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut out, c| {
        let _ = if is_dangerous(c) { write!(out, "\\u{:04x}", u32::from(c)) } else { out.write_char(c) };
        out
    })
}

/// One line of JSON, without its end.
pub fn json(value: &impl Serialize) -> String {
    escape_controls(&serde_json::to_string(value).expect("the model's maps all have text keys"))
}
