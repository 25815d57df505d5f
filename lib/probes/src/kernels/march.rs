//! The memory test's inner loop: verify one pattern and write the next in a single visit.

use super::{Isa, LINE, LINE_WORDS, arch::finish_writes};

pub const BLOCK_WORDS: usize = 64;
pub type Block = [u64; BLOCK_WORDS];

/// A block that did not hold its pattern. It has not been overwritten.
pub struct Wrong {
    pub block: usize,
    pub actual: Block,
}

/// Visits the blocks that `order` names, up to the first wrong one. A pattern is a block of words and a
/// key, made from a block's address, that is XORed onto each of them. What is written goes to DRAM and stays in no cache.
/// `order` names no block twice.
pub fn march<K: Fn(u64) -> u64>(
    isa: Isa,
    blocks: &mut [Block],
    order: &mut impl Iterator<Item = usize>,
    verify: Option<(&Block, K)>,
    write: Option<(&Block, K)>,
) -> Option<Box<Wrong>> {
    assert!(write.is_none() || blocks.as_ptr().addr().is_multiple_of(LINE));
    let wrong = isa.vectorised(
        #[inline(always)]
        |isa| {
            for index in order {
                let block = &mut blocks[index];
                let address = block.as_ptr().addr() as u64;
                if let Some((words, key)) = &verify {
                    let key = key(address);
                    // A branch for each line keeps the loads in order. Reordered, they halve the prefetcher's rate.
                    for line in 0..BLOCK_WORDS / LINE_WORDS {
                        let [seen, words] = [&*block, words].map(|all| all.as_chunks::<LINE_WORDS>().0[line]);
                        if seen.iter().zip(words).fold(0, |wrong, (seen, word)| wrong | (seen ^ word ^ key))
                            != 0
                        {
                            let mut actual = *block;
                            actual.as_chunks_mut().0[line] = seen;
                            return Some(Box::new(Wrong { block: index, actual }));
                        }
                    }
                }
                if let Some((words, key)) = &write {
                    let key = key(address);
                    for (line, words) in
                        block.as_chunks_mut().0.iter_mut().zip(words.as_chunks::<LINE_WORDS>().0)
                    {
                        let mut keyed = *words;
                        keyed.iter_mut().for_each(|word| *word ^= key);
                        // SAFETY: the blocks are aligned, and each is left alone until the fence below.
                        unsafe { isa.write_to_dram(line, keyed) };
                    }
                }
            }
            None
        },
    );
    if write.is_some() {
        finish_writes(blocks.as_flattened());
    }
    wrong
}
