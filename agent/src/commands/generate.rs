//! Shell completions and the manual page, from the same definitions as `--help`.

use clap::CommandFactory;
use clap_mangen::Man;

use super::Cli;

pub fn completions(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "hookwatch", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// One page, with a section for each command.
pub fn manual() -> anyhow::Result<String> {
    let (command, mut page) = (Cli::command(), Vec::new());
    let top = Man::new(command.clone());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    top.render_options_section(&mut page)?;
    let mut page = String::from_utf8(page)?;
    for sub in command.get_subcommands().filter(|sub| !sub.is_hide_set()) {
        let mut options = Vec::new();
        Man::new(sub.clone()).render_options_section(&mut options)?;
        let heading =
            format!(".SH \"HOOKWATCH {}\"\n{}.", sub.get_name().to_uppercase(), sub.get_about().unwrap_or_default());
        page += &String::from_utf8(options)?.replace(".SH OPTIONS", &heading);
        page += &sub.get_after_help().map_or(String::new(), |examples| format!(".PP\n.nf\n{examples}\n.fi\n"));
    }
    Ok(page + &format!(".SH NOTES\n.nf\n{}\n.fi\n", command.get_after_long_help().unwrap_or_default()))
}
