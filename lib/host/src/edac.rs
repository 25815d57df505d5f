//! Memory errors that the memory controllers have counted.

use crate::tree::Tree;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Edac {
    pub corrected: u64,
    pub uncorrected: u64,
    pub dimms: Vec<EdacDimm>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EdacDimm {
    pub label: String,
    pub errors: u64,
}

impl Edac {
    /// Nothing where no driver watches the memory, as in a virtual machine.
    pub fn read(root: &Tree) -> Option<Self> {
        let controllers = root.at("sys/devices/system/edac/mc").numbered("mc");
        let count = |folder: &Tree, file: &str| folder.parse::<u64>(file).unwrap_or(0);
        let mut edac = Self::default();
        for (number, controller) in &controllers {
            // These include the errors that could not be placed on a DIMM.
            edac.corrected += count(controller, "ce_count");
            edac.uncorrected += count(controller, "ue_count");
            for (slot, dimm) in [controller.numbered("dimm"), controller.numbered("rank")].concat() {
                let label = dimm.text("dimm_label").filter(|label| !label.is_empty());
                edac.dimms.push(EdacDimm {
                    label: label.unwrap_or_else(|| format!("mc{number} slot {slot}")),
                    errors: count(&dimm, "dimm_ce_count") + count(&dimm, "dimm_ue_count"),
                });
            }
        }
        (!controllers.is_empty()).then_some(edac)
    }

    /// The labels of the DIMMs that have more errors than they had in `before`.
    pub fn dimms_worse_than(&self, before: &Self) -> Vec<&str> {
        let had = |index: usize| before.dimms.get(index).map_or(0, |dimm| dimm.errors);
        let worse = self.dimms.iter().enumerate().filter(|(index, dimm)| dimm.errors > had(*index));
        worse.map(|(_, dimm)| dimm.label.as_str()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_without_a_dimm_counts_once() {
        let root = tempfile::tempdir().unwrap();
        let controller = root.path().join("sys/devices/system/edac/mc/mc0");
        std::fs::create_dir_all(controller.join("dimm3")).unwrap();
        for (file, text) in [("ce_count", "5"), ("ce_noinfo_count", "2"), ("dimm3/dimm_ce_count", "3")] {
            std::fs::write(controller.join(file), text).unwrap();
        }
        let edac = Edac::read(&Tree::new(root.path())).unwrap();
        assert_eq!((edac.corrected, edac.uncorrected), (5, 0));
        assert_eq!(edac.dimms_worse_than(&Edac::default()), ["mc0 slot 3"]);
    }
}
