pub fn healthy(_: u64) {} pub fn faults(_: u64) {}
