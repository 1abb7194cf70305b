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
    let Some(code) = maps.lines().position(|line| range(line).is_some_and(|range| range.contains(&own))) else {
        return;
    };
    let lines = Vec::from_iter(maps.lines().take(code + 1));
    let inode = |line: &'_ str| line.split_whitespace().nth(4).map(str::to_owned);
    for range in lines.iter().filter(|line| inode(line) == inode(lines[code])).filter_map(|line| range(line)) {
        // SAFETY: these map the executable up to the end of its code. Nothing has written to them, since
        // linkers put all that is relocated after the code, so their pages come back unchanged.
        unsafe { libc::madvise(range.start as *mut _, range.len(), libc::MADV_DONTNEED) };
    }
}
