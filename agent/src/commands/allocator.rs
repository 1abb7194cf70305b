//! Keeping the resident memory small.

/// glibc would give each thread an arena, and keep large blocks that it could return.
pub fn keep_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set the allocator's parameters, before any other thread exists.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 * 1024);
    }
}

/// Returns freed memory to the kernel: parsing BTF at the start takes tens of megabytes.
pub fn release() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this is thread-safe, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
