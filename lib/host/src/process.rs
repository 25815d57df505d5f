//! Whether a process is getting anywhere.

use std::time::Duration;

use crate::tree::Tree;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProcessState {
    pub cpu_time: Duration,
    /// Page faults so far. A process that waits for the swap still makes these.
    pub faults: u64,
    /// Every thread waits for something other than a CPU, and none is stopped.
    pub is_blocked: bool,
}

impl ProcessState {
    pub fn read(id: u32) -> Option<Self> {
        let process = Tree::live().at(&format!("proc/{id}"));
        // The fields from the state on; the name before them may hold any character.
        let fields = |folder: &Tree| {
            Some(folder.text("stat")?.rsplit_once(") ")?.1.split(' ').map(String::from).collect::<Vec<_>>())
        };
        let own = fields(&process)?;
        let sum = |indices: [usize; 2]| {
            indices.iter().map(|&index| own.get(index)?.parse::<u64>().ok()).sum::<Option<u64>>()
        };
        let waits = |(_, thread): &(String, Tree)| {
            fields(thread).is_some_and(|fields| fields[0] == "S" || fields[0] == "D")
        };
        Some(Self {
            cpu_time: Duration::from_secs(sum([11, 12])?) / roofwatch_sys::process::ticks_per_second() as u32,
            faults: sum([7, 9])?,
            is_blocked: process.at("task").entries().iter().all(waits),
        })
    }
}
