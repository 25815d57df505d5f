//! Order statistics. Each reorders its input, and has no answer for an empty one.

/// The value with the share `q` of the others below it, interpolated between neighbours.
pub fn quantile(values: &mut [f64], q: f64) -> Option<f64> {
    let rank = values.len().checked_sub(1)? as f64 * q;
    let (_, &mut low, above) = values.select_nth_unstable_by(rank as usize, f64::total_cmp);
    if rank.fract() == 0.0 {
        return Some(low);
    }
    let high = above.iter().copied().min_by(f64::total_cmp).unwrap_or(low);
    Some(low + (high - low) * rank.fract())
}

pub fn median(values: &mut [f64]) -> Option<f64> {
    quantile(values, 0.5)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(median(&mut [4.0, 1.0, 3.0, 2.0]), Some(2.5));
        assert_eq!(quantile(&mut [30.0, 10.0, 20.0], 1.0), Some(30.0));
        assert_eq!(median(&mut []), None);
    }
}
