//! Loops that walk whole arrays.

use serde::{Deserialize, Serialize};

/// Arrays are a multiple of this many bytes: eight of the widest vectors.
pub const STREAM_STEP: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Sums `a` as integers.
    Read,
    /// `a = s`
    Write,
    /// `a = b`
    Copy,
    /// `a = b + s × c`
    Triad,
}

impl Access {
    pub fn arrays(self) -> usize {
        match self {
            Self::Read | Self::Write => 1,
            Self::Copy => 2,
            Self::Triad => 3,
        }
    }
}

#[repr(align(64))]
pub(super) struct Vector(pub [u64; 8]);

/// Only [`super::Isa`] hands these out, and only those that the CPU can run.
#[derive(Clone, Copy)]
pub struct StreamKernel {
    pub(super) access: Access,
    /// Whether the stores go around the cache.
    pub(super) bypasses_cache: bool,
    /// Takes the three arrays, their length in bytes, the passes, and `s`, which a read
    /// replaces with its sums.
    pub(super) code: unsafe fn([*mut u64; 3], usize, u64, *mut Vector),
}

/// Builds a kernel from its instructions. `{end}` is a scratch register.
macro_rules! stream_kernel {
    ($access:ident, $bypasses_cache:expr, $instructions:expr) => {{
        unsafe fn code(starts: [*mut u64; 3], bytes: usize, passes: u64, vector: *mut $crate::kernels::stream::Vector) {
            // SAFETY: the caller has checked the CPU and the arrays; all else that changes is clobbered.
            unsafe {
                vector_asm!(
                    "/* {b} {c} */", $instructions,
                    a = inout(reg) starts[0] => _, b = inout(reg) starts[1] => _, c = inout(reg) starts[2] => _,
                    bytes = in(reg) bytes, passes = inout(reg) passes => _, vector = in(reg) vector,
                    end = out(reg) _,
                )
            }
        }
        $crate::kernels::StreamKernel { access: $crate::kernels::Access::$access, bypasses_cache: $bypasses_cache, code }
    }};
}

impl StreamKernel {
    pub fn bypasses_cache(&self) -> bool {
        self.bypasses_cache
    }

    /// Walks `a` and as many of `sources` as the access needs. A read returns the wrapping sum of all words.
    pub fn run(&self, a: &mut [u64], sources: [&[u64]; 2], scalar: f64, passes: u64) -> u64 {
        let bytes = size_of_val(a);
        assert!(
            bytes > 0 && bytes.is_multiple_of(STREAM_STEP) && a.as_ptr().addr().is_multiple_of(super::LINE)
        );
        for source in &sources[..self.access.arrays() - 1] {
            assert!(source.len() == a.len() && source.as_ptr().addr().is_multiple_of(super::LINE));
        }
        let starts = [a.as_mut_ptr(), sources[0].as_ptr().cast_mut(), sources[1].as_ptr().cast_mut()];
        let mut vector = Vector([if self.access == Access::Read { 0 } else { scalar.to_bits() }; 8]);
        // SAFETY: the CPU can run this kernel; the arrays are aligned and of equal length, and only `a` is written.
        unsafe { (self.code)(starts, bytes, passes.max(1), &mut vector) };
        vector.0.into_iter().fold(0, u64::wrapping_add)
    }
}
