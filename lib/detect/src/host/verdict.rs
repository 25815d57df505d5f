//! Whether a drop is listed, and whether it is proven enough to be told.

use roofwatch_model::alert::Severity;

use super::{Context, Host, Outcome, Point, Track, judge::Case};
use crate::{
    cause,
    conditions::{CONTENDED, Exposure},
    scale::{MINUTE, Moment, Sense},
    streak::{self, Proof, Streak},
    symptom::{Event, Source, Symptom},
};

/// On a guest, dips that no fact explains come and go for this long.
const GUEST_DIPS_LAST: Moment = 2 * MINUTE;
/// A guest's clock that wanders by this much follows the turbo, and so the other guests' load.
const TURBO_WANDER: f32 = 0.012;
/// A small drop counts towards a rollout's notification from this many wanders.
const ROLLOUT_WANDERS: f32 = 4.0;

/// A drop that one of the tests has found.
pub(super) struct Drop {
    pub source: Source,
    pub size: f32,
    /// It began between these times.
    pub before: Moment,
    pub onset: Moment,
    pub streak: Streak,
    pub wander: f32,
}

impl Host {
    /// A good value sets back the streaks of the other load bands too.
    pub(super) fn follow_streak(&mut self, case: &Case, context: &Context) {
        let Point { key, speed, .. } = case.point;
        let Track { series, streak, .. } = &mut self.tracks[case.index];
        let trails = !series.is_down() && self.symptoms.contains_key(&Source::Peer(key));
        let (level, wander) = match trails.then(|| context.norms.get(&key)).flatten() {
            Some(norm) => (norm.level - series.waived, norm.wander()),
            None => (series.baseline(), if case.explained { 0.0 } else { series.wander() }),
        };
        if streak::is_low(level - speed, wander, case.limits) {
            if !case.stands_in || case.explained {
                *streak = streak.longer(self.time, self.interval);
            }
            return;
        }
        *streak = streak.shorter();
        if key.band != CONTENDED && series.is_armed() && !self.down.is_empty() {
            for band in self.down.range(key.all_bands()).filter(|band| **band != key) {
                self.tracks[band].streak = self.tracks[band].streak.shorter();
            }
        }
    }

    /// In a series with many slow outliers, a streak shows a drop sooner than the score does.
    pub(super) fn pursue_streak(&mut self, case: &Case, outcome: &mut Outcome) {
        let Track { series, streak, .. } = &self.tracks[case.index];
        if streak.values() < 2 || self.interval == 0 || !series.is_armed() {
            return;
        }
        let size = series.shortfall(streak.values().into());
        if size >= case.limits.notify.max(case.allowance).max(0.75 * series.visible(0.0)) {
            let proof = self.proof(case, size, series.wander());
            if streak.lags(proof) && case.stream.sense != Sense::ShareLost {
                outcome
                    .wanted
                    .push((case.stream.metric.clone(), self.next_place(case.point.key, case.index)));
            }
        }
    }

    fn proof(&self, case: &Case, size: f32, wander: f32) -> Proof {
        let turbo = case.stream.exposure == Exposure::Turbo && wander >= TURBO_WANDER;
        let neighbourly = self.guest && (turbo || cause::is_shared_with_neighbours(&case.stream.metric));
        let proof = match case.explained && size >= case.limits.notify {
            true => Proof::EXPLAINED,
            false => Proof::unexplained(size, wander, case.limits, neighbourly),
        };
        if case.stream.sense == Sense::ShareLost { proof.of_a_total() } else { proof }
    }

    /// Makes a symptom of a drop, unless it is too young to list, and asks for the values that would prove it.
    pub(super) fn report(&self, case: &Case, drop: Drop, out: &mut Outcome) {
        let (Drop { source, size, before, onset, streak, wander }, limits) = (drop, case.limits);
        let (age, large, proof) = (self.time - onset, size >= limits.notify, self.proof(case, size, wander));
        let one_core = matches!(source, Source::Core(..));
        let measurable = case.stream.sense != Sense::ShareLost && (case.explained || !case.stands_in);
        if large && measurable && self.interval > 0 && streak.lags(proof) {
            let place = if one_core { case.point.place } else { self.next_place(case.point.key, case.index) };
            out.wanted.push((case.stream.metric.clone(), place));
        }
        let proven = large && streak.proves(proof);
        let young = age < GUEST_DIPS_LAST.min(limits.notify_after).max(proof.span / 4);
        // A peer's streak begins only once it is listed.
        let patchy = large && streak.is_short() && !matches!(source, Source::Peer(_));
        if self.guest && !proven && proof.span > 0 && (young || patchy) {
            return;
        }
        // A small drop is told only as part of a rollout, where the other hosts are its proof.
        let beyond_noise = size >= case.allowance.max(ROLLOUT_WANDERS * wander);
        let lasting = if large { proven } else { beyond_noise && age >= proof.span };
        let severity = match size {
            _ if !proven => Severity::Info,
            _ if size < limits.critical => Severity::Warning,
            _ => Severity::Critical,
        };
        let place = if one_core { Some(case.point.place) } else { case.point.key.scope.place() };
        let (metric, size) = (Some(case.stream.metric.clone()), Some(size));
        let symptom = Symptom { source, metric, place, size, onset, before, severity, lasting, detail: None };
        out.events.push(Event::Present(symptom));
    }
}
