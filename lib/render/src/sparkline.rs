//! A series in one line of text.

use roofwatch_model::stats;

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The bars span at least this share of the greatest value, so that noise does not look like a fall.
const LEAST_RANGE: f64 = 0.1;

/// At most `width` bars, each for the median of its values.
pub fn sparkline(values: &[f64], width: usize) -> String {
    let parts = values.chunks(values.len().div_ceil(width).max(1));
    let medians: Vec<f64> = parts.filter_map(|part| stats::median(&mut part.to_vec())).collect();
    let most = medians.iter().copied().fold(0.0, f64::max);
    let least = medians.iter().copied().fold(most * (1.0 - LEAST_RANGE), f64::min);
    medians.iter().map(|value| BARS[((value - least) / (most - least) * 7.0).round() as usize % 8]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_shows_and_noise_does_not() {
        assert_eq!(sparkline(&[100.0, 100.2, 99.9, 100.1, 50.0, 50.0], 3), "██▁");
        assert_eq!(sparkline(&[100.0, 99.8, 100.1], 60), "███");
        assert_eq!(sparkline(&[0.0, 0.0], 60), "▁▁");
    }
}
