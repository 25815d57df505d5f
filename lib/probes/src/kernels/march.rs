//! The memory test's inner loop: verify one pattern and write the next in a single visit.

use super::Isa;

pub const BLOCK_WORDS: usize = 64;
pub type Block = [u64; BLOCK_WORDS];

/// A block that did not hold its pattern. It has not been overwritten.
pub struct Wrong {
    pub block: usize,
    pub actual: Block,
}

/// Visits the blocks that `order` names, up to the first wrong one. A pattern is a block of words and a
/// key, made from a block's address, that is XORed onto each of them.
pub fn march<K: Fn(u64) -> u64>(
    isa: Isa,
    blocks: &mut [Block],
    order: &mut impl Iterator<Item = usize>,
    verify: Option<(&Block, K)>,
    write: Option<(&Block, K)>,
) -> Option<Box<Wrong>> {
    isa.vectorised(
        #[inline(always)]
        || {
            for index in order {
                let block = &mut blocks[index];
                let address = block.as_ptr().addr() as u64;
                if let Some((words, key)) = &verify {
                    let (actual, key) = (*block, key(address));
                    if actual
                        .iter()
                        .zip(*words)
                        .fold(0, |wrong, (actual, word)| wrong | (actual ^ word ^ key))
                        != 0
                    {
                        return Some(Box::new(Wrong { block: index, actual }));
                    }
                }
                if let Some((words, key)) = &write {
                    let key = key(address);
                    block.iter_mut().zip(*words).for_each(|(cell, word)| *cell = word ^ key);
                }
            }
            None
        },
    )
}
