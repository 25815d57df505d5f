//! Renamed, reinstalled and cloned hosts: no two histories are mixed, and no host is hidden.

use std::fs;

use roofwatch_daemon::uplink::Config;
use serde_json::Value;

use crate::{
    common::{Collector, eventually, succeeds},
    rig::*,
};

on_every_store!(
    a_renamed_or_reinstalled_host_keeps_its_history,
    hosts_that_share_a_name_are_kept_apart,
    copies_of_one_image_become_hosts_of_their_own,
    a_retired_host_is_unlisted_until_it_reports,
);

fn on_hardware(config: Config, uuid: &str) -> Config {
    let folder = config.root.join("sys/class/dmi/id");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("product_uuid"), uuid).unwrap();
    config
}

/// Runs a daemon until the collector has its report, as that of `listed`, and stops it.
fn visit(collector: &Collector, config: Config, number: u64, listed: &str, reports: u64) {
    let host = Host::start(config);
    host.send(report(number));
    collector.wait_for_reports(listed, reports);
    host.close();
    wait_for_state(collector, listed, "away");
}

fn a_renamed_or_reinstalled_host_keeps_its_history(store: &Store) {
    let collector = store.collector(&["--tls"]);
    let config = |folder, name| on_hardware(Host::config(&collector, folder, name), "board-1");
    visit(&collector, config("first", "old"), 1, "old", 1);
    visit(&collector, Config { join_token: None, ..config("first", "new") }, 2, "new", 2);
    visit(&collector, config("reinstalled", "new"), 3, "new", 3);
    assert_eq!((names(&collector), stored(&collector, "new")), (vec!["new".to_owned()], vec![1, 2, 3]));
    assert_eq!(collector.wait_for_reports("new", 3)["lost_reports"], 0);
}

fn hosts_that_share_a_name_are_kept_apart(store: &Store) {
    let collector = store.collector(&[]);
    let config = |folder, uuid| on_hardware(Host::config(&collector, folder, "localhost"), uuid);
    visit(&collector, config("a", "board-1"), 1, "localhost", 1);
    visit(&collector, config("b", "board-2"), 2, "localhost~2", 1);
    assert_eq!([stored(&collector, "localhost"), stored(&collector, "localhost~2")], [[1], [2]]);
    succeeds(&mut collector.command(&["retire", "localhost"]));
    visit(&collector, config("b", "board-2"), 3, "localhost", 2);
    assert_eq!([stored(&collector, "localhost~1"), stored(&collector, "localhost")], [vec![1], vec![2, 3]]);
}

fn copies_of_one_image_become_hosts_of_their_own(store: &Store) {
    let collector = store.collector(&["--tls"]);
    let config = |folder, name, uuid| on_hardware(Host::config(&collector, folder, name), uuid);
    let golden = config("golden", "golden", "board-1");
    visit(&collector, golden.clone(), 1, "golden", 1);
    let clones =
        [config("a", "golden", "board-2"), config("b", "other", "board-1"), config("c", "golden", "board-1")];
    clones.iter().for_each(|clone| copy_folder(&golden.data, &clone.data));
    let [other_hardware, other_name, exact] = clones;
    visit(&collector, other_hardware, 2, "golden~2", 1);
    visit(&collector, other_name, 3, "other", 1);
    // Nothing tells this copy from the original, but that both run.
    let original = Host::start(golden);
    wait_for_state(&collector, "golden", "connected");
    let twin = Host::start(exact);
    twin.send(report(4));
    eventually("the twin is listed", || {
        original.send(report(1));
        names(&collector).contains(&"golden~4".to_owned()).then_some(())
    });
    collector.wait_for_reports("golden~4", 1);
    assert_eq!(["golden~2", "other", "golden~4"].map(|host| stored(&collector, host)), [[2], [3], [4]]);
    assert!(stored(&collector, "golden").iter().all(|&number| number == 1));
}

fn a_retired_host_is_unlisted_until_it_reports(store: &Store) {
    let collector = store.collector(&[]);
    let mut host = Bare::named(&collector, "web-1");
    host.send([(1, faulty_report(1))]);
    wait_for_alerts(&collector, 1);
    succeeds(&mut collector.command(&["retire", "web-1"]));
    assert!(names(&collector).is_empty());
    assert_eq!(
        (&collector.query(&["hosts", "--all"])[0]["state"], stored(&collector, "web-1")),
        (&"retired".into(), vec![1])
    );
    eventually("its alert has ended", || {
        list(collector.query(&["alerts"])).iter().all(|alert| alert["state"] != "firing").then_some(())
    });
    host.send_numbers([2]);
    assert_eq!(names(&collector), ["web-1"]);
}

#[test]
fn an_old_secret_is_replaced_and_stops_working() {
    let collector = Collector::start(&["--tls"]);
    let config = Host::config(&collector, "web-1", "web-1");
    visit(&collector, config.clone(), 1, "web-1", 1);
    let path = config.data.join("identity.json");
    let read = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap();
    let mut old = read();
    old["issued"] = "2020-01-01T00:00:00Z".into();
    fs::write(&path, old.to_string()).unwrap();
    visit(&collector, Config { join_token: None, ..config }, 2, "web-1", 2);
    assert_ne!(read()["secret"], old["secret"]);
    assert!(Bare::attach(&collector, "web-1", old["secret"].as_str().unwrap(), None).is_err());
    assert!(Bare::attach(&collector, "web-1", read()["secret"].as_str().unwrap(), None).is_ok());
}
