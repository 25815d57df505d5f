//! Recordings of real machines, from the folder that ROOFWATCH_MACHINES names.

mod common;

use std::{fs, path::PathBuf, process::Command, time::Duration};

use common::{roofwatch, succeeds};
use roofwatch_host::Tree;
use roofwatch_model::{Place, Topology};
use roofwatch_probes::{Effort, PROBES, Planner, Probe, Task};
use serde_json::Value;
use tempfile::TempDir;

fn folder() -> PathBuf {
    std::env::var_os("ROOFWATCH_MACHINES").expect("ROOFWATCH_MACHINES names the recordings").into()
}

fn names() -> Vec<String> {
    let files = fs::read_dir(folder()).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> = files.filter_map(|file| Some(file.strip_suffix(".tar.gz")?.to_owned())).collect();
    assert!(names.len() >= 12, "{names:?}");
    names
}

fn unpack(name: &str) -> TempDir {
    let root = TempDir::new().unwrap();
    succeeds(Command::new("tar").arg("xf").arg(folder().join(format!("{name}.tar.gz"))).current_dir(&root));
    root
}

fn topology(root: &TempDir) -> Topology {
    roofwatch_host::topology(&Tree::new(root.path())).unwrap()
}

fn survey(planner: &Planner) -> Vec<Task> {
    let cores = planner.one_of_each_kind(&planner.topology.probed().iter().collect::<Vec<_>>());
    planner.survey(PROBES, &cores).into_iter().flatten().collect()
}

fn places(tasks: &[Task], metric: &str) -> Vec<Place> {
    tasks.iter().filter(|task| task.metric == metric).map(|task| task.place).collect()
}

#[test]
#[ignore = "needs the recordings"]
fn topology_agrees_with_every_recording() {
    for name in names() {
        let root = unpack(&name);
        let found = succeeds(roofwatch(&["topology", "--json", "--root"]).arg(root.path()));
        let expected = fs::read_to_string(folder().join(format!("{name}.expected.json"))).unwrap();
        let [found, expected] = [found, expected].map(|json| serde_json::from_str::<Value>(&json).unwrap());
        assert_eq!(found, expected, "{name}");
    }
}

#[test]
#[ignore = "needs the recordings"]
fn every_plan_stays_on_allowed_cpus_and_inside_the_caches() {
    for name in names() {
        let planner = Planner::new(topology(&unpack(&name)), Effort::Thorough);
        let (topology, tasks) = (&planner.topology, survey(&planner));
        assert_eq!(places(&tasks, "clock.core").len(), topology.core_kinds(), "{name}");
        assert!(places(&tasks, "bandwidth.dram.read").contains(&Place::Host), "{name}");
        assert!(tasks.iter().map(Task::planned_time).sum::<Duration>() < Duration::from_secs(10), "{name}");
        for task in &tasks {
            assert!(
                !task.threads.is_empty() && task.cpus().without(&topology.allowed).is_empty(),
                "{task:?}"
            );
            let (cpu, bytes) = task.threads[0];
            let own_node = topology.cpu(cpu).unwrap().node;
            assert!(task.node.is_none_or(|node| Some(node) != own_node), "{name}: {task:?}");
            let Some(roofwatch_probes::Level::Cache(level)) = Probe::named(&task.metric).unwrap().level()
            else {
                continue;
            };
            let size = |level: u8| topology.data_cache(cpu, level).and_then(|cache| cache.size_bytes);
            if matches!(task.place, Place::Core(_)) {
                let (inner, outer) = (size(level - 1).unwrap_or(0), size(level).unwrap());
                assert!(inner < bytes as u64 && (bytes as u64) < outer, "{name}: {task:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs the recordings"]
fn only_nodes_with_allowed_cpus_get_a_bandwidth() {
    for (name, nodes) in [
        ("amd-magnycours-sparse-nodes", vec![0, 1, 2, 33, 34, 45, 72, 73]),
        ("amd-magnycours-cgroup2", vec![0, 1]),
        ("intel-raptorlake-hybrid", vec![]),
    ] {
        let planner = Planner::new(topology(&unpack(name)), Effort::Light);
        let mut found = places(&survey(&planner), "bandwidth.dram.read");
        found.retain(|place| matches!(place, Place::Node(_)));
        assert_eq!(found, nodes.into_iter().map(Place::Node).collect::<Vec<_>>(), "{name}");
    }
}

#[test]
#[ignore = "needs the recordings"]
fn caches_without_a_size_are_swept_for() {
    let root = unpack("arm-kunpeng920-2s");
    succeeds(Command::new("find").arg(root.path()).args(["-path", "*/cache/*", "-name", "size", "-delete"]));
    let mut planner = Planner::new(topology(&root), Effort::Light);
    assert_eq!(planner.cpu_to_sweep(), Some(0));
    assert_eq!(places(&survey(&planner), "bandwidth.l2.read"), []);
    planner.swept = Some([Some(64 << 10), Some(512 << 10), Some(16 << 20)]);
    assert_eq!(places(&survey(&planner), "bandwidth.l2.read"), [Place::Core(0), Place::Host]);
}

#[test]
#[ignore = "needs the recordings"]
fn remote_memory_is_that_of_other_cpus_and_needs_local_memory() {
    let remote = |name, cpu| {
        let planner = Planner::new(topology(&unpack(name)), Effort::Light);
        planner.task(Probe::named("latency.dram.remote").unwrap(), Place::Core(cpu)).ok()?.node
    };
    assert_eq!(remote("qemu-memory-tiers", 4), Some(0));
    assert_eq!(remote("intel-cascadelake-2s-smt", 1), Some(2));
    assert_eq!(remote("intel-cpuless-nodes-no-caches", 0), None);
}
