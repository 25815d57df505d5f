//! Sets of CPU numbers in the kernel's list format, such as `0-3,8`.

use std::{collections::BTreeSet, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// Eight times the kernel's own limit; it keeps a wrong range from filling memory.
const MOST_CPUS: u32 = 65_536;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CpuSet(BTreeSet<u32>);

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("{0:?} is not a list of CPUs below {MOST_CPUS}, such as 0-3,8")]
pub struct BadCpuList(String);

impl CpuSet {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, cpu: u32) -> bool {
        self.0.contains(&cpu)
    }

    pub fn first(&self) -> Option<u32> {
        self.0.first().copied()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = u32> + Clone + '_ {
        self.0.iter().copied()
    }

    pub fn and(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    pub fn or(&self, other: &Self) -> Self {
        Self(&self.0 | &other.0)
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl FromStr for CpuSet {
    type Err = BadCpuList;

    fn from_str(text: &str) -> Result<Self, BadCpuList> {
        let number = |part: &str| part.trim().parse().ok().filter(|&cpu: &u32| cpu < MOST_CPUS);
        let mut ranges = Vec::new();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            let (low, high) = part.split_once('-').unwrap_or((part, part));
            let range = number(low).zip(number(high)).filter(|(low, high)| low <= high);
            ranges.push(range.ok_or_else(|| BadCpuList(text.trim().to_owned()))?);
        }
        // Ranges that overlap are walked once, so a long list costs no more than its length.
        ranges.sort_unstable();
        let mut next = 0;
        let unseen = |(low, high): (u32, u32)| {
            let from = low.max(next);
            next = next.max(high + 1);
            from..=high
        };
        Ok(ranges.into_iter().flat_map(unseen).collect())
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<u32> = self.iter().collect();
        let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn reads_gaps_overlaps_and_high_numbers() {
        let set: CpuSet = "4096,0-2,1-3, 7\n".parse().unwrap();
        assert_eq!(set.iter().collect::<Vec<_>>(), [0, 1, 2, 3, 7, 4096]);
        assert_eq!(set.to_string(), "0-3,7,4096");
    }

    #[test]
    fn refuses_what_is_no_list() {
        for text in ["3-1", "a", "0-4000000000", "1-2-3"] {
            assert!(text.parse::<CpuSet>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn text_round_trips(cpus in prop::collection::vec(0..300u32, 0..200)) {
            let set: CpuSet = cpus.into_iter().collect();
            prop_assert_eq!(set.to_string().parse(), Ok(set));
        }
    }
}
