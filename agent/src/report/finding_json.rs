//! A finding as JSON. The journal stores this, so every later release must read it.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::commands;
use crate::model::{Cause, ClusterFlags, Diagnosis, Evidence, Finding, RootCause, Subject, Timing, WayOut, Workaround};

/// Something that is wrong: what, where, how it is known, and what to do.
#[derive(Serialize, Deserialize, JsonSchema)]
struct FindingJson {
    cause: Cause,
    #[serde(flatten)]
    timing: Option<Timing>,
    #[serde(flatten)]
    subject: Subject,
    summary: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    evidence: Vec<Evidence>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    root_cause: Option<Box<RootCause>>,
    /// What could not be read, and might have shown the root cause.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    unread: Vec<String>,
    fix: String,
    /// The requests that are rejected, in words: operations, resources and namespaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    blocked: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    workaround: Option<WorkaroundJson>,
    /// What to know before running the workaround, or why there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    workaround_note: Option<String>,
    /// The flags with which its commands choose their cluster.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    cluster_flags: String,
}

/// Each command is one line for a POSIX shell.
#[derive(Serialize, Deserialize, JsonSchema)]
struct WorkaroundJson {
    /// `hookwatch bypass`, which also proves the result.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    bypass: String,
    /// The same change with `kubectl` alone. It leaves the same record.
    command: String,
    undo: String,
    /// What goes unchecked meanwhile.
    unenforced: String,
}

impl Serialize for Finding {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Diagnosis { cause, timing, subject, summary, evidence, fix, root_cause, unread } = Diagnosis::clone(self);
        let (WayOut { blocked, workaround, workaround_note }, flags) = (self.way_out().clone(), self.cluster_flags());
        let workaround = workaround.map(|it| WorkaroundJson {
            bypass: commands::sequence(it.bypass.as_slice(), flags),
            command: commands::sequence(&it.commands, flags),
            undo: commands::each(&it.undo, flags),
            unenforced: it.unenforced,
        });
        let (fix, cluster_flags) = (commands::fix(&fix, flags), commands::words(&flags.0));
        FindingJson {
            cause,
            timing,
            subject,
            summary,
            evidence,
            root_cause,
            unread,
            fix,
            blocked,
            workaround,
            workaround_note,
            cluster_flags,
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Finding {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let FindingJson {
            cause,
            timing,
            subject,
            summary,
            evidence,
            root_cause,
            unread,
            fix,
            blocked,
            workaround,
            workaround_note,
            cluster_flags,
        } = FindingJson::deserialize(deserializer)?;
        let flags = ClusterFlags(shell_words::split(&cluster_flags).unwrap_or_default());
        let workaround = workaround.map(|it| {
            Box::new(Workaround {
                bypass: commands::read_sequence(&it.bypass, &flags).pop(),
                commands: commands::read_sequence(&it.command, &flags),
                undo: commands::read_sequence(&it.undo, &flags),
                unenforced: it.unenforced,
            })
        });
        let diagnosis = Diagnosis {
            cause,
            timing,
            subject,
            summary,
            evidence,
            root_cause,
            unread,
            fix: commands::read_fix(&fix, &flags),
        };
        Ok(Self::new(diagnosis, WayOut { blocked, workaround, workaround_note }, flags))
    }
}

impl JsonSchema for Finding {
    fn schema_name() -> Cow<'static, str> {
        "Finding".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        FindingJson::json_schema(generator)
    }
}
