//! Someone who pastes hookwatch's commands into a shell.

use std::{path::Path, process::Output};

use serde_json::Value;

use crate::{
    Event, Net,
    api::Api,
    hook::{MUTATING, VALIDATING},
    until,
};

pub struct Responder<'a> {
    pub net: &'a Net,
    pub kubeconfig: &'a Path,
    pub api: &'a Api,
}

impl Responder<'_> {
    pub fn try_command(&self, command: &str) -> Output {
        let mut shell = self.net.host.command("sh");
        shell
            .env("HOOKWATCH_CGROUP", &self.net.cgroup.name)
            .env("KUBECONFIG", self.kubeconfig)
            .env("HOME", self.net.folder());
        shell.args(["-c", command]).output().unwrap()
    }

    #[track_caller]
    pub fn run(&self, command: &str) {
        let output = self.try_command(command);
        assert!(output.status.success(), "{command}: {output:?}");
    }

    /// Runs hookwatch with these arguments, and returns its exit status and its JSON.
    #[track_caller]
    pub fn hookwatch(&self, arguments: &str) -> (i32, Value) {
        let output = self.try_command(&format!("hookwatch {arguments}"));
        (
            output.status.code().unwrap(),
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{arguments}: {output:?}")),
        )
    }

    /// Runs the command of a verdict's fix that has these words in it.
    #[track_caller]
    pub fn run_from_fix(&self, verdict: &Event, words: &str) {
        let command = verdict.text("fix").split('`').skip(1).step_by(2).find(|command| command.contains(words));
        self.run(command.unwrap_or_else(|| panic!("no command with {words:?} in the fix of {verdict}")));
    }

    /// Runs a verdict's workaround, then `meanwhile`, then the undo, which must leave all as it was.
    #[track_caller]
    pub fn during_workaround(&self, verdict: &Event, meanwhile: impl FnOnce()) {
        let [command, undo, unenforced] = ["command", "undo", "unenforced"]
            .map(|member| verdict["workaround"][member].as_str().unwrap_or_else(|| panic!("no {member} in {verdict}")));
        assert!(!command.contains('\n') && !undo.contains('\n') && !unenforced.is_empty(), "{verdict}");
        let before = self.webhooks();
        self.run(command);
        meanwhile();
        self.run(undo);
        assert_eq!(self.webhooks(), before);
        self.assert_no_trace();
    }

    /// A write must fail before the workaround, pass with it, and fail again after the undo.
    #[track_caller]
    pub fn prove_workaround(&self, verdict: &Event, write_passes: impl Fn() -> bool) {
        self.during_workaround(verdict, || until("a write to pass", &write_passes));
        until("writes to fail again", || !write_passes());
    }

    /// Of a bypass, in any configuration's annotations or field owners.
    #[track_caller]
    pub fn assert_no_trace(&self) {
        let listed = [VALIDATING, MUTATING].map(|kind| self.api.get(kind).ok().body).concat();
        assert!(!listed.contains("hookwatch"), "{listed}");
    }

    pub fn webhooks(&self) -> Vec<Value> {
        let listed = [VALIDATING, MUTATING].map(|kind| self.api.get(kind).ok().json());
        let configurations = listed.iter().flat_map(|list| list["items"].as_array().unwrap());
        configurations.map(|configuration| configuration["webhooks"].clone()).collect()
    }
}
