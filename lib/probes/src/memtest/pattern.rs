//! The patterns of the memory test, in the order of the passes.

use crate::kernels::{BLOCK_WORDS, Block};

/// Passes in one full set.
pub const PASSES: usize = 12;

/// The word at an address is `words[position in its block] ^ key(address of the block)`.
pub struct Pattern {
    pub name: &'static str,
    pub words: Block,
    /// Whether the sweep that writes this pattern goes from high addresses to low ones.
    pub descends: bool,
    multiplier: u64,
    scrambled_bits: u64,
}

impl Pattern {
    /// Each pattern is followed by its inverse, so that every bit has held both values after two passes.
    /// Later sets shift the walking bits and draw new random words.
    pub fn of_pass(pass: usize) -> Self {
        let set = pass / PASSES;
        let mut random = fastrand::Rng::with_seed(pass as u64 / 2);
        let plain = |name, word: &dyn Fn(usize) -> u64| Self {
            name,
            words: std::array::from_fn(word),
            descends: false,
            multiplier: 0,
            scrambled_bits: 0,
        };
        let inverse = pass % 2 == 1;
        let mut pattern = match pass % PASSES / 2 {
            0 => Self { multiplier: 1, ..plain("own address", &|word| 8 * word as u64) },
            1 => plain("solid", &|_| 0),
            2 => plain("checkerboard", &|word| 0x5555_5555_5555_5555 << (word % 2)),
            3 => plain("walking bits", &|word| 1 << ((word + set) % BLOCK_WORDS)),
            4 => {
                let word = random.u64(..);
                Self { descends: inverse, ..plain("moving inversions", &|_| word) }
            }
            _ => Self {
                words: std::array::from_fn(|_| random.u64(..)),
                multiplier: random.u64(..) | 1,
                scrambled_bits: u64::MAX,
                ..plain("random", &|_| 0)
            },
        };
        if inverse {
            pattern.words = pattern.words.map(|word| !word);
        }
        pattern
    }

    #[inline(always)]
    pub fn key(&self, block_address: u64) -> u64 {
        let product = block_address.wrapping_mul(self.multiplier);
        product ^ (product >> 32 & self.scrambled_bits)
    }
}
