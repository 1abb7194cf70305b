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

/// Lets the kernel reclaim the executable's pages that only the start needed. Whatever runs
/// later is mapped again from the page cache.
#[cfg(target_os = "linux")]
pub fn unmap_code() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let own = unmap_code as *const () as usize;
    let range = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    if let Some(code) = maps.lines().filter_map(range).find(|range| range.contains(&own)) {
        // SAFETY: code is a read-only mapping of the executable, so its pages come back unchanged.
        unsafe { libc::madvise(code.start as *mut _, code.len(), libc::MADV_DONTNEED) };
    }
}
