//! The licence notices of all that is linked into the agent.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result};

use super::linked::Linked;

/// How the names of a crate's licence files begin.
const LICENCE_FILES: [&str; 6] = ["LICENSE", "LICENCE", "UNLICENSE", "COPYING", "COPYRIGHT", "NOTICE"];
/// glibc's notices and its licence, as Debian and Fedora install them.
const GLIBC_FILES: [[&str; 2]; 2] = [
    ["/usr/share/doc/libc6/copyright", "/usr/share/common-licenses/LGPL-2.1"],
    ["/usr/share/licenses/glibc/LICENSES", "/usr/share/licenses/glibc/COPYING.LIB"],
];

pub fn text(Linked { crates, rust_version, glibc_version }: &Linked) -> Result<String> {
    let mut out = format!(
        "The hookwatch program has the following linked in. Their licences and notices come after this list.\n\
         Where a crate ships no text, that of its licence stands under the other crates that have it.\n\
         To use another build of a library that is under the LGPL, build hookwatch from its source.\n\n\
         The GNU C Library {glibc_version}: LGPL-2.1-or-later\n\
         GCC's runtime library: GPL-3.0-or-later WITH GCC-exception-3.1\n\
         Rust's standard library {rust_version}: MIT OR Apache-2.0, by The Rust Project Contributors\n"
    );
    // Many crates have the same text, which is then given once.
    let mut holders_by_text = BTreeMap::<String, Vec<String>>::new();
    for ((name, version), found) in crates {
        let by = if found.authors.is_empty() { String::new() } else { format!(", by {}", found.authors.join(", ")) };
        out += &format!("{name} {version}: {}{by}\n", found.licence);
        for text in licence_texts(&found.source)? {
            holders_by_text.entry(text).or_default().push(format!("{name} {version}"));
        }
    }

    let of_glibc = GLIBC_FILES
        .iter()
        .find_map(|files| files.iter().map(std::fs::read_to_string).collect::<Result<String, _>>().ok());
    let of_glibc = of_glibc.with_context(|| format!("glibc's licence is in none of {GLIBC_FILES:?}"))?;
    holders_by_text.insert(of_glibc, vec!["The GNU C Library".into()]);

    let mut sections = Vec::from_iter(holders_by_text.into_iter().map(|(text, holders)| (holders.join("\n"), text)));
    sections.sort();
    let rule = "=".repeat(80);
    out.extend(sections.iter().map(|(holders, text)| format!("\n{rule}\n{holders}\n{rule}\n\n{}\n", text.trim_end())));
    Ok(out)
}

/// Code that a crate has taken from elsewhere has its licence in a subfolder.
fn licence_texts(source: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in walkdir::WalkDir::new(source).sort_by_file_name() {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        if entry.file_type().is_file()
            && !name.ends_with(".RS")
            && LICENCE_FILES.iter().any(|start| name.starts_with(start))
        {
            texts.push(String::from_utf8_lossy(&std::fs::read(entry.path())?).into_owned());
        }
    }
    Ok(texts)
}
