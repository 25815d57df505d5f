//! A machine's online CPUs, caches and memory nodes.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::CpuSet;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    /// Online CPUs in rising order.
    pub cpus: Vec<Cpu>,
    /// One entry for each instance of a cache.
    pub caches: Vec<Cache>,
    /// Online nodes, with or without CPUs and memory.
    pub nodes: Vec<Node>,
    /// The online CPUs that this process may run on.
    pub allowed: CpuSet,
    /// Isolated and `nohz_full` CPUs, which the operator keeps free of interruptions.
    pub isolated: CpuSet,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub id: u32,
    pub package: u32,
    /// The online threads of this CPU's core, itself included.
    pub siblings: CpuSet,
    pub node: Option<u32>,
    /// 0 is the fastest kind.
    pub kind: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheType {
    Data,
    Instruction,
    Unified,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cache {
    pub level: u8,
    pub holds: CacheType,
    pub size_bytes: Option<u64>,
    pub cpus: CpuSet,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: u32,
    pub cpus: CpuSet,
    pub memory_bytes: Option<u64>,
    /// Whether this process may take memory from it.
    pub memory_allowed: bool,
    /// The size of the cache in front of this node's memory, such as DRAM before persistent memory.
    pub memory_side_cache_bytes: Option<u64>,
}

impl Topology {
    pub fn cpu(&self, id: u32) -> Option<&Cpu> {
        self.cpus.binary_search_by_key(&id, |cpu| cpu.id).ok().map(|index| &self.cpus[index])
    }

    pub fn online(&self) -> CpuSet {
        self.cpus_where(|_| true)
    }

    pub fn cpus_where(&self, wanted: impl Fn(&Cpu) -> bool) -> CpuSet {
        self.cpus.iter().filter(|cpu| wanted(cpu)).map(|cpu| cpu.id).collect()
    }

    /// The CPUs that probes may run on.
    pub fn probed(&self) -> CpuSet {
        self.allowed.without(&self.isolated)
    }

    /// The lowest of `cpus` on each physical core.
    pub fn one_per_core(&self, cpus: &CpuSet) -> CpuSet {
        self.cpus_where(|cpu| cpu.siblings.and(cpus).first() == Some(cpu.id))
    }

    pub fn cores(&self) -> usize {
        self.distinct(|cpu| &cpu.siblings)
    }

    pub fn packages(&self) -> usize {
        self.distinct(|cpu| cpu.package)
    }

    pub fn core_kinds(&self) -> usize {
        self.distinct(|cpu| cpu.kind)
    }

    fn distinct<'a, T: Ord>(&'a self, key: impl Fn(&'a Cpu) -> T) -> usize {
        self.cpus.iter().map(key).collect::<BTreeSet<_>>().len()
    }

    /// The cache at `level` that holds the data of `cpu`.
    pub fn data_cache(&self, cpu: u32, level: u8) -> Option<&Cache> {
        let serves = |cache: &&Cache| cache.holds != CacheType::Instruction && cache.cpus.contains(cpu);
        self.caches.iter().filter(|cache| cache.level == level).find(serves)
    }
}
