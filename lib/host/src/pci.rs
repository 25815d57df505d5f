//! PCIe links, as width × transfer rate.

use serde::Serialize;

use crate::tree::Tree;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PcieLink {
    pub device: String,
    /// Such as `network` or `storage`.
    pub class: &'static str,
    pub lanes: u32,
    pub transfers_per_second: f64,
    /// Bytes per second each way, as the link is now. An idle link may have slowed down to save power.
    pub throughput: f64,
    /// The same at the device's widest and fastest.
    pub most_throughput: Option<f64>,
}

fn throughput(lanes: u32, transfers: f64) -> f64 {
    // The line codes of generations 1 and 2, of 3 to 5, and the flits of 6.
    let payload = match transfers {
        ..=5e9 => 8.0 / 10.0,
        ..=32e9 => 128.0 / 130.0,
        _ => 242.0 / 256.0,
    };
    f64::from(lanes) * transfers * payload / 8.0
}

/// One link for each card that moves data. Bridges, further functions and sleeping devices are left out.
pub fn pcie_links(root: &Tree) -> Vec<PcieLink> {
    let link = |(device, folder): (String, Tree)| {
        let class = match folder.text("class")?.get(..4)? {
            "0x01" => "storage",
            "0x02" => "network",
            "0x03" => "graphics",
            "0x12" => "accelerator",
            _ => return None,
        };
        // Reading the link would wake the device.
        let asleep = folder.text("power/runtime_status").is_some_and(|status| status == "suspended");
        if asleep || !device.ends_with(".0") || folder.has("physfn") {
            return None;
        }
        let state = |which: &str| {
            let giga: f64 = folder.text(&format!("{which}_link_speed"))?.split(' ').next()?.parse().ok()?;
            Some((folder.parse(&format!("{which}_link_width")).filter(|&lanes: &u32| lanes > 0)?, giga * 1e9))
        };
        let (lanes, transfers_per_second) = state("current")?;
        let most_throughput = state("max").map(|(lanes, transfers)| throughput(lanes, transfers));
        let throughput = throughput(lanes, transfers_per_second);
        Some(PcieLink { device, class, lanes, transfers_per_second, throughput, most_throughput })
    };
    root.at("sys/bus/pci/devices").entries().into_iter().filter_map(link).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_width_times_rate_less_its_line_code() {
        let (_folder, tree) = crate::tree::fixture(&[
            ("sys/bus/pci/devices/0000:41:00.0/class", "0x030200\n"),
            ("sys/bus/pci/devices/0000:41:00.0/current_link_speed", "2.5 GT/s PCIe\n"),
            ("sys/bus/pci/devices/0000:41:00.0/current_link_width", "8\n"),
            ("sys/bus/pci/devices/0000:41:00.0/max_link_speed", "16.0 GT/s PCIe\n"),
            ("sys/bus/pci/devices/0000:41:00.0/max_link_width", "16\n"),
            ("sys/bus/pci/devices/0000:00:01.0/class", "0x020000\n"),
            ("sys/bus/pci/devices/0000:00:01.0/current_link_speed", "Unknown\n"),
        ]);
        let [link] = &pcie_links(&tree)[..] else { panic!("one link expected") };
        assert_eq!((link.throughput, (link.most_throughput.unwrap() / 1e8).round()), (2e9, 315.0));
    }
}
