//! Fetching a program from its makers, and checking it against their checksum.

use std::{os::unix::fs::PermissionsExt, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::shell::{Run, fresh};

pub struct Release {
    pub url: String,
    /// A file with one checksum, or with a line for each file.
    pub checksums: String,
    /// The program's path in the download, if that is an archive.
    pub member: Option<String>,
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Release {
    /// Leaves nothing at `destination` unless all is well.
    pub fn install(&self, destination: &Path) -> Result<()> {
        let work = fresh(destination.with_extension("partial"))?;
        let installed = self.fetch_into(&work).and_then(|program| Ok(std::fs::rename(program, destination)?));
        std::fs::remove_dir_all(work)?;
        installed.with_context(|| format!("cannot fetch {}", self.url))
    }

    fn fetch_into(&self, work: &Path) -> Result<std::path::PathBuf> {
        let (name, download) = (self.url.rsplit('/').next().unwrap_or_default(), work.join("download"));
        let sums = Command::new("curl").args(["-fsSL", &self.checksums]).read()?;
        let mut lines = sums.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let expected = lines
            .find(|words| words.len() == 1 || words.get(1).is_some_and(|file| file.trim_start_matches('*') == name));
        let expected = expected.context("its checksum is not listed")?[0];
        Command::new("curl").args(["-fL", "--progress-bar", &self.url, "-o"]).arg(&download).run()?;
        let found = sha256(&std::fs::read(&download)?);
        ensure!(found.eq_ignore_ascii_case(expected), "its checksum is {found}, and should be {expected}");
        let program = match &self.member {
            Some(member) => Command::new("tar")
                .current_dir(work)
                .args(["-xzf", "download", member])
                .run()
                .map(|()| work.join(member))?,
            None => download,
        };
        std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o755))?;
        Ok(program)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use super::*;

    fn serve(files: Vec<(&'static str, Vec<u8>)>) -> String {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let site = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let head: Vec<_> =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let found = files.iter().find(|(name, _)| head[0].starts_with(&format!("GET /{name} ")));
                let answer = found.map_or(b"HTTP/1.0 404 No\r\n\r\n".to_vec(), |(_, body)| {
                    [b"HTTP/1.0 200 OK\r\n\r\n", &body[..]].concat()
                });
                stream.write_all(&answer).unwrap();
            }
        });
        site
    }

    #[test]
    fn a_release_is_installed_only_with_the_right_checksum() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("v1")).unwrap();
        std::fs::write(folder.path().join("v1/tool"), "program").unwrap();
        let archive = Command::new("tar").current_dir(folder.path()).args(["-cz", "v1"]).output().unwrap().stdout;
        let list = format!("{}  other.tar.gz\n{}  tool.tar.gz\n", sha256(b"other"), sha256(&archive));
        let files = vec![
            ("tool", "program".into()),
            ("tool.sha256", sha256(b"program").into()),
            ("wrong", sha256(b"x").into()),
            ("tool.tar.gz", archive),
            ("SUMS", list.into()),
        ];
        let site = serve(files);
        let install = |file: &str, sums: &str, member: Option<&str>| {
            let (release, to) = (
                Release {
                    url: format!("{site}/{file}"),
                    checksums: format!("{site}/{sums}"),
                    member: member.map(String::from),
                },
                folder.path().join(sums),
            );
            let result = release.install(&to).map_err(|error| format!("{error:#}"));
            assert_eq!(std::fs::read_to_string(to).ok().as_deref(), result.is_ok().then_some("program"));
            result
        };
        install("tool", "tool.sha256", None).unwrap();
        install("tool.tar.gz", "SUMS", Some("v1/tool")).unwrap();
        assert!(install("tool", "wrong", None).unwrap_err().contains("its checksum is"));
        assert!(install("tool", "absent", None).unwrap_err().contains("cannot fetch"));
    }
}
