//! Asking the kernel's BTF where its structure members are, and what it can do.

use std::{cell::RefCell, collections::HashMap, fs::File, os::fd::AsRawFd, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use btf_rs::{Backend, Btf, Struct, Type};
use hookwatch_common::Field;
use nix::sys::memfd::{MFdFlags, memfd_create};

pub const PATH: &str = "/sys/kernel/btf/vmlinux";

pub struct Layout {
    pub offsets: Vec<u16>,
    /// The offsets in `pt_regs` of a call's first two arguments.
    pub argument_registers: [u16; 2],
    /// Whether a probe can have the current task and its registers as typed pointers (Linux 5.15).
    pub typed_task: bool,
    /// Whether a socket keeps its cgroup v2 beside a class or priority from version 1 (Linux 5.15).
    pub sockets_keep_cgroup: bool,
    /// Whether uprobes can be attached as links (Linux 6.6). Such a kernel has no need of kprobes.
    pub uprobe_links: bool,
    /// Empty where `kfree_skb` gives no reason.
    pub drop_reasons: HashMap<u16, Arc<str>>,
}

impl Layout {
    pub fn read() -> Result<Self> {
        let btf = Types::open()?;
        let offsets = Field::ALL.iter().map(|field| {
            let (offset, size) = member(&btf, field.path())?;
            ensure!([0, size].contains(&field.size()), "{} has {size} bytes, not {}", field.path(), field.size());
            Ok(offset)
        });
        let offset = |path| member(&btf, path).map(|(offset, _)| offset);
        let argument_registers = match offset("pt_regs.regs") {
            Ok(first) => [first, first + 8],
            Err(_) => [offset("pt_regs.di")?, offset("pt_regs.si")?],
        };
        let typed_task = enumerators(&btf, "bpf_func_id").iter().any(|(_, name)| name == "BPF_FUNC_task_pt_regs");
        let gives_reasons = tracepoint_arguments(&btf, "kfree_skb") >= 3;
        let reasons = enumerators(&btf, "skb_drop_reason").into_iter().filter(|_| gives_reasons);
        let drop_reasons = reasons.filter_map(|(number, name)| {
            let name = name.trim_start_matches("SKB_").trim_start_matches("DROP_REASON_");
            Some((u16::try_from(number).ok().filter(|number| *number < 256)?, name.into()))
        });
        Ok(Self {
            offsets: offsets.collect::<Result<_>>()?,
            argument_registers,
            typed_task,
            sockets_keep_cgroup: offset("sock_cgroup_data.cgroup").is_ok(),
            uprobe_links: enumerators(&btf, "bpf_attach_type").iter().any(|(_, name)| name == "BPF_TRACE_UPROBE_MULTI"),
            drop_reasons: drop_reasons.collect(),
        })
    }
}

/// Drops that happen to healthy connections: duplicates, late packets, closed sockets.
pub fn is_harmless(reason: &str) -> bool {
    let routine =
        ["CONSUMED", "NO_SOCKET", "SOCKET_CLOSE", "QUEUE_PURGE", "OTHERHOST", "PACKET_SOCK_ERROR", "SOCKET_RCVBUFF"];
    routine.contains(&reason)
        || ["UDP_", "UNIX_"].iter().any(|prefix| reason.starts_with(prefix))
        || (reason.starts_with("TCP_") && reason != "TCP_CSUM")
}

/// The BTF, parsed only where it is asked about: parsing it all would double the start-up.
struct Types {
    btf: Btf,
    /// Each search by name goes through every type.
    by_name: RefCell<HashMap<String, Vec<Type>>>,
}

impl Types {
    fn open() -> Result<Self> {
        let btf = Btf::from_file_with_backend(PATH, Backend::Mmap).or_else(|_| {
            // Before Linux 6.16 the file itself cannot be mapped.
            let mut copy = File::from(memfd_create("btf", MFdFlags::MFD_CLOEXEC)?);
            std::io::Write::write_all(&mut copy, &std::fs::read(PATH)?)?;
            anyhow::Ok(Btf::from_file_with_backend(format!("/proc/self/fd/{}", copy.as_raw_fd()), Backend::Mmap)?)
        })?;
        Ok(Self { btf, by_name: RefCell::default() })
    }

    fn named(&self, name: &str) -> Vec<Type> {
        self.by_name
            .borrow_mut()
            .entry(name.into())
            .or_insert_with(|| self.btf.resolve_types_by_name(name).unwrap_or_default())
            .clone()
    }
}

impl std::ops::Deref for Types {
    type Target = Btf;
    fn deref(&self) -> &Btf {
        &self.btf
    }
}

fn enumerators(btf: &Types, name: &str) -> Vec<(u32, String)> {
    let members = btf
        .named(name)
        .into_iter()
        .find_map(|found| if let Type::Enum(found) = found { Some(found.members) } else { None });
    members.iter().flatten().filter_map(|member| Some((member.val(), btf.resolve_name(member).ok()?))).collect()
}

fn tracepoint_arguments(btf: &Types, name: &str) -> usize {
    let chains = btf.named(&format!("btf_trace_{name}"));
    let mut types = chains.iter().filter_map(Type::as_btf_type).flat_map(|start| btf.chained_type_iter(start));
    // The first parameter is the tracepoint's own.
    types
        .find_map(
            |found| if let Type::FuncProto(function) = found { function.parameters.len().checked_sub(1) } else { None },
        )
        .unwrap_or(0)
}

/// The offset and size of `structure.member.member`.
fn member(btf: &Types, path: &str) -> Result<(u16, usize)> {
    let mut names = path.split('.');
    let root = btf.named(names.next().unwrap_or_default()).into_iter().find(|found| matches!(found, Type::Struct(_)));
    let (mut current, mut bits) = (root.with_context(|| format!("the kernel has no {path}"))?, 0);
    for name in names {
        let (Type::Struct(parent) | Type::Union(parent)) = &current else { bail!("the kernel has no {path}") };
        let (offset, found) = find(btf, parent, name).with_context(|| format!("the kernel has no {path}"))?;
        (current, bits) = (found, bits + offset);
    }
    Ok((u16::try_from(bits / 8)?, size(btf, &current)))
}

/// Looks through anonymous structures and unions, as C does.
fn find(btf: &Btf, parent: &Struct, name: &str) -> Option<(u32, Type)> {
    parent.members.iter().find_map(|member| {
        let own_name = btf.resolve_name(member).unwrap_or_default();
        if !own_name.is_empty() && own_name != name {
            return None;
        }
        match btf.chained_type_iter(member).find(is_concrete)? {
            found if own_name == name => {
                member.bitfield_size().is_none_or(|bits| bits == 0).then(|| (member.bit_offset(), found))
            }
            Type::Struct(inner) | Type::Union(inner) => {
                find(btf, &inner, name).map(|(offset, found)| (member.bit_offset() + offset, found))
            }
            _ => None,
        }
    })
}

fn is_concrete(found: &Type) -> bool {
    !matches!(found, Type::Typedef(_) | Type::Volatile(_) | Type::Const(_) | Type::Restrict(_) | Type::TypeTag(_))
}

fn size(btf: &Btf, of: &Type) -> usize {
    match of {
        Type::Int(int) => int.size(),
        Type::Ptr(_) => 8,
        Type::Struct(inner) | Type::Union(inner) => inner.size(),
        Type::Array(array) => {
            array.len() * btf.chained_type_iter(array).find(is_concrete).map_or(0, |element| size(btf, &element))
        }
        _ => 0,
    }
}
