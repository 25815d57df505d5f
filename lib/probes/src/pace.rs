//! Gives the CPU away between slices, so that the host's own work never waits for long.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

/// Priority does not reach across cgroups, and there a waking server would wait for the next scheduler
/// tick. A sleep hands the CPU over at once.
const RUN_BETWEEN_NAPS: Duration = Duration::from_micros(80);
/// In a guest, setting the timer takes over 10 µs. A nap that has ended by then hands nothing over.
const NAP: Duration = Duration::from_micros(40);

static GENTLE: AtomicBool = AtomicBool::new(false);

thread_local! {
    static LAST_NAP: Cell<Instant> = Cell::new(Instant::now());
}

/// From now on, every probe in this process naps.
pub fn be_gentle() {
    GENTLE.store(true, Ordering::Relaxed);
}

/// Marks a point at which a nap disturbs no timing.
pub fn breathe() {
    if GENTLE.load(Ordering::Relaxed) && LAST_NAP.get().elapsed() >= RUN_BETWEEN_NAPS {
        nap();
    }
}

pub fn nap() {
    std::thread::sleep(NAP);
    LAST_NAP.set(Instant::now());
}

/// Hands `work` the items in pieces that take some tens of microseconds, with a breath after each.
pub fn in_pieces<T>(items: &mut [T], piece: usize, mut work: impl FnMut(&mut [T])) {
    for piece in items.chunks_mut(piece) {
        work(piece);
        breathe();
    }
}
