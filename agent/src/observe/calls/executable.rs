//! Finding functions in a Go executable, by the table that Go keeps even in a stripped one.
//!
//! The file is untrusted, and a breakpoint in the middle of an instruction would crash the
//! process. So an offset counts only if a function's first instructions are found there. The table takes tens of
//! megabytes, and is read a piece at a time.

use std::{
    collections::BTreeMap,
    io::{BufReader, Read, Seek, SeekFrom},
    ops::Range,
};

use anyhow::{Context, Result, bail, ensure};
use object::{
    Architecture, Endianness, ReadCache,
    read::elf::{FileHeader, SectionHeader},
};

const PIECE: usize = 1 << 16;
const MOST_FUNCTIONS: u64 = 1 << 21;
/// No table is searched beyond this. kube-apiserver's has 26 MiB.
const MOST_TABLE_BYTES: u64 = 256 << 20;
/// The section headers and their names are all that the ELF reader needs.
const MOST_ELF_BYTES: u64 = 1 << 20;
/// An external linker puts some C code ahead of Go's.
const MOST_BEFORE_GO: u64 = 1 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct Executable {
    /// The address of the entry point before relocation.
    pub entry: u64,
    /// One for each name that was asked for.
    pub functions: Vec<Option<CodePlace>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CodePlace {
    pub file_offset: u64,
    /// Before relocation.
    pub address: u64,
}

struct Sections {
    architecture: Architecture,
    entry: u64,
    text: Range<u64>,
    text_address: u64,
    /// The table's own section, or the one that a linker has merged it into.
    table: Range<u64>,
}

/// A function to look for, by its full name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WantedSymbol<'a> {
    /// One to probe, which begins with Go's stack check.
    Function(&'a str),
    /// One to probe that calls no other, and so has no stack check. Its one argument is an interface.
    Leaf(&'a str),
    /// One that is never probed, so it may begin in any way.
    Address(&'a str),
}

pub fn read<F: Read + Seek>(mut file: F, wanted: &[WantedSymbol]) -> Result<Executable> {
    let sections = sections(&mut file)?;
    let names = wanted
        .iter()
        .map(|(WantedSymbol::Function(name) | WantedSymbol::Leaf(name) | WantedSymbol::Address(name))| *name);
    let entries = entries(&mut file, sections.table.clone(), &Vec::from_iter(names))?;
    let checked = wanted.iter().zip(&entries).filter(|(wanted, _)| matches!(wanted, WantedSymbol::Function(_)));
    let checked = Vec::from_iter(checked.filter_map(|(_, entry)| *entry));
    ensure!(!checked.is_empty(), "it has none of the apiserver's functions");
    let start = start_of_go_code(&mut file, &sections, &checked).context("its functions do not begin as Go's do")?;
    let place = |(wanted, entry): (&WantedSymbol, Option<u64>)| {
        let code = bytes_at(&mut file, sections.text.start + start + entry?).ok()?;
        let within = match wanted {
            WantedSymbol::Function(_) => breakpoint_in_stack_check(sections.architecture, &code)?,
            WantedSymbol::Leaf(_) => begins_as_a_leaf(sections.architecture, &code).then_some(0)?,
            WantedSymbol::Address(_) => 0,
        };
        let offset = start + entry? + within;
        Some(CodePlace {
            file_offset: sections.text.start + offset,
            address: sections.text_address.wrapping_add(offset),
        })
    };
    Ok(Executable { entry: sections.entry, functions: wanted.iter().zip(entries).map(place).collect() })
}

/// Refuses to read more than it has been allowed in all.
struct Rationed<F> {
    file: F,
    left: u64,
}

impl<F: Read> Read for Rationed<F> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.left = self.left.checked_sub(buffer.len() as u64).ok_or(std::io::ErrorKind::FileTooLarge)?;
        self.file.read(buffer)
    }
}

impl<F: Seek> Seek for Rationed<F> {
    fn seek(&mut self, to: SeekFrom) -> std::io::Result<u64> {
        self.file.seek(to)
    }
}

fn sections<F: Read + Seek>(file: &mut F) -> Result<Sections> {
    let cache = ReadCache::new(Rationed { file, left: MOST_ELF_BYTES });
    let header = object::elf::FileHeader64::<Endianness>::parse(&cache).context("it is not a 64-bit ELF file")?;
    let endian = header.endian()?;
    let table = header.sections(endian, &cache).context("its sections cannot be read")?;
    let find = |name: &str| {
        let (_, section) = table.section_by_name(endian, name.as_bytes())?;
        let (start, size) = section.file_range(endian).filter(|(start, size)| *start < 1 << 40 && *size < 1 << 40)?;
        Some((start..start + size, section.sh_addr(endian)))
    };
    let (text, text_address) = find(".text").context("it has no code")?;
    let (table, _) = [".gopclntab", ".data.rel.ro.gopclntab"]
        .into_iter()
        .find_map(find)
        .or_else(|| find(".go.buildinfo").and(find(".data.rel.ro")))
        .context("it is not a Go program")?;
    let architecture = match header.e_machine(endian) {
        object::elf::EM_X86_64 => Architecture::X86_64,
        object::elf::EM_AARCH64 => Architecture::Aarch64,
        _ => bail!("it is for neither x86-64 nor arm64"),
    };
    let table = table.start..table.end.min(table.start + MOST_TABLE_BYTES);
    Ok(Sections { architecture, entry: header.e_entry(endian), text, text_address, table })
}

fn bytes_at<const N: usize>(file: &mut (impl Read + Seek), offset: u64) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(&mut bytes).context("it is cut short")?;
    Ok(bytes)
}

/// Where each of some short patterns first occurs in a part of the file.
fn search(file: &mut (impl Read + Seek), part: Range<u64>, patterns: &[Vec<u8>]) -> Result<Vec<Option<u64>>> {
    let overlap = patterns.iter().map(Vec::len).max().unwrap_or(0) as u64;
    let finders: Vec<_> = patterns.iter().map(memchr::memmem::Finder::new).collect();
    let (mut found, mut piece) = (vec![None; patterns.len()], Vec::new());
    for start in part.clone().step_by(PIECE) {
        piece.clear();
        file.seek(SeekFrom::Start(start))?;
        file.take((PIECE as u64 + overlap).min(part.end - start)).read_to_end(&mut piece)?;
        for (place, finder) in found.iter_mut().zip(&finders).filter(|(place, _)| place.is_none()) {
            *place = finder.find(&piece).map(|at| start + at as u64);
        }
        if piece.is_empty() || found.iter().all(Option::is_some) {
            break;
        }
    }
    Ok(found)
}

/// Each function's distance from the start of Go's code. This is the format of Go 1.18 and later.
fn entries(file: &mut (impl Read + Seek), section: Range<u64>, names: &[&str]) -> Result<Vec<Option<u64>>> {
    // The magic number, two zeros, the instruction size and the pointer size.
    let is_header = |bytes: &[u8; 8]| matches!(bytes, [0xf0 | 0xf1, 0xff, 0xff, 0xff, 0, 0, 1 | 4, 8]);
    let headers = [1, 4].map(|size| vec![0xf1, 0xff, 0xff, 0xff, 0, 0, size, 8]);
    let table = if is_header(&bytes_at(file, section.start)?) {
        section.start
    } else {
        search(file, section.clone(), &headers)?.into_iter().flatten().min().context("its Go is older than 1.18")?
    };
    let header: [u64; 9] = bytemuck::cast(bytes_at::<72>(file, table)?);
    let [_, count, _, _, names_start, names_end, _, _, index] = header;
    let size = section.end - table;
    ensure!(
        count <= MOST_FUNCTIONS && (1..=names_end).contains(&names_start) && names_end <= index && index <= size,
        "its function table is damaged"
    );

    // Names are separated by zeros, so a pattern begins one byte before its name.
    let patterns: Vec<_> = names.iter().map(|name| [b"\0", name.as_bytes(), b"\0"].concat()).collect();
    let places = search(file, table + names_start..table + names_end, &patterns)?;
    let name_offsets: Vec<_> = places.into_iter().map(|place| Some(place? + 1 - table - names_start)).collect();

    // The index has a pair for each function: its entry, and where its description lies.
    file.seek(SeekFrom::Start(table + index))?;
    let mut reader = BufReader::with_capacity(PIECE, file);
    let mut pair = |skip: u64| {
        let mut bytes = [0; 8];
        reader.seek_relative(skip as i64).and_then(|()| reader.read_exact(&mut bytes)).context("it is cut short")?;
        anyhow::Ok(bytemuck::cast::<_, [u32; 2]>(bytes))
    };
    let descriptions = (0..count).map(|_| Ok(pair(0)?[1])).collect::<Result<Vec<_>>>()?;
    let mut position = 8 * count;
    let mut found = BTreeMap::<u64, Option<u64>>::from_iter(name_offsets.iter().flatten().map(|name| (*name, None)));
    for description in descriptions.into_iter().map(u64::from) {
        ensure!((position..size - index).contains(&description), "its function table is damaged");
        let [entry, name] = pair(description - position)?;
        position = description + 8;
        if let Some(own) = found.get_mut(&name.into()) {
            own.get_or_insert(entry.into());
        }
    }
    Ok(name_offsets.iter().map(|name| found[name.as_ref()?]).collect())
}

/// The table does not say where Go's code starts in a file that is yet to be relocated. It is the
/// first place from which the entries lead to stack checks. One in eight may not, so that a function
/// which a compiler has left without one costs only its own probe.
fn start_of_go_code(file: &mut (impl Read + Seek), sections: &Sections, entries: &[u64]) -> Option<u64> {
    let room = (sections.text.end - sections.text.start).checked_sub(entries.iter().max()? + 16)?;
    (0..=room.min(MOST_BEFORE_GO)).step_by(16).find(|start| {
        let mut misses = entries.iter().filter(|entry| {
            let code = bytes_at(file, sections.text.start + start + **entry).ok();
            code.and_then(|code| breakpoint_in_stack_check(sections.architecture, &code)).is_none()
        });
        misses.nth(entries.len() / 8).is_none()
    })
}

/// Whether `code` begins by saving the first word of its argument, as a function with no frame does.
fn begins_as_a_leaf(architecture: Architecture, code: &[u8; 16]) -> bool {
    match architecture {
        // str x0, [sp, 8]
        Architecture::Aarch64 => code.starts_with(&[0xe0, 0x07, 0x00, 0xf9]),
        // mov [rsp + 8], rax; mov [rsp + 16], rbx
        _ => code.starts_with(&[0x48, 0x89, 0x44, 0x24, 0x08, 0x48, 0x89, 0x5c, 0x24, 0x10]),
    }
}

/// Where to probe a function that begins with `code`. `None` unless that is Go's stack check.
///
/// On x86-64 it is the check's branch, before which no argument has been touched. The kernel
/// emulates a branch, and would step through a comparison with a second trap that doubles the cost.
fn breakpoint_in_stack_check(architecture: Architecture, code: &[u8; 16]) -> Option<u64> {
    let branch = match (architecture, code) {
        // ldr x16, [x28, 16]
        (Architecture::Aarch64, _) => return code.starts_with(&[0x90, 0x0b, 0x40, 0xf9]).then_some(0),
        // cmp rsp, [r14 + 16]
        (_, [0x49, 0x3b, 0x66, 0x10, ..]) => 4,
        // lea r12, [rsp - size]; cmp r12, [r14 + 16]
        (_, [0x4c, 0x8d, 0x64, 0x24, _, 0x4d, 0x3b, 0x66, 0x10, ..]) => 9,
        (_, [0x4c, 0x8d, 0xa4, 0x24, _, _, _, _, 0x4d, 0x3b, 0x66, 0x10, ..]) => 12,
        // mov r12, rsp; sub r12, size
        (_, [0x49, 0x89, 0xe4, 0x49, 0x81, 0xec, ..]) => 10,
        _ => return None,
    };
    // jb or jbe, short or near
    matches!(code[branch..], [0x72 | 0x76, ..] | [0x0f, 0x82 | 0x86, ..]).then_some(branch as u64)
}

#[cfg(test)]
pub mod tests {
    use std::io::Cursor;

    use super::*;

    const CHECK: [u8; 5] = [0x49, 0x3b, 0x66, 0x10, 0x76];

    /// A small executable with `a.first` and `a.second`, after so many bytes of C code.
    pub fn sample(c_code: usize, table_section: &str) -> Vec<u8> {
        let words = |words: &[u64]| bytemuck::cast_slice::<_, u8>(words).to_vec();
        let mut text = vec![0xcc; c_code + 160];
        [0, 32, 96].into_iter().for_each(|entry| text[c_code + entry..][..5].copy_from_slice(&CHECK));
        let function_names = b"start\0a.first\0a.second\0\0";
        let header = words(&[0x0801_0000_ffff_fff1, 3, 0, 0, 72, 96, 96, 96, 96]);
        let index: [u32; 12] = [0, 24, 32, 32, 96, 40, 0, 0, 32, 6, 96, 14];
        let padding = vec![0; if table_section == ".data.rel.ro" { 24 } else { 0 }];
        let table = [&padding, &header[..], function_names, bytemuck::cast_slice(&index)].concat();
        let section_names = format!("\0.text\0.go.buildinfo\0{table_section}\0");
        let (table_at, names_at) = (384 + text.len() as u64, 384 + (text.len() + table.len()) as u64);
        let section = |name: u64, kind: u64, at: u64, size: usize| {
            words(&[name | kind << 32, 0, 0x40_0000 + at, at, size as u64, 0, 0, 0])
        };
        let elf = [
            &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0"[..],
            &words(&[0x1_003e_0002, 0x40_0180, 0, 64, 64 << 32, 0x0004_0005_0040_0000]),
        ]
        .concat();
        let sections = [
            vec![0; 64],
            section(1, 1, 384, text.len()),
            section(21, 1, table_at, table.len()),
            section(7, 1, 0, 0),
            section(0, 3, names_at, section_names.len()),
        ];
        [elf, sections.concat(), text, table, section_names.into()].concat()
    }

    #[test]
    fn functions_are_found_however_the_file_was_linked() {
        for (c_code, section) in [(0, ".gopclntab"), (256, ".data.rel.ro.gopclntab"), (4112, ".data.rel.ro")] {
            let found = read(
                Cursor::new(sample(c_code, section)),
                &["a.second", "a.missing", "a.first", "first"].map(WantedSymbol::Function),
            )
            .unwrap();
            let place = |entry| {
                Some(CodePlace { file_offset: 384 + c_code as u64 + entry, address: 0x40_0180 + c_code as u64 + entry })
            };
            assert_eq!(
                found,
                Executable { entry: 0x40_0180, functions: vec![place(96 + 4), None, place(32 + 4), None] },
                "{section}"
            );
        }
    }

    #[test]
    fn a_function_that_begins_otherwise_is_found_only_as_what_it_is() {
        let mut bytes = sample(0, ".gopclntab");
        bytes[384 + 96..][..10].copy_from_slice(&[0x48, 0x89, 0x44, 0x24, 0x08, 0x48, 0x89, 0x5c, 0x24, 0x10]);
        let mut wanted = vec![WantedSymbol::Function("a.first"); 7];
        wanted.extend([
            WantedSymbol::Function("a.second"),
            WantedSymbol::Leaf("a.second"),
            WantedSymbol::Leaf("a.first"),
            WantedSymbol::Address("a.first"),
        ]);
        let found = read(Cursor::new(bytes), &wanted).unwrap().functions;
        let offsets = Vec::from_iter(found[6..].iter().map(|place| place.map(|place| place.file_offset - 384)));
        assert_eq!(offsets, [Some(36), None, Some(96), None, Some(32)]);
    }

    #[test]
    fn no_damage_gives_an_offset_that_is_not_a_stack_check() {
        let whole = sample(32, ".gopclntab");
        for (at, value) in (0..whole.len()).flat_map(|at| [0, 1, 0x7f, 0xff].map(|value| (at, value))) {
            let mut bytes = whole.clone();
            bytes[at] = value;
            let found = read(Cursor::new(&bytes), &["a.first", "a.second"].map(WantedSymbol::Function));
            for place in found.iter().flat_map(|executable| executable.functions.iter().flatten()) {
                assert_eq!(bytes[place.file_offset as usize - 4..][..5], CHECK, "byte {at} set to {value}");
            }
        }
    }
}
