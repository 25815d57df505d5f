//! The commands that judge files: `detect` and `compare`.

mod common;

use std::{fs, process::Command};

use common::{refuses, roofwatch, succeeds};
use serde_json::{Value, json};
use tempfile::TempDir;

struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, String)]) -> Self {
        let folder = TempDir::new().unwrap();
        fs::create_dir(folder.path().join("batch")).unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        Self(folder)
    }

    fn run(&self, line: &str) -> Command {
        let mut command = roofwatch(&line.split(' ').collect::<Vec<_>>());
        command.current_dir(self.0.path());
        command
    }
}

/// Hourly rows of a host whose name a spreadsheet would run. Its latency doubles at hour 20 of day 2.
fn rows() -> Vec<String> {
    let row = |hour: u32| {
        let value = if hour < 44 { 100 } else { 200 } + hour % 2;
        format!("2026-03-0{}T{:02}:00:00Z,=web,big,latency.x,{value}\n", 1 + hour / 24, hour % 24)
    };
    (0..72).map(row).collect()
}

fn table(rows: impl IntoIterator<Item = String>) -> String {
    "time,host,class,metric,value\n".to_owned() + &rows.into_iter().collect::<String>()
}

#[test]
fn detect_minds_neither_the_order_of_the_rows_nor_the_later_ones() {
    let folder = Folder::with(&[
        ("all.csv", table(rows())),
        ("reversed.csv", table(rows().into_iter().rev())),
        ("until_fired.csv", table(rows().into_iter().take(49))),
    ]);
    for file in ["all.csv", "reversed.csv", "until_fired.csv"] {
        let output = succeeds(&mut folder.run(&format!("detect {file} --csv")));
        let rows: Vec<&str> = output.lines().skip(1).collect();
        assert!(
            matches!(rows[..], [row] if row.starts_with("'=web,latency.x,2026-03-02T20:00:00Z,2026-03-03T00:00:00Z,")),
            "{output}"
        );
    }
}

#[test]
fn detect_reads_the_collectors_settings() {
    let ignore = "[[override]]\nmatch = ['class=big']\nignore = true".to_owned();
    let folder = Folder::with(&[
        ("all.csv", table(rows())),
        ("ignore.toml", ignore),
        ("typo.toml", "ignor = 1".into()),
    ]);
    assert_eq!(succeeds(&mut folder.run("detect all.csv --json --detection ignore.toml")).trim(), "[]");
    assert!(
        refuses(&mut folder.run("detect all.csv --detection typo.toml"))
            .contains("typo.toml: line 1: unknown field")
    );
    assert!(refuses(&mut folder.run("detect none.csv")).contains("cannot read none.csv"));
}

fn measured(host: &str, bandwidth: f64, kernel: &str) -> String {
    let value = json!({"metric": "bandwidth.dram.read", "scope": "host", "at": "all", "value": bandwidth, "unit": "B/s"});
    json!({"host": host, "time": "2027-01-02T10:00:00Z", "measurements": [value], "facts": {"kernel.release": kernel}})
        .to_string()
}

#[test]
fn compare_fails_on_a_regression_only_and_checks_a_batch_host_by_host() {
    let folder = Folder::with(&[
        ("good.json", measured("good", 100e9, "6.1")),
        ("batch/a.json", measured("a", 97e9, "6.1")),
        ("batch/b.json", measured("b", 60e9, "6.8")),
        ("other.json", "{}".into()),
    ]);
    assert!(succeeds(&mut folder.run("compare good.json batch/a.json")).starts_with("PASS"));
    assert!(succeeds(&mut folder.run("compare batch/b.json good.json")).contains("faster"));
    let output = folder.run("compare good.json batch --json").output().unwrap();
    let results = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["comparisons"];
    assert_eq!((output.status.code(), &results[0]["regression"]), (Some(1), &json!(false)));
    assert_eq!(
        (&results[1]["effects"][0]["verdict"], &results[1]["facts"][0]["after"]),
        (&json!("slower"), &json!("6.8"))
    );
    assert!(
        refuses(&mut folder.run("compare good.json other.json")).contains("other.json is not the output of")
    );
}
