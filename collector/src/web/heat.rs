//! Cells coloured by how far a figure is from its reference, and histograms of many such distances.

use maud::{Markup, html};

use super::page::percent;

/// Closer than this is noise, and has no colour. At the other distance the colour is full.
const PLAIN: f64 = 0.015;
const FULL: f64 = 0.25;
const BINS: usize = 31;

fn colour(gain: f64) -> Option<String> {
    let depth = ((gain.abs() - PLAIN) / (FULL - PLAIN)).clamp(0.0, 1.0).sqrt();
    let (name, most) = if gain < 0.0 { ("slow", 85.0) } else { ("fast", 45.0) };
    (depth > 0.0)
        .then(|| format!("background:color-mix(in srgb,var(--{name}) {:.0}%,var(--cell))", most * depth))
}

pub fn cell(gain: Option<f64>, text: &str, hint: &str) -> Markup {
    let is_deep = gain.is_some_and(|gain| gain < -0.15);
    html! { td.heat.deep[is_deep].dim[gain.is_none_or(|gain| gain.abs() <= PLAIN)] style=[gain.and_then(colour)] title=(hint) { (text) } }
}

/// Slower is to the left. Heights are logarithmic, so that one odd host among thousands shows.
pub fn histogram(gains: &[f64]) -> Markup {
    let reach = gains.iter().map(|gain| gain.abs()).fold(0.03, f64::max).min(0.5);
    let centre = |bin: usize| (2.0 * bin as f64 / (BINS - 1) as f64 - 1.0) * reach;
    let mut counts = [0u32; BINS];
    for gain in gains {
        counts[(((gain / reach).clamp(-1.0, 1.0) + 1.0) / 2.0 * (BINS - 1) as f64).round() as usize] += 1;
    }
    let tallest = f64::from(counts.into_iter().max().unwrap_or(0)).ln_1p();
    html! {
        svg.histogram viewBox={"0 0 " (BINS * 4) " 40"} preserveAspectRatio="none" role="img" aria-label="distribution" {
            @for (bin, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
                @let height = 40.0 * f64::from(count).ln_1p() / tallest;
                rect.low[centre(bin) < -0.05] x=(bin * 4) y=(format!("{:.1}", 40.0 - height)) width="3.2" height=(format!("{height:.1}")) {
                    title { (count) " near " (percent(centre(bin))) }
                }
            }
        }
        div.range { span { (format!("−{:.0}%", 100.0 * reach)) } span { (format!("+{:.0}%", 100.0 * reach)) } }
    }
}
