//! Writing for a terminal, or for a pipe: the format, the colours, and keeping outside text text.

use std::{
    fmt::{Display, Write},
    io::IsTerminal,
};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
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
        format!("{style}{}{style:#}", harmless(&text.to_string()))
    }

    /// Lines of cells in columns, under a heading.
    pub fn table(self, heading: &[&str], rows: &[Vec<(Tone, String)>]) -> String {
        let heading: Vec<_> = heading.iter().map(|title| (Tone::Faint, (*title).to_owned())).collect();
        let lines = || std::iter::once(&heading).chain(rows);
        let length = |text: &str| harmless(text).chars().count();
        let widths: Vec<_> =
            (0..heading.len()).map(|column| lines().map(|line| length(&line[column].1)).max().unwrap_or(0)).collect();
        let line = |cells: &Vec<(Tone, String)>| {
            let padded = cells
                .iter()
                .zip(&widths)
                .map(|((tone, text), width)| self.paint(*tone, text) + &" ".repeat(width - length(text) + 2));
            format!("{}\n", padded.collect::<String>().trim_end())
        };
        lines().map(line).collect()
    }
}

/// Control characters, line separators, and the marks that reorder text.
fn is_dangerous(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells dangerous characters out as JSON does, so this is right inside JSON strings too.
pub fn harmless(text: &str) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut out, c| {
        let _ = if is_dangerous(c) { write!(out, "\\u{:04x}", u32::from(c)) } else { out.write_char(c) };
        out
    })
}

/// One line of JSON, without its end.
pub fn json(value: &impl Serialize) -> String {
    harmless(&serde_json::to_string(value).expect("the model's maps all have text keys"))
}
