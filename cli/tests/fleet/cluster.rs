//! Several collectors on one PostgreSQL store, and the move to it.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::mpsc,
    time::Duration,
};

use roofwatch_daemon::uplink::Config;
use rustix::process::Signal;
use serde_json::Value;

use crate::{
    common::{Collector, Process, eventually, refuses, roofwatch, succeeds},
    postgres::give_to_server,
    rig::*,
};

/// A webhook's URL, and the bodies that it gets.
fn webhook() -> (String, mpsc::Receiver<Value>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, (sender, bodies)) = (format!("http://{}/", listener.local_addr().unwrap()), mpsc::channel());
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let mut stream = BufReader::new(stream.unwrap());
            let head = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let length = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last();
            let body = serde_json::from_reader(stream.by_ref().take(length.unwrap())).unwrap();
            stream
                .get_mut()
                .write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
                .unwrap();
            let _ = sender.send(body);
        }
    });
    (url, bodies)
}

#[test]
#[ignore = "needs PostgreSQL"]
fn an_alert_is_raised_once_whichever_collector_dies_or_freezes() {
    let (store, (url, bodies)) = (Store::distributed(), webhook());
    let start = || store.collector(&["--tls", "--webhook", &url]);
    let mut first = start();
    first.process.wait_for_log("now runs detection");
    let mut second = start();
    assert_eq!(first.token("join"), second.token("join"));
    let name = |index: usize| format!("web-{index}");
    let config = |index| Config {
        collectors: vec![first.url.clone(), second.url.clone()],
        ..Host::config(&first, &name(index), &name(index))
    };
    let hosts: Vec<_> = (0..12).map(|index| Host::start(config(index))).collect();
    let round = |number: u64| {
        for (index, host) in hosts.iter().enumerate() {
            host.send(if index as u64 + 1 == number { faulty_report(number) } else { report(number) });
        }
    };
    let notified = |host: &str| {
        let body = bodies.recv_timeout(Duration::from_secs(90)).unwrap();
        assert!(body["text"].as_str().unwrap().contains(host), "{body}");
        eventually("the outbox is empty", || {
            (store.0[0].number("SELECT COUNT(*) FROM outbox") == 0).then_some(())
        });
    };
    round(1);
    notified("web-0");
    first.process.kill();
    round(2);
    notified("web-1");
    first.restart();
    // A holder that wakes up after it was replaced must commit nothing.
    second.process.signal(Signal::STOP);
    first.process.wait_for_log("now runs detection");
    round(3);
    second.process.signal(Signal::CONT);
    notified("web-2");
    second.process.wait_for_log("detection is waiting");
    for collector in [&first, &second] {
        for index in 0..hosts.len() {
            assert_eq!(collector.wait_for_reports(&name(index), 3)["lost_reports"], 0);
            assert_eq!(stored(collector, &name(index)), [1, 2, 3]);
        }
        assert_eq!(list(collector.query(&["alerts"])).len(), 3);
    }
    assert_eq!(second.query(&["silence", "host=web-0", "--for", "1h"])["alerts"], serde_json::json!(["a1"]));
    assert!(bodies.try_recv().is_err());
    let rows = [1, 2].map(|server| store.0[server].number("SELECT COUNT(*) FROM reports"));
    assert!(rows[0] > 0 && rows[1] > 0 && rows[0] + rows[1] == 36, "{rows:?}");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn hosts_on_different_collectors_are_each_others_peers() {
    let store = Store::postgres();
    let collectors = [store.collector(&[]), store.collector(&[])];
    for (collector, first) in collectors.iter().zip(["0", "20"]) {
        succeeds(&mut roofwatch(&[
            "load",
            "--collector",
            &collector.url,
            "--hosts",
            "20",
            "--first",
            first,
            "--backlog",
            "5m",
            "--duration",
            "0s",
        ]));
    }
    // The made-up hosts are of four models, so each has nine peers, five of them on the other collector.
    eventually("each host has all its peers", || {
        list(collectors[1].query(&["hosts"])).iter().all(|host| host["status"]["peers"] == 9).then_some(())
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn one_command_moves_an_sqlite_store_to_postgresql() {
    let (mut old, store) = (Collector::start(&["--tls"]), Store::distributed());
    Bare::named(&old, "web-1")
        .send((1..=600).map(|number| (number, report_from(600 - number as i64, number))));
    let data = old.data();
    let migrate = || {
        let mut command = roofwatch(&["migrate", "--data"]);
        command.arg(&data).args(store.args());
        command
    };
    assert!(refuses(&mut migrate()).contains("stop it"));
    old.process.terminate();
    succeeds(&mut migrate());
    assert!(refuses(&mut migrate()).contains("empty database"));
    let new = store.collector(&["--tls"]);
    Bare::attach(&new, "web-1", "secret-of-web-1", None).unwrap().send_numbers([600, 601]);
    assert!(stored(&new, "web-1").into_iter().eq(1..=601));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgresql_over_tls_must_show_a_trusted_certificate() {
    let mut store = Store::postgres();
    let (url, folder) = (store.0[0].url(), store.0[0].folder().to_owned());
    let address = url.split(['@', ':']).nth(2).unwrap();
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed([address.to_owned()]).unwrap());
    let files = [
        ("server.crt", own.cert.pem()),
        ("server.key", own.signing_key.serialize_pem()),
        ("other.crt", other.cert.pem()),
    ];
    for (name, text) in files {
        roofwatch_proto::secret::write_private(&folder.join(name), text.as_bytes()).unwrap();
        give_to_server(&folder.join(name));
    }
    fs::write(folder.join("postgresql.auto.conf"), "ssl = on\n").unwrap();
    store.0[0].kill();
    store.0[0].resume();
    let data = tempfile::tempdir().unwrap();
    let collector = |trusted: &str| {
        let mut command = roofwatch(&[
            "collector",
            "--listen",
            "127.0.0.1:0",
            "--store",
            &format!("{url}?sslmode=require"),
            "--data",
        ]);
        command.arg(data.path()).env("SSL_CERT_FILE", folder.join(trusted));
        command
    };
    assert!(refuses(&mut collector("other.crt")).contains("certificate"));
    let mut process = Process::spawn(&mut collector("server.crt"));
    process.wait_for_log("now runs detection");
    assert!(store.0[0].number("SELECT COUNT(*) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE ssl AND application_name = 'roofwatch'") > 0);
}
