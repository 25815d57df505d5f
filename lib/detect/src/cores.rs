//! One bad core among good ones. All cores of a kind share a series, and each has one byte of its own.

use serde::{Deserialize, Serialize};

use crate::{scale::Moment, streak::Streak};

/// Offsets are multiples of this, down to a third of the other cores' speed.
const GRAIN: f32 = 0.005;
const UNSEEN: u8 = u8::MAX;
/// Cores of one kind differ by a few percent, so one that starts this far behind is faulty.
const BORN_SLOW: f32 = 0.15;
/// So many values in a row convict a core, or clear it.
const VERDICT_AFTER: u8 = 4;
/// When more cores than this are suspect, the fault is the host's.
const MOST_SUSPECTS: usize = 8;
/// CPUs with higher numbers are judged with no offset.
const MOST_CPUS: usize = 8192;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Cores {
    /// How far below the baseline each core is at its best. It only shrinks, so it hides no drop.
    offsets: Vec<u8>,
    suspects: Vec<Suspect>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Suspect {
    cpu: u32,
    pub onset: Moment,
    pub size: f32,
    pub streak: Streak,
    low: u8,
    good: u8,
    /// Good values from other cores since the last low one from any of them.
    contrast: u8,
    convicted: bool,
}

pub enum CoreStep {
    Good,
    Low,
    Down(Suspect),
    Mending,
    Recovered,
}

impl Cores {
    /// `limit` is the residual from which a value is low. Where `uniform`, no core may start slow.
    /// `now` is the time, and the interval between reports.
    pub fn add(
        &mut self,
        cpu: u32,
        residual: f32,
        limit: f32,
        uniform: bool,
        now: (Moment, Moment),
    ) -> CoreStep {
        let born_slow = if uniform { BORN_SLOW.max(limit) } else { f32::INFINITY };
        let size = residual - self.offset(cpu, residual, born_slow);
        let low = size >= limit;
        for other in self.suspects.iter_mut().filter(|suspect| suspect.cpu != cpu) {
            other.contrast = if size < other.size / 3.0 { other.contrast.saturating_add(1) } else { 0 };
        }
        let Some(index) = self.suspects.iter().position(|suspect| suspect.cpu == cpu) else {
            if low && self.suspects.iter().filter(|suspect| !suspect.convicted).count() < MOST_SUSPECTS {
                let first = Suspect {
                    cpu,
                    onset: now.0,
                    size,
                    streak: Streak::default(),
                    low: 1,
                    good: 0,
                    contrast: 0,
                    convicted: false,
                };
                self.suspects.push(first);
            }
            return if low { CoreStep::Low } else { CoreStep::Good };
        };
        let step = self.suspects[index].add(size, limit, now);
        if matches!(step, CoreStep::Good | CoreStep::Recovered) {
            self.suspects.remove(index);
        }
        step
    }

    fn offset(&mut self, cpu: u32, residual: f32, born_slow: f32) -> f32 {
        let index = cpu as usize;
        if index >= MOST_CPUS {
            return 0.0;
        }
        if self.offsets.len() <= index {
            self.offsets.reserve_exact((index + 1).next_multiple_of(32) - self.offsets.len());
            self.offsets.resize(index + 1, UNSEEN);
        }
        let (offset, seen) = (&mut self.offsets[index], grains(residual));
        if *offset == UNSEEN {
            *offset = if residual < born_slow { seen } else { 0 };
        } else if seen < *offset {
            *offset = offset.midpoint(seen);
        }
        f32::from(*offset) * GRAIN
    }

    pub fn accept(&mut self, cpu: u32) {
        for suspect in self.suspects.extract_if(.., |suspect| suspect.cpu == cpu) {
            if let Some(offset) = self.offsets.get_mut(cpu as usize) {
                *offset = offset.saturating_add(grains(suspect.size)).min(UNSEEN - 1);
            }
        }
    }

    /// Whether this core's slowness was accepted or is its nature, so that it says nothing about the host.
    pub fn is_outlier(&self, cpu: u32, limit: f32) -> bool {
        self.offsets
            .get(cpu as usize)
            .is_some_and(|&offset| offset != UNSEEN && offset >= grains(2.0 * limit))
    }

    /// Drops suspicions that a fault of the whole host has explained.
    pub fn acquit(&mut self) {
        self.suspects.retain(|suspect| suspect.convicted);
    }
}

fn grains(residual: f32) -> u8 {
    ((residual / GRAIN) as u8).min(UNSEEN - 1)
}

impl Suspect {
    fn add(&mut self, size: f32, limit: f32, (time, interval): (Moment, Moment)) -> CoreStep {
        if size >= if self.convicted { limit / 2.0 } else { limit } {
            (self.low, self.good, self.streak) =
                (self.low.saturating_add(1), 0, self.streak.longer(time, interval));
            self.size += (size - self.size) / f32::from(self.low.min(8));
            self.convicted |= self.low >= VERDICT_AFTER && self.contrast >= VERDICT_AFTER - 1;
            return if self.convicted { CoreStep::Down(self.clone()) } else { CoreStep::Low };
        }
        (self.good, self.streak) = (self.good + 1, Streak::default());
        match (self.convicted, self.good) {
            (false, _) => CoreStep::Good,
            (true, VERDICT_AFTER..) => CoreStep::Recovered,
            (true, _) => CoreStep::Mending,
        }
    }
}
