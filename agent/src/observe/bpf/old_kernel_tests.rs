//! Checks that the object suits the oldest kernel that we support.
//!
//! Older kernels allow 512 bytes for a program and the functions that it calls, taken together. The newest allow some kinds
//! of program more, so loading the object on a developer's machine does not show that it fits.

use std::collections::HashSet;

use aya_obj::{
    Object,
    generated::{
        BPF_ADD, BPF_ALU64, BPF_CALL, BPF_JMP, BPF_K, BPF_LDX, BPF_PSEUDO_CALL, BPF_ST, BPF_STX, bpf_insn,
        bpf_map_type::*,
    },
};

const MOST_BYTES: u32 = 512;
/// What the call probe must leave free, since each new kind of call adds to it.
const SPARE_BYTES: u32 = 64;
/// Linux 5.10 rounds each function's frame up to a multiple of this, and counts an empty one as one.
const GRAIN: u32 = 32;
const FRAME_POINTER: u8 = 10;
const CLASS_MASK: u32 = 0x07;
const COPY_REGISTER: u32 = 0xbf;

/// How far below the frame pointer the instruction at `index` reaches.
fn reach(code: &[bpf_insn], index: usize) -> u32 {
    let instruction = &code[index];
    let opcode = u32::from(instruction.code);
    let offset = match opcode & CLASS_MASK {
        BPF_LDX if instruction.src_reg() == FRAME_POINTER => instruction.off.into(),
        BPF_ST | BPF_STX if instruction.dst_reg() == FRAME_POINTER => instruction.off.into(),
        // The compiler takes a local's address by copying the frame pointer, and adding to the copy.
        _ if opcode == COPY_REGISTER && instruction.src_reg() == FRAME_POINTER => {
            let addition = &code[index + 1];
            assert_eq!(u32::from(addition.code), BPF_ALU64 | BPF_ADD | BPF_K, "instruction {index} is not understood");
            addition.imm
        }
        _ => 0,
    };
    offset.unsigned_abs()
}

/// Where the function begins that the instruction at `index` calls.
fn callee(code: &[bpf_insn], index: usize) -> Option<usize> {
    let instruction = &code[index];
    let is_call = u32::from(instruction.code) == BPF_JMP | BPF_CALL;
    let is_our_own = u32::from(instruction.src_reg()) == BPF_PSEUDO_CALL;
    (is_call && is_our_own).then(|| (index + 1).checked_add_signed(instruction.imm as isize).unwrap())
}

/// The stack of the function at `start`, with that of its deepest chain of calls.
fn stack_bytes(code: &[bpf_insn], start: usize) -> u32 {
    let functions = (0..code.len()).filter_map(|index| callee(code, index));
    let end = functions.filter(|other| *other > start).min().unwrap_or(code.len());
    let frame = (start..end).map(|index| reach(code, index)).fold(1, u32::max);
    let callees = (start..end).filter_map(|index| callee(code, index));
    let deepest = callees.map(|callee| stack_bytes(code, callee)).max().unwrap_or(0);
    frame.next_multiple_of(GRAIN) + deepest
}

#[test]
fn every_program_fits_the_stack_of_the_oldest_kernel() {
    let mut object = Object::parse(super::load::OBJECT).unwrap();
    let sections: HashSet<_> = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_calls(&sections).unwrap();
    assert!(object.programs.contains_key("call"));
    for (name, program) in &object.programs {
        let bytes = stack_bytes(&object.functions[&program.function_key()].instructions, 0);
        let spare = if name == "call" { SPARE_BYTES } else { 0 };
        assert!(bytes + spare <= MOST_BYTES, "the program {name} needs {bytes} bytes of stack");
    }
}

/// Before Linux 6.1, a tracing program that uses such a map makes the kernel log a warning, which taints it, or
/// panics it under `panic_on_warn`. A real-time kernel refuses the program.
#[test]
fn no_hash_map_allocates_as_it_runs() {
    const BPF_F_NO_PREALLOC: u32 = 1;
    let hash_maps = [BPF_MAP_TYPE_HASH, BPF_MAP_TYPE_PERCPU_HASH, BPF_MAP_TYPE_HASH_OF_MAPS].map(|kind| kind as u32);
    let object = Object::parse(super::load::OBJECT).unwrap();
    assert!(object.maps.contains_key("FUNCTIONS"));
    for (name, map) in object.maps.iter().filter(|(_, map)| hash_maps.contains(&map.map_type())) {
        assert_eq!(map.map_flags() & BPF_F_NO_PREALLOC, 0, "{name}");
    }
}
