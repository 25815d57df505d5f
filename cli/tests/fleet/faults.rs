//! Kills, partitions and full disks: nothing acknowledged is lost, nothing is stored twice, and
//! every other loss is counted.

use std::{collections::BTreeSet, fs, path::PathBuf, process::Command, thread, time::Duration};

use roofwatch_daemon::uplink::Config;
use roofwatch_model::Report;
use tempfile::TempDir;

use crate::{
    common::{Collector, Process, eventually, roofwatch, succeeds},
    machine::{Namespace, SmallDisk},
    postgres::Server,
    rig::*,
};

/// A real daemon that reports often and runs no probe, so that its time goes into delivery.
struct Daemon {
    name: String,
    data: PathBuf,
    command: Command,
    process: Process,
    /// The reports that it was spooling when it was killed, which are all that it may lose.
    in_flight: BTreeSet<u64>,
}

impl Daemon {
    fn start(collectors: &[Collector], name: &str, data: PathBuf) -> Self {
        let settings = collectors[0].folder.path().join("daemon.toml");
        fs::write(&settings, "interval = '20ms'\nskip = ['*']").unwrap();
        let mut command = roofwatch(&["daemon", "--name", name, "--data"]);
        command.arg(&data).arg("--config").arg(settings);
        command.arg("--join-token-file").arg(collectors[0].data().join("join.token"));
        command.args(collectors.iter().flat_map(|collector| ["--collector", &collector.url]));
        let process = Process::spawn(&mut command);
        Self { name: name.to_owned(), data, command, process, in_flight: BTreeSet::new() }
    }

    /// The newest sequence number, and the last acknowledged one.
    fn position(&self) -> (u64, u64) {
        let bytes = fs::read(self.data.join("spool/position")).unwrap_or_default();
        let number =
            |at: usize| bytes.get(at..at + 8).map_or(0, |b| u64::from_le_bytes(b.try_into().unwrap()));
        (number(12), number(20))
    }

    fn kill(&mut self) {
        assert!(self.process.is_running());
        self.process.kill();
        let (newest, acknowledged) = self.position();
        self.in_flight.extend((newest > acknowledged).then_some(newest));
    }

    fn wait_until_caught_up(&self) {
        let (newest, _) = self.position();
        eventually(&format!("{} has caught up", self.name), || (self.position().1 > newest).then_some(()));
    }

    /// Gives the numbers of its stored and its lost reports.
    fn audit(&self, store: &rusqlite::Connection) -> (u64, u64) {
        let select = "SELECT id, reports, lost FROM hosts WHERE name = ?";
        let (host, reports, lost): (u64, u64, u64) =
            store.query_row(select, [&self.name], |row| row.try_into()).unwrap();
        let mut select = store.prepare("SELECT sequence FROM reports WHERE host = ? ORDER BY time").unwrap();
        let stored: Vec<u64> = select.query_map([host], |row| row.get(0)).unwrap().flatten().collect();
        assert!(stored.is_sorted_by(|a, b| a < b), "a report is stored twice or out of order");
        let last = *stored.last().unwrap();
        assert!(last >= self.position().1, "the last acknowledged report is lost");
        let gaps: BTreeSet<u64> = (1..last).filter(|number| stored.binary_search(number).is_err()).collect();
        assert!(gaps.is_subset(&self.in_flight), "{gaps:?} are lost, of {last}");
        assert_eq!((reports, lost), (stored.len() as u64, gaps.len() as u64));
        (reports, lost)
    }
}

/// Stops everything, and compares the store with what the daemons know.
fn audit(store: &Store, collectors: &mut [Collector], daemons: &mut [Daemon]) -> Vec<(u64, u64)> {
    daemons.iter().for_each(Daemon::wait_until_caught_up);
    assert_eq!(names(&collectors[0]).len(), daemons.len(), "a host changed its identity");
    daemons.iter_mut().for_each(Daemon::kill);
    collectors.iter_mut().for_each(|collector| assert!(collector.process.terminate().success()));
    let file = collectors[0].folder.path().join("backup.db");
    succeeds(roofwatch(&["backup"]).arg(&file).arg("--data").arg(collectors[0].data()).args(store.args()));
    let backup = rusqlite::Connection::open(file).unwrap();
    daemons.iter().map(|daemon| daemon.audit(&backup)).collect()
}

fn survives_kills(mut store: Store, kills: usize) {
    let mut collectors: Vec<_> = (0..store.collectors()).map(|_| store.collector(&["--tls"])).collect();
    let start = |name| Daemon::start(&collectors, name, collectors[0].folder.path().join(name));
    let mut daemons = ["web-1", "web-2", "web-3"].map(start);
    daemons.iter().for_each(Daemon::wait_until_caught_up);
    let (mut random, mut tally) = (fastrand::Rng::with_seed(1), [0; 3]);
    for _ in 0..kills {
        // Each kill should hit reports on their way, so it waits until some get through.
        let acknowledged = || daemons.iter().map(|daemon| daemon.position().1).sum::<u64>();
        let before = acknowledged();
        eventually("reports flow", || (acknowledged() > before).then_some(()));
        thread::sleep(Duration::from_micros(random.u64(..150_000)));
        let kind = random.usize(..if store.0.is_empty() { 2 } else { 3 });
        tally[kind] += 1;
        match kind {
            0 => {
                let daemon = random.choice(&mut daemons).unwrap();
                daemon.kill();
                daemon.process = Process::spawn(&mut daemon.command);
            }
            1 => random.choice(&mut collectors).unwrap().restart(),
            _ => {
                let server = random.choice(&mut store.0).unwrap();
                server.kill();
                server.resume();
            }
        }
    }
    let counts = audit(&store, &mut collectors, &mut daemons);
    println!("kills of daemons, collectors and databases: {tally:?}; stored and lost reports: {counts:?}");
}

fn kills() -> usize {
    std::env::var("ROOFWATCH_KILLS").map_or(200, |kills| kills.parse().unwrap())
}

#[test]
fn a_few_kills_lose_nothing() {
    survives_kills(Store::sqlite(), 12);
}

#[test]
#[ignore = "takes minutes"]
fn many_kills_lose_nothing_on_sqlite() {
    survives_kills(Store::sqlite(), kills());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn many_kills_lose_nothing_on_postgresql() {
    survives_kills(Store::distributed(), kills());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_failover_to_a_synchronous_standby_loses_nothing() {
    let mut primary = Server::start();
    let standby = primary.standby();
    let mut collectors = [Collector::start(&["--tls", "--store", &primary.url_with(&standby)])];
    let daemon = Daemon::start(&collectors, "web-1", collectors[0].folder.path().join("web-1"));
    collectors[0].wait_for_reports("web-1", 20);
    primary.kill();
    standby.ask("SELECT pg_promote()");
    assert_eq!(audit(&Store(vec![standby]), &mut collectors, &mut [daemon])[0].1, 0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_daemon_that_restarts_while_the_database_is_down_is_let_back_in() {
    let mut store = Store::postgres();
    let mut collectors = [store.collector(&["--tls"])];
    let mut daemon = Daemon::start(&collectors, "web-1", collectors[0].folder.path().join("web-1"));
    daemon.wait_until_caught_up();
    store.0[0].kill();
    daemon.kill();
    daemon.process = Process::spawn(&mut daemon.command);
    daemon.process.wait_for_log("cannot deliver");
    store.0[0].resume();
    audit(&store, &mut collectors, &mut [daemon]);
}

/// Each collector has a link of its own to the daemon's namespace, and gets TLS without asking.
fn survives_partitions(store: fn() -> Store) {
    let (site, edge) = (Namespace::new(), Namespace::new());
    site.enter(|| {
        let store = store();
        let args = store.args();
        let args: Vec<_> = args.iter().map(String::as_str).collect();
        let start = |link| Collector::start_at(TempDir::new().unwrap(), &site.link(&edge, link), &args);
        let mut collectors: Vec<_> = (0..store.collectors()).map(start).collect();
        let data = collectors[0].folder.path().join("web-1");
        let mut daemon = edge.enter(|| Daemon::start(&collectors, "web-1", data));
        let url = daemon.process.wait_for_log("connected to ");
        let link = collectors.iter().position(|collector| collector.url == url).unwrap();
        assert!(url.starts_with("https://"));
        for side in [&site, &edge] {
            daemon.wait_until_caught_up();
            side.drop_packets(link, true);
            thread::sleep(Duration::from_secs(1));
            side.drop_packets(link, false);
        }
        daemon.wait_until_caught_up();
        // Reports still arrive, but their acknowledgements do not, so one upload is sent again.
        site.drop_packets(link, true);
        daemon.process.wait_for_log("cannot deliver");
        site.drop_packets(link, collectors.len() > 1);
        assert_eq!(audit(&store, &mut collectors, &mut [daemon])[0].1, 0);
    });
}

#[test]
#[ignore = "needs root"]
fn a_daemon_outlasts_a_partition() {
    survives_partitions(Store::sqlite);
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn a_daemon_fails_over_in_a_partition() {
    survives_partitions(Store::postgres);
}

#[test]
#[ignore = "needs root"]
fn a_daemon_starts_and_reports_on_a_full_disk() {
    let (disk, collectors) = (SmallDisk::new(), [Collector::start(&["--tls"])]);
    disk.fill();
    let _daemon = Daemon::start(&collectors, "web-1", disk.path().join("web-1"));
    assert_eq!(collectors[0].wait_for_reports("web-1", 50)["lost_reports"], 0);
}

/// Its own facts make it take 20 kB, in the spool and in the store.
fn heavy_report(number: u64) -> Report {
    let facts = (0..5).map(|index| (format!("fact.{number}.{index}"), "x".repeat(4000))).collect();
    Report { facts, ..report(number) }
}

fn wait_for_number(collector: &Collector, number: u64) -> Vec<u64> {
    collector.wait_for_reports("web-1", 1);
    eventually("the last report is there", || {
        Some(stored(collector, "web-1")).filter(|all| all.contains(&number))
    })
}

#[test]
#[ignore = "needs root"]
fn what_a_full_disk_and_an_outage_lose_together_is_counted() {
    let (disk, mut collector) = (SmallDisk::new(), Collector::start(&[]));
    collector.process.kill();
    let config = Config { data: disk.path().join("web-1"), ..Host::config(&collector, "web-1", "web-1") };
    let host = Host::start(config.clone());
    (1..=10).for_each(|number| host.send(heavy_report(number)));
    host.close();
    disk.fill();
    let host = Host::start(config);
    (11..=110).for_each(|number| host.send(heavy_report(number)));
    collector.restart();
    let numbers = wait_for_number(&collector, 110);
    let from_memory = numbers[10];
    assert!(from_memory > 50 && numbers.iter().copied().eq((1..=10).chain(from_memory..=110)), "{numbers:?}");
    assert_eq!(collector.wait_for_reports("web-1", 1)["lost_reports"], 110 - numbers.len());
}

#[test]
#[ignore = "needs root"]
fn a_collector_with_a_full_disk_still_answers_and_later_catches_up() {
    let disk = SmallDisk::new();
    let mut collector = Collector::start_in(TempDir::new_in(disk.path()).unwrap(), &[]);
    let own = TempDir::new().unwrap();
    let host =
        Host::start(Config { data: own.path().join("web-1"), ..Host::config(&collector, "web-1", "web-1") });
    host.send(report(1));
    collector.wait_for_reports("web-1", 1);
    let ballast = disk.fill();
    (2..=40).for_each(|number| host.send(heavy_report(number)));
    assert!(collector.process.wait_for_log("cannot store reports").contains("full"));
    assert_eq!(stored(&collector, "web-1"), [1]);
    fs::remove_file(ballast).unwrap();
    host.send(faulty_report(41));
    assert!(wait_for_number(&collector, 41).into_iter().eq(1..=41));
    wait_for_alerts(&collector, 1);
}
