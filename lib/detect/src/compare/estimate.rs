//! The difference between two sides on the log scale, and its error.

use roofwatch_model::stats;
use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::{catalogue::Scope, cause, conditions::Exposure};

/// Independent values from each side, taken on like hardware.
pub type Stratum = [Vec<f64>; 2];

/// A machine's values in a row are not independent, so each of this many stretches counts as one.
const STRETCHES: usize = 8;
/// With fewer degrees of freedom, the scatter is taken to be at least the usual one.
const LEAST_FREEDOM: usize = 4;
/// The chance that any of the intervals misses.
const RISK: f64 = 0.05;

pub struct Estimate {
    pub before: f64,
    pub shift: f64,
    error: f64,
    freedom: f64,
}

pub fn median(values: &[f64]) -> f64 {
    stats::median(&mut values.to_vec()).unwrap_or_default()
}

pub fn stretches(values: &[f64]) -> Vec<f64> {
    values.chunks(values.len().div_ceil(STRETCHES).max(1)).map(median).collect()
}

/// The deviation between single runs on one idle machine, rounded up. On a `guest` it covers the runs
/// in which the hypervisor has moved its CPUs, or put a neighbour on their siblings.
pub fn usual_scatter(metric: &str, scope: Scope, guest: bool) -> f64 {
    let many_cores = scope.place().is_some();
    match Exposure::of(metric, false) {
        Exposure::None | Exposure::Demand => 0.04,
        _ if metric == cause::JITTER => 1.0,
        _ if guest && metric == "latency.core_to_core" => 0.33,
        Exposure::Shared if guest && many_cores => 0.17,
        _ if metric.contains(".l3.") || metric == "latency.core_to_core" => 0.1,
        _ if guest && (many_cores || metric.contains(".l2.")) => 0.08,
        Exposure::Shared if guest => 0.07,
        Exposure::Shared => 0.05,
        _ => 0.04,
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

impl Estimate {
    /// Least squares with one level for each stratum. No side of a stratum may be empty.
    pub fn new(usual_scatter: f64, strata: Vec<Stratum>) -> Self {
        let (mut weights, mut before, mut shift, mut squares, mut freedom) = (0.0, 0.0, 0.0, 0.0, 0);
        for sides @ [old, new] in &strata {
            let weight = 1.0 / (1.0 / old.len() as f64 + 1.0 / new.len() as f64);
            weights += weight;
            before += weight * mean(old);
            shift += weight * (mean(new) - mean(old));
            for side in sides {
                let centre = mean(side);
                squares += side.iter().map(|value| (value - centre).powi(2)).sum::<f64>();
                freedom += side.len() - 1;
            }
        }
        let seen = (squares / freedom.max(1) as f64).sqrt();
        let (scatter, freedom) = match freedom {
            // A few runs in a row agree better than runs at different times do.
            LEAST_FREEDOM.. => (seen.max(usual_scatter * (2.0 / freedom as f64).max(0.1)), freedom as f64),
            _ => (seen.max(usual_scatter), f64::INFINITY),
        };
        Self { before: before / weights, shift: shift / weights, error: scatter / weights.sqrt(), freedom }
    }

    /// Half the width of an interval that is one of `tests`, by Bonferroni's bound.
    pub fn margin(&self, tests: usize) -> f64 {
        let quantile = 1.0 - RISK / 2.0 / tests.max(1) as f64;
        let distribution = StudentsT::new(0.0, 1.0, self.freedom.min(1e4));
        self.error * distribution.map_or(f64::INFINITY, |t| t.inverse_cdf(quantile))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_the_t_test_worked_by_hand() {
        // Each side has a variance of 1, so the error is sqrt(2/3); t is 2.776 at 4 degrees of freedom.
        let estimate = Estimate::new(0.04, vec![[vec![1.0, 2.0, 3.0], vec![4.0, 5.0, 6.0]]]);
        assert_eq!((estimate.before, estimate.shift), (2.0, 3.0));
        assert!((estimate.margin(1) - 2.776 * (2.0f64 / 3.0).sqrt()).abs() < 1e-3);
    }

    #[test]
    fn single_runs_get_the_usual_scatter() {
        let margin = Estimate::new(0.04, vec![[vec![1.0], vec![1.0]]]).margin(1);
        assert!((margin - 1.96 * 0.04 * 2.0f64.sqrt()).abs() < 1e-3);
    }
}
