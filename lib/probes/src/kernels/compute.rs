//! Arithmetic loops over registers. Register 0 holds `a`, register 1 holds `b`, and each step
//! adds `a × b` or `a` to an accumulator, so the right result is known exactly.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Element {
    F64,
    F32,
    /// Four products summed into each 32-bit integer.
    I8,
    /// Two products summed into each f32.
    Bf16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ceiling {
    Peak,
    Fma,
    Simd,
    Scalar,
    Serial,
    Dot,
}

pub type Arithmetic = (Element, Ceiling);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    /// Adds `a × b`.
    P,
    /// Adds `a`.
    S,
}

/// The vector registers as a kernel finds and leaves them.
#[repr(align(64))]
pub struct Registers([[u64; 8]; 32]);

/// Only [`super::Isa`] hands these out, and only those that the CPU can run.
#[derive(Clone, Copy)]
pub struct ComputeKernel {
    pub(super) element: Element,
    /// Bytes of each register that take part.
    pub(super) width: usize,
    pub(super) steps: &'static [(Step, usize)],
    pub(super) code: unsafe fn(*mut Registers, u64),
}

/// How often the steps are repeated inside the loop; `compute_kernel!` has the same number.
const UNROLL: u64 = 4;

/// Builds a kernel from an instruction template for each kind of step, with `\r` for the accumulator.
macro_rules! compute_kernel {
    ($frame:ident, $element:ident, $width:expr, $product:expr, $sum:expr, [$($step:ident $register:literal)*]) => {{
        unsafe fn code(registers: *mut $crate::kernels::Registers, rounds: u64) {
            // SAFETY: the caller has checked the CPU; the code touches `registers` and clobbered registers only.
            unsafe {
                vector_asm!(
                    $frame!(load), ".p2align 6", "2:",
                    compute_kernel!(@unrolled concat!(
                        $(".irp r,", $register, "\n", compute_kernel!(@$step $product, $sum), "\n.endr\n",)*)),
                    $frame!(repeat), $frame!(store),
                    registers = in(reg) registers, rounds = inout(reg) rounds => _,
                )
            }
        }
        $crate::kernels::ComputeKernel {
            element: $crate::kernels::Element::$element,
            width: $width,
            steps: &[$(($crate::kernels::compute::Step::$step, $register)),*],
            code,
        }
    }};
    // An outer `.rept` would eat the `\()` that ends a register's name.
    (@unrolled $steps:expr) => { concat!($steps, $steps, $steps, $steps) };
    (@P $product:expr, $sum:expr) => { $product };
    (@S $product:expr, $sum:expr) => { $sum };
}

impl Element {
    fn accumulator_bytes(self) -> usize {
        if self == Self::F64 { 8 } else { 4 }
    }

    fn products_per_accumulator(self) -> usize {
        match self {
            Self::F64 | Self::F32 => 1,
            Self::Bf16 => 2,
            Self::I8 => 4,
        }
    }

    /// `a` and `b`, with as many set bits as exact sums leave room for.
    fn factors(self) -> [f64; 2] {
        match self {
            Self::F64 => [1021.375, 509.625],
            Self::F32 | Self::Bf16 => [3.0, 1.0],
            Self::I8 => [13.0, 11.0],
        }
    }

    fn factor_word(self, value: f64) -> u64 {
        match self {
            Self::F64 | Self::F32 => self.accumulator_word(value),
            Self::Bf16 => u64::from((value as f32).to_bits() >> 16) * 0x0001_0001_0001_0001,
            Self::I8 => value as u64 * 0x0101_0101_0101_0101,
        }
    }

    fn accumulator_word(self, value: f64) -> u64 {
        match self {
            Self::F64 => value.to_bits(),
            Self::F32 | Self::Bf16 => u64::from((value as f32).to_bits()) * 0x1_0000_0001,
            Self::I8 => value as u64 * 0x1_0000_0001,
        }
    }
}

impl ComputeKernel {
    /// Keeps every f32 accumulator below 2^24, where it is still exact.
    pub const MOST_ROUNDS: u64 = 1 << 19;

    pub fn operations_per_round(&self) -> f64 {
        let per_lane = |&(step, _): &(Step, usize)| match step {
            Step::P => 2 * self.element.products_per_accumulator(),
            Step::S => 1,
        };
        let lanes = self.width / self.element.accumulator_bytes();
        (self.steps.iter().map(per_lane).sum::<usize>() * lanes) as f64 * UNROLL as f64
    }

    /// Each accumulator starts from its own number.
    pub fn start(&self) -> Registers {
        let factors = self.element.factors();
        Registers(std::array::from_fn(|register| match factors.get(register) {
            Some(&factor) => [self.element.factor_word(factor); 8],
            None => [self.element.accumulator_word(register as f64); 8],
        }))
    }

    pub fn run(&self, registers: &mut Registers, rounds: u64) {
        // SAFETY: the CPU can run this kernel, and the count is not zero.
        unsafe { (self.code)(registers, rounds.max(1)) }
    }

    /// Checks every lane of every accumulator after `rounds` from the start.
    pub fn check(&self, registers: &Registers, rounds: u64) -> Result<(), String> {
        let [a, b] = self.element.factors();
        let product = a * b * self.element.products_per_accumulator() as f64;
        let used_bits = u64::MAX >> (64 - 8 * self.width.min(8));
        for &(step, register) in self.steps {
            let gain = if step == Step::P { product } else { a };
            let expected = self.element.accumulator_word(register as f64 + gain * (rounds * UNROLL) as f64);
            let words = &registers.0[register][..self.width.div_ceil(8)];
            if let Some(actual) = words.iter().find(|&word| (word ^ expected) & used_bits != 0) {
                return Err(format!("register {register} holds {actual:#018x}, expected {expected:#018x}"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::Isa;

    fn every_kernel() -> Vec<ComputeKernel> {
        let kinds = crate::PROBES.iter().filter_map(|probe| match probe.kind {
            crate::Kind::Compute(arithmetic) => Some(arithmetic),
            _ => None,
        });
        kinds.flat_map(|kind| Isa::supported().into_iter().flat_map(move |isa| isa.compute(kind))).collect()
    }

    #[test]
    fn every_kernel_this_cpu_has_gives_the_known_answer() {
        let kernels = every_kernel();
        assert!(kernels.len() >= 8);
        for (kernel, rounds) in
            kernels.iter().flat_map(|k| [(k, 1), (k, 1001), (k, ComputeKernel::MOST_ROUNDS)])
        {
            let mut registers = kernel.start();
            kernel.run(&mut registers, rounds);
            assert_eq!(
                kernel.check(&registers, rounds),
                Ok(()),
                "{:?} at {} bytes",
                kernel.element,
                kernel.width
            );
        }
    }

    #[test]
    fn one_flipped_bit_or_one_skipped_round_is_a_wrong_answer() {
        for kernel in every_kernel() {
            let mut registers = kernel.start();
            kernel.run(&mut registers, 100);
            assert!(kernel.check(&registers, 101).is_err());
            registers.0[kernel.steps[0].1][kernel.width.div_ceil(8) - 1] ^= 1;
            assert!(kernel.check(&registers, 100).is_err());
        }
    }
}
