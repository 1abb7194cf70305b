//! Reading a Go error that nobody has formatted, by following the errors that it wraps.

use hookwatch_common::{CallHeader, error_context::*, go_type::*};

use super::{ring::Texts, type_of};
use crate::go::{GoBytes, word, words};

/// A refused dial to a proxy has five.
const DEEPEST: usize = 6;

#[inline(never)]
pub fn describe(mut kind: u8, mut error: u64, header: &mut CallHeader, texts: &mut Texts) {
    for _ in 0..DEEPEST {
        let inner_at = match kind {
            ERROR_WRAPPER => 0,
            // SyscallError{Syscall string; Err error}
            SYSCALL_ERROR => 16,
            // CertificateVerificationError{UnverifiedCertificates []*Certificate; Err error}
            VERIFICATION_ERROR => {
                header.numbers[0] |= IN_VERIFICATION;
                24
            }
            // url.Error{Op, URL string; Err error}
            URL_ERROR => {
                header.numbers[0] |= IN_REQUEST;
                32
            }
            OPERATION_ERROR => {
                operation(error, header, texts);
                64
            }
            _ => break,
        };
        let [method_table, inner] = words(error + inner_at);
        (kind, error) = (type_of(header.pid, method_table), inner);
    }
    header.numbers[0] |= u64::from(kind);
    let [first, second, third, fourth] = words(error);
    match kind {
        MESSAGE => (header.numbers[1], texts[1]) = (second, GoBytes { address: first, length: second }),
        ERRNO | TLS_ALERT => header.numbers[1] = first,
        // CertificateInvalidError{Cert *Certificate; Reason int; Detail string}
        CERTIFICATE_INVALID => (header.numbers[1], texts[1]) = (second, GoBytes { address: third, length: fourth }),
        _ => {}
    }
}

/// OpError{Op, Net string; Source, Addr Addr}. Its strings are constants, in pages that may not be
/// in memory, so they are told by their lengths. Only a dial has no source.
#[inline(always)]
fn operation(error: u64, header: &mut CallHeader, texts: &mut Texts) {
    let [_, operation, _, network, source, _, _, address] = words(error);
    if operation == "proxyconnect".len() as u64 {
        header.numbers[0] |= IN_PROXY_DIAL;
    } else if operation == "dial".len() as u64 && source == 0 && network == "unix".len() as u64 {
        header.numbers[0] |= IN_UNIX_DIAL;
    } else if operation == "dial".len() as u64 && source == 0 {
        // TCPAddr{IP []byte; Port int}
        header.numbers[0] |= IN_TCP_DIAL;
        (texts[0], header.numbers[2]) = (GoBytes::at(address), word(address + 24));
    }
}
