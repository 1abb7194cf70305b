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

/// Unmaps the executable's code and constants, of which the start reads most and the daemon little. A page comes back
/// from the page cache when it is next used.
pub fn release_start_up_code() {
    #[cfg(target_os = "linux")]
    {
        unsafe extern "C" {
            static __executable_start: u8;
            static etext: u8;
        }
        /// No architecture that we run on has larger pages.
        const PAGE: usize = 64 << 10;
        let start = (&raw const __executable_start).cast_mut();
        let length = ((&raw const etext).addr() - start.addr()) / PAGE * PAGE;
        // SAFETY: the linker puts only read-only parts of the file between these symbols, so no byte of them changes.
        unsafe { libc::madvise(start.cast(), length, libc::MADV_DONTNEED) };
    }
}
