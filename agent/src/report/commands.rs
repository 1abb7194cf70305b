//! Fixes and commands as text. Quoting, and the flags that choose a cluster, are added here and nowhere else.

use crate::model::{ClusterFlags, Command, Fix, FixStep};

/// One argument, for a POSIX shell.
pub fn shell_word(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@+=,".contains(c));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', "'\\''")) }
}

pub fn words(words: &[String]) -> String {
    Vec::from_iter(words.iter().map(|word| shell_word(word))).join(" ")
}

pub fn command(Command { words: own, cluster_flags_at }: &Command, ClusterFlags(flags): &ClusterFlags) -> String {
    match cluster_flags_at {
        Some(at) => words(&[&own[..*at], flags, &own[*at..]].concat()),
        None => words(own),
    }
}

/// One line, in which a failure stops the rest.
pub fn sequence(commands: &[Command], flags: &ClusterFlags) -> String {
    Vec::from_iter(commands.iter().map(|one| command(one, flags))).join(" && ")
}

/// One line, in which each is run whatever became of the one before.
pub fn each(commands: &[Command], flags: &ClusterFlags) -> String {
    Vec::from_iter(commands.iter().map(|one| command(one, flags))).join(" ; ")
}

/// Its commands are in backticks.
pub fn fix(Fix(steps): &Fix, flags: &ClusterFlags) -> String {
    let text = |step: &FixStep| match step {
        FixStep::Say(words) => words.clone(),
        FixStep::Run(one) => format!("`{}`", command(one, flags)),
    };
    steps.iter().map(text).collect()
}

/// Reads back what [`sequence`] or [`each`] has written.
pub fn read_sequence(text: &str, flags: &ClusterFlags) -> Vec<Command> {
    let all = shell_words::split(text).unwrap_or_default();
    all.split(|word| word == "&&" || word == ";")
        .filter(|words| !words.is_empty())
        .map(|words| read_command(words.into(), flags))
        .collect()
}

fn read_command(mut words: Vec<String>, ClusterFlags(flags): &ClusterFlags) -> Command {
    let start = Vec::from_iter(words.iter().take(3).map(String::as_str));
    let cluster_flags_at = match start[..] {
        ["kubectl", ..] => words[1..].starts_with(flags).then_some(1),
        ["hookwatch", "bypass" | "restore", _] | ["hookwatch", "check", "--via"] => {
            words.ends_with(flags).then(|| words.len() - flags.len())
        }
        _ => None,
    };
    cluster_flags_at.into_iter().for_each(|at| drop(words.drain(at..at + flags.len())));
    Command { words, cluster_flags_at }
}

/// Reads back what [`fix`] has written. Backticks also mark settings, which stay words.
pub fn read_fix(text: &str, flags: &ClusterFlags) -> Fix {
    let mut steps = Vec::new();
    let mut rest = text;
    while let Some((before, (quoted, after))) =
        rest.split_once('`').and_then(|(before, on)| Some((before, on.split_once('`')?)))
    {
        let read = read_command(shell_words::split(quoted).unwrap_or_default(), flags);
        let is_exact = read
            .words
            .first()
            .is_some_and(|first| first.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit()))
            && command(&read, flags) == quoted;
        steps.extend([
            FixStep::Say(before.into()),
            if is_exact { FixStep::Run(read) } else { FixStep::Say(format!("`{quoted}`")) },
        ]);
        rest = after;
    }
    Fix(steps).and(rest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fix;

    #[test]
    fn outside_text_stays_one_argument_and_another_reader_gets_other_flags() {
        let agents = ClusterFlags::new(Some("/etc/my config".as_ref()), None);
        let readers = ClusterFlags::new(None, Some("production"));
        let logs = Command::kubectl_in("ns", "logs").arg("a'; rm $HOME");
        let text = fix(
            &fix!["See ", logs.clone(), ", and `a | b`, as kubectl does: ", Command::on_the_host("ip rule")],
            &agents,
        );
        let expected = |flags| {
            format!(r"See `kubectl {flags} -n ns logs 'a'\''; rm $HOME'`, and `a | b`, as kubectl does: `ip rule`")
        };
        assert_eq!(text, expected("--kubeconfig '/etc/my config'"));
        assert_eq!(fix(&read_fix(&text, &agents), &readers), expected("--context production"));
        let both = [logs, Command::hookwatch("bypass", "guard")];
        assert_eq!(read_sequence(&sequence(&both, &agents), &agents), both);
    }
}
