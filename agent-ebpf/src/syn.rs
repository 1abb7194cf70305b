//! Where a SYN went. The reset that refuses it also removes its conntrack entry, but translation
//! has rewritten the headers of the socket's own copy.

use hookwatch_common::{Field, RawEndpoint};

use crate::{flows::FlowEntry, kernel::Pointer};

/// The kernel has freed the SYN a moment ago, so what is read counts only if it has the socket's
/// sequence number. Leaves `into` alone otherwise.
#[inline(always)]
pub fn destination(flow: &FlowEntry, into: &mut RawEndpoint) {
    let sequence: u32 = flow.socket.read(Field::SendUnacked);
    // Its options depend on the host's settings.
    for words in 5..=15 {
        let header = Pointer(flow.syn_headers.0.wrapping_sub(words * 4));
        let [ports, number]: [u32; 2] = header.read_at(0);
        if number == sequence.to_be() && sequence != 0 {
            // In both families the destination is the last field before the TCP header.
            let address: [u32; 4] = Pointer(header.0.wrapping_sub(16)).read_at(0);
            let is_v4 =
                flow.asked.address[0] | flow.asked.address[1] == 0 && flow.asked.address[2] == 0xffff_u32.to_be();
            let port = (ports >> 16) as u16;
            *into = if is_v4 { RawEndpoint::v4(address[3], port) } else { RawEndpoint::v6(address, port) };
            return;
        }
    }
}
