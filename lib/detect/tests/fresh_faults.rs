//! Fresh faults in real cloud noise. `ROOFWATCH_NOISE` names a folder with `self.csv`, `fleet.csv`
//! and their `*.labels.csv`. The labelled faults are taken out again, and new ones put in.

use std::{collections::BTreeMap, fs, path::PathBuf};

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use roofwatch_detect::{Row, SeriesTable, Settings};
use roofwatch_model::{metric, stats};

const SETS: u64 = 40;
/// A later alert is a miss and a false alert.
const LATEST_HIT: usize = 30;
const DRIFT_POINTS: f64 = 60.0;

#[derive(Clone)]
struct Series {
    host: String,
    class: String,
    metric: String,
    times: Vec<Timestamp>,
    values: Vec<f64>,
    /// The point at which a fault that must alert begins.
    onset: Option<usize>,
}

impl Series {
    /// Makes each point worse by the share that `size` gives for it. A `power` of -1 undoes that.
    fn worsen(&mut self, power: i32, size: impl Fn(usize) -> f64) {
        let sign = if metric::lower_is_better(&self.metric) { 1.0 } else { -1.0 };
        self.values
            .iter_mut()
            .enumerate()
            .for_each(|(at, value)| *value *= (1.0 + sign * size(at)).powi(power));
    }

    fn level(&self) -> f64 {
        stats::median(&mut self.values.clone()).unwrap()
    }

    fn noise(&self) -> f64 {
        let level = self.level();
        1.4826
            * stats::median(&mut self.values.iter().map(|v| (v / level - 1.0).abs()).collect::<Vec<_>>())
                .unwrap()
    }
}

fn shape(kind: &str, onset: usize, size: f64) -> impl Fn(usize) -> f64 {
    move |at| match (kind, at.checked_sub(onset)) {
        (_, None) | ("blip", Some(2..)) => 0.0,
        ("drift", Some(age)) => size * ((age + 1) as f64 / DRIFT_POINTS).min(1.0),
        ("improvement", _) => -size,
        _ => size,
    }
}

fn clean_noise(set: &str) -> Vec<Series> {
    let folder =
        PathBuf::from(std::env::var_os("ROOFWATCH_NOISE").expect("ROOFWATCH_NOISE names the data's folder"));
    let rows = |name: String| -> Vec<Vec<String>> {
        let text = fs::read_to_string(folder.join(name)).unwrap();
        text.lines().skip(1).map(|line| line.split(',').map(str::to_owned).collect()).collect()
    };
    let mut all: BTreeMap<String, Series> = BTreeMap::new();
    for row in rows(format!("{set}.csv")) {
        let [time, host, class, metric, value] = row.try_into().unwrap();
        let new =
            Series { host: host.clone(), class, metric, times: Vec::new(), values: Vec::new(), onset: None };
        let series = all.entry(host).or_insert(new);
        series.times.push(time.parse().unwrap());
        series.values.push(value.parse().unwrap());
    }
    for label in rows(format!("{set}.labels.csv")) {
        let series = all.get_mut(&label[0]).unwrap();
        let onset = series.times.binary_search(&label[3].parse().unwrap()).unwrap();
        if label[2] == "blip" {
            series.values.copy_within(onset - 2..onset, onset);
        } else {
            series.worsen(-1, shape(&label[2], onset, label[4].parse().unwrap()));
        }
    }
    all.into_values().collect()
}

/// Other points open and end each series, and half of them run backwards.
fn rearranged(noise: &[Series], rng: &mut Rng) -> Vec<Series> {
    let mut all = noise.to_vec();
    for series in &mut all {
        let start = rng.usize(..series.values.len());
        series.values.rotate_left(start);
        if rng.bool() {
            series.values.reverse();
        }
    }
    rng.shuffle(&mut all);
    all
}

fn like_self(noise: &[Series], rng: &mut Rng) -> Vec<Series> {
    let mut all = rearranged(noise, rng);
    let repeat =
        |kind, sizes: &'static [f64], count| sizes.iter().cycle().take(count).map(move |size| (kind, *size));
    let faults = repeat("step", &[0.03, 0.05, 0.1, 0.2, 0.5], 65).chain(repeat("drift", &[0.1, 0.2], 13));
    let harmless = repeat("blip", &[0.1, 0.2, 0.5], 30).chain(repeat("improvement", &[0.05, 0.1, 0.2], 20));
    for (used, (kind, size)) in faults.chain(harmless).enumerate() {
        let is_fault = ["step", "drift"].contains(&kind);
        // A drift averages a quarter of its size over the points in which it must be found.
        let shown = if kind == "drift" { size / 4.0 } else { size };
        let quiet_enough = (used..all.len()).find(|&at| !is_fault || shown >= 1.5 * all[at].noise()).unwrap();
        all.swap(used, quiet_enough);
        let onset = rng.usize(60..220);
        all[used].worsen(1, shape(kind, onset, size));
        all[used].onset = is_fault.then_some(onset);
    }
    all
}

fn like_fleet(noise: &[Series], rng: &mut Rng) -> Vec<Series> {
    let mut cohorts: BTreeMap<(String, String), Vec<Series>> = BTreeMap::new();
    for mut series in rearranged(noise, rng) {
        let shift = SignedDuration::from_secs(rng.i64(-1800..1800));
        series.times.iter_mut().for_each(|time| *time += shift);
        cohorts.entry((series.class.clone(), series.metric.clone())).or_default().push(series);
    }
    let mut cohorts: Vec<Vec<Series>> = cohorts.into_values().collect();
    rng.shuffle(&mut cohorts);
    let mut rollouts = 5;
    for cohort in &mut cohorts {
        let median =
            |of: fn(&Series) -> f64| stats::median(&mut cohort.iter().map(of).collect::<Vec<_>>()).unwrap();
        let (level, noise) = (median(Series::level), median(Series::noise));
        let (slow, others) = cohort.split_at_mut(3);
        for (series, size) in slow.iter_mut().zip([0.05, 0.1, 0.2]) {
            let to_level = level / series.level();
            series.values.iter_mut().for_each(|value| *value *= to_level);
            series.worsen(1, |_| size);
            series.onset = Some(0);
        }
        let size = [0.02, 0.025, 0.03][rng.usize(..3)];
        if rollouts > 0 && size >= noise {
            rollouts -= 1;
            let (start, reached) = (rng.usize(55..70), others.len() * rng.usize(50..=90) / 100);
            for series in &mut others[..reached] {
                let onset = start + rng.usize(..8);
                series.worsen(1, shape("rollout", onset, size));
                series.onset = Some(onset);
            }
        }
    }
    cohorts.concat()
}

/// Misses, false alerts, and the median delay in points.
fn score(all: &[Series]) -> [f64; 3] {
    let mut table = SeriesTable::default();
    for Series { host, class, metric, times, values, .. } in all {
        times
            .iter()
            .zip(values)
            .for_each(|(&time, &value)| assert!(table.push(Row { time, host, class, metric, value })));
    }
    let mut fired: BTreeMap<String, Vec<Timestamp>> = BTreeMap::new();
    for member in table.replay(Settings::default()).into_iter().flat_map(|alert| alert.members) {
        fired.entry(member.host).or_default().push(member.joined);
    }
    let (mut delays, mut misses, mut alerts) = (Vec::new(), 0, 0);
    for series in all {
        let times = fired.remove(&series.host).unwrap_or_default();
        let delay = |time| series.times.binary_search(time).unwrap().checked_sub(series.onset?);
        let hit = times.iter().filter_map(delay).filter(|&delay| delay <= LATEST_HIT).min();
        delays.extend(hit.map(|delay| delay as f64));
        misses += usize::from(series.onset.is_some() && hit.is_none());
        alerts += times.len();
    }
    [misses as f64, (alerts - delays.len()) as f64, stats::median(&mut delays).unwrap()]
}

/// The mean errors and delay over many fresh sets.
fn backtest(set: &str, inject: fn(&[Series], &mut Rng) -> Vec<Series>) -> (f64, f64) {
    let noise = clean_noise(set);
    let first: u64 = std::env::var("ROOFWATCH_SEED").map_or(0, |seed| seed.parse().unwrap());
    let scores: Vec<[f64; 3]> =
        (first..first + SETS).map(|seed| score(&inject(&noise, &mut Rng::with_seed(seed)))).collect();
    let [misses, wrong, delay] =
        [0, 1, 2].map(|at| scores.iter().map(|score| score[at]).sum::<f64>() / SETS as f64);
    println!(
        "{set}: {:.1} errors ({misses:.1} misses, {wrong:.1} false), median delay {delay:.1}",
        misses + wrong
    );
    (misses + wrong, delay)
}

#[test]
#[ignore = "needs the noise data"]
fn steps_and_drifts_of_single_hosts() {
    let (errors, delay) = backtest("self", like_self);
    assert!(errors <= 5.0 && delay <= 6.0);
}

#[test]
#[ignore = "needs the noise data"]
fn slow_hosts_and_small_rollouts() {
    let (errors, delay) = backtest("fleet", like_fleet);
    assert!(errors <= 11.0 && delay <= 10.0);
}
