//! Making printed commands act on the cluster that was read, and not on whichever the reader's shell has chosen.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::shell_word;

/// The flags that choose a cluster, such as `--context production`. kubectl and hookwatch take the same ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterFlags(String);

impl ClusterFlags {
    pub fn new(kubeconfig: Option<&Path>, context: Option<&str>) -> Self {
        let kubeconfig = kubeconfig.map(|path| format!("--kubeconfig {}", shell_word(&path.to_string_lossy())));
        let context = context.map(|name| format!("--context {}", shell_word(name)));
        Self(Vec::from_iter(kubeconfig.into_iter().chain(context)).join(" "))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives these flags to each command in a text, in place of the `earlier` ones. A command begins the text, or
    /// follows a backtick or `&&`.
    pub fn aim(&self, text: &str, earlier: &Self) -> String {
        let mut text = format!("`{text}");
        for program in ["`kubectl", "&& kubectl", "`hookwatch check --via apiserver"] {
            text = text.replace(&earlier.after(program), &self.after(program));
        }
        text.split_off(1)
    }

    fn after(&self, program: &str) -> String {
        if self.is_empty() { program.into() } else { format!("{program} {}", self.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_gets_the_flags_once_and_a_later_reader_can_replace_them() {
        let none = ClusterFlags::default();
        let agents = ClusterFlags::new(Some(Path::new("/etc/my config")), None);
        let readers = ClusterFlags::new(None, Some("production"));
        for text in ["kubectl{} patch a && kubectl{} patch b", "See `kubectl{} logs a`, as kubectl shows it"] {
            let aimed = agents.aim(&text.replace("{}", ""), &none);
            assert_eq!(aimed, text.replace("{}", " --kubeconfig '/etc/my config'"));
            assert_eq!(readers.aim(&aimed, &agents), text.replace("{}", " --context production"));
            assert_eq!(none.aim(&aimed, &agents), text.replace("{}", ""));
        }
    }
}
