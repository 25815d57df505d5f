//! Kernels, their timing, and the memory test.
