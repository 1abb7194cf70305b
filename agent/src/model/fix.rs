//! What to do about a fault: sentences, and commands with their arguments. Only `report` makes text of them.

use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fix(pub Vec<FixStep>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FixStep {
    Say(String),
    Run(Command),
}

/// Joins words, commands and other fixes: `fix!["See why it exits: ", logs]`.
macro_rules! fix {
    ($($part:expr),* $(,)?) => { $crate::model::Fix::default()$(.and($part))* };
}
pub(crate) use fix;

impl Fix {
    pub fn and(mut self, more: impl Into<Self>) -> Self {
        self.0.extend(more.into().0);
        self
    }

    pub fn joined(parts: impl IntoIterator<Item = impl Into<Self>>, between: &str) -> Self {
        parts.into_iter().map(Into::into).reduce(|all, next| fix![all, between, next]).unwrap_or_default()
    }
}

impl From<String> for Fix {
    fn from(words: String) -> Self {
        Self(vec![FixStep::Say(words)])
    }
}

impl From<&str> for Fix {
    fn from(words: &str) -> Self {
        words.to_owned().into()
    }
}

impl From<Command> for Fix {
    fn from(command: Command) -> Self {
        Self(vec![FixStep::Run(command)])
    }
}

/// The program and its arguments, none of them quoted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Command {
    pub words: Vec<String>,
    /// Where among those the flags belong that choose a cluster. `None` for a command that acts on a host.
    pub cluster_flags_at: Option<usize>,
}

impl Command {
    /// `start` is split at its spaces, so outside text must come in [`Self::arg`].
    pub fn on_the_host(start: &str) -> Self {
        Self { words: Vec::new(), cluster_flags_at: None }.args(start)
    }

    pub fn kubectl(start: &str) -> Self {
        Self { cluster_flags_at: Some(1), ..Self::on_the_host("kubectl").args(start) }
    }

    pub fn kubectl_in(namespace: &str, start: &str) -> Self {
        Self::kubectl("-n").arg(namespace).args(start)
    }

    /// One of hookwatch's own commands that reads a cluster through its API.
    pub fn hookwatch(start: &str, argument: impl ToString) -> Self {
        let command = Self::on_the_host("hookwatch").args(start).arg(argument);
        Self { cluster_flags_at: Some(command.words.len()), ..command }
    }

    pub fn arg(mut self, argument: impl ToString) -> Self {
        self.words.push(argument.to_string());
        self
    }

    pub fn args(self, fixed: &str) -> Self {
        fixed.split_whitespace().fold(self, Self::arg)
    }
}

/// The flags that make a command act on the cluster that was read, whichever the reader's shell has chosen.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterFlags(pub Vec<String>);

impl ClusterFlags {
    pub fn new(kubeconfig: Option<&Path>, context: Option<&str>) -> Self {
        let kubeconfig = kubeconfig.map(|path| ["--kubeconfig".into(), path.to_string_lossy().into()]);
        let context = context.map(|name| ["--context".into(), name.into()]);
        Self(kubeconfig.into_iter().chain(context).flatten().collect())
    }
}
