//! A real terminal of 80 columns and 24 lines: tmux, on a socket of its own.

use std::{path::PathBuf, process::Command, time::Instant};

use crate::{Daemon, Net, PATIENCE, agent::Place, netns::output, program, sleep_ms};

pub struct Terminal {
    socket: PathBuf,
    _server: Daemon,
}

impl Terminal {
    /// Runs `hookwatch` with these arguments. When it ends, the screen shows its status and the terminal's modes.
    pub fn run(net: &Net, place: &Place, arguments: &str) -> Self {
        let (socket, mut server) = (net.fresh("tmux"), place.netns.command(program("tmux")));
        place.apply(server.env("LANG", "C.UTF-8").args(["-u", "-D", "-f", "/dev/null", "-S"]).arg(&socket));
        let mut server = Daemon::start(&mut server, net.folder());
        server.await_ready("tmux", |_| socket.exists());
        let terminal = Self { socket, _server: server };
        let script = format!("hookwatch {arguments}; echo status $?; stty -a | grep -o -- '-\\?icanon'; read line");
        terminal.tmux(&[
            "set",
            "-g",
            "status",
            "off",
            ";",
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "sh",
            "-c",
            &script,
        ]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        output(Command::new(program("tmux")).arg("-u").arg("-S").arg(&self.socket).args(arguments))
    }

    /// Takes tmux's names for keys, such as `Down`, or text.
    pub fn press(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    pub fn resize(&self, columns: u16, lines: u16) {
        self.tmux(&["resize-window", "-x", &columns.to_string(), "-y", &lines.to_string()]);
    }

    pub fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p"])
    }

    /// With the escape codes of its colours.
    pub fn painted(&self) -> String {
        self.tmux(&["capture-pane", "-p", "-e"])
    }

    #[track_caller]
    pub fn await_screen(&self, holds: impl Fn(&str) -> bool) -> String {
        let began = Instant::now();
        loop {
            let screen = self.screen();
            if holds(&screen) {
                return screen;
            }
            assert!(began.elapsed() < PATIENCE / 3, "the screen stayed:\n{screen}");
            sleep_ms(50);
        }
    }

    #[track_caller]
    pub fn await_words(&self, words: &[&str]) -> String {
        self.await_screen(|screen| words.iter().all(|words| crate::unwrapped(screen).contains(words)))
    }
}
