//! The C library's allocator.

/// Makes all threads share one heap; call it before any is started. Otherwise glibc gives each its
/// own, and each keeps the memory of the largest job that it ever ran.
pub fn share_among_threads() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this sets a number under the allocator's own lock, and touches no memory of ours.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
