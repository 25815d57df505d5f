//! Single accesses at addresses that no prefetcher can guess.

use std::sync::atomic::{AtomicU64, Ordering};

/// Follows `steps` links from the address `from`, and returns where it ends.
///
/// # Safety
/// Every word on the way holds the address of a live word.
pub unsafe fn chase_reading(from: u64, steps: u64) -> u64 {
    // SAFETY: the caller vouches for the links.
    (0..steps).fold(from, |at, _| unsafe { (at as *const u64).read_volatile() })
}

/// The same, but each step is an atomic write, which must own the line before the next step starts.
///
/// # Safety
/// As for [`chase_reading`], and nothing else borrows the words.
pub unsafe fn chase_writing(from: u64, steps: u64) -> u64 {
    // The compiler would turn the addition of a known zero into a load.
    let zero = std::hint::black_box(0);
    // SAFETY: the caller vouches for the links.
    (0..steps)
        .fold(from, |at, _| unsafe { AtomicU64::from_ptr(at as *mut u64) }.fetch_add(zero, Ordering::SeqCst))
}

/// The wrapping sum of the words at `indices`. The loads do not depend on each other.
pub fn gather(words: &[u64], indices: &[u32]) -> u64 {
    // SAFETY: a reference is valid to read. The volatile read keeps each load a plain, single one.
    let load = |&index: &u32| unsafe { std::ptr::read_volatile(&words[index as usize]) };
    indices.iter().map(load).fold(0, u64::wrapping_add)
}
