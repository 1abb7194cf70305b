//! A safe handle on libyaml's parser.

use std::{ffi::CStr, marker::PhantomData, mem::MaybeUninit};

use libyaml_rs::{
    self as yaml, yaml_event_t, yaml_event_type_t::*, yaml_parser_t, yaml_scalar_style_t::YAML_PLAIN_SCALAR_STYLE,
};

use super::tree::Collection;

pub enum YamlEvent {
    Start(Collection, Option<String>),
    End,
    Scalar {
        text: String,
        is_plain: bool,
        anchor: Option<String>,
    },
    Alias(String),
    /// The start or the end of a document.
    Boundary,
    StreamEnd,
}

pub struct SyntaxError {
    /// Fixed text, which quotes nothing.
    pub problem: String,
    /// `None` for a character that YAML does not allow.
    pub line: Option<usize>,
    /// Where the thing began that was being read.
    pub context_line: Option<usize>,
}

pub struct Parser<'a> {
    /// It points to itself, so it must not move.
    state: Box<MaybeUninit<yaml_parser_t>>,
    input: PhantomData<&'a str>,
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut state = Box::<yaml_parser_t>::new_uninit();
        // SAFETY: the first call fills in the whole state, and cannot fail. The text outlives the parser.
        unsafe {
            let _ = yaml::yaml_parser_initialize(state.as_mut_ptr());
            yaml::yaml_parser_set_input_string(state.as_mut_ptr(), text.as_ptr(), text.len() as u64);
        }
        Self { state, input: PhantomData }
    }

    /// With its line.
    pub fn next_event(&mut self) -> Result<(YamlEvent, usize), SyntaxError> {
        let mut event = MaybeUninit::<yaml_event_t>::uninit();
        // SAFETY: the parser is initialised. On success so is the event, which is copied before it is
        // deleted. On failure the problem is null or a static C string.
        unsafe {
            if !yaml::yaml_parser_parse(self.state.as_mut_ptr(), event.as_mut_ptr()).ok {
                let state = self.state.assume_init_ref();
                return Err(SyntaxError {
                    problem: text(state.problem.cast()).unwrap_or_default(),
                    line: (state.error != yaml::yaml_error_type_t::YAML_READER_ERROR)
                        .then_some(state.problem_mark.line as usize + 1),
                    context_line: (!state.context.is_null()).then_some(state.context_mark.line as usize + 1),
                });
            }
            let copy = (copy(event.assume_init_ref()), event.assume_init_ref().start_mark.line as usize + 1);
            yaml::yaml_event_delete(event.as_mut_ptr());
            Ok(copy)
        }
    }
}

impl Drop for Parser<'_> {
    fn drop(&mut self) {
        // SAFETY: it was initialised, and is not used again.
        unsafe { yaml::yaml_parser_delete(self.state.as_mut_ptr()) }
    }
}

/// # Safety
///
/// The event must be as the parser made it.
unsafe fn copy(event: &yaml_event_t) -> YamlEvent {
    // SAFETY: its type says which member of the union is set. Anchors are null or C strings, and a
    // scalar's value has its length.
    unsafe {
        match event.type_ {
            YAML_SEQUENCE_START_EVENT => YamlEvent::Start(Collection::List, text(event.data.sequence_start.anchor)),
            YAML_MAPPING_START_EVENT => YamlEvent::Start(Collection::Map, text(event.data.mapping_start.anchor)),
            YAML_SEQUENCE_END_EVENT | YAML_MAPPING_END_EVENT => YamlEvent::End,
            YAML_ALIAS_EVENT => YamlEvent::Alias(text(event.data.alias.anchor).unwrap_or_default()),
            YAML_SCALAR_EVENT => {
                let scalar = event.data.scalar;
                YamlEvent::Scalar {
                    text: String::from_utf8_lossy(std::slice::from_raw_parts(scalar.value, scalar.length as usize))
                        .into(),
                    is_plain: scalar.style == YAML_PLAIN_SCALAR_STYLE,
                    anchor: text(scalar.anchor),
                }
            }
            YAML_STREAM_END_EVENT | YAML_NO_EVENT => YamlEvent::StreamEnd,
            _ => YamlEvent::Boundary,
        }
    }
}

/// # Safety
///
/// The pointer must be null or a C string.
unsafe fn text(pointer: *const u8) -> Option<String> {
    // SAFETY: the caller vouches for it.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer.cast()) }.to_string_lossy().into())
}
