//! Real PostgreSQL servers, each with a folder and a loopback address of its own.

use std::{
    fs,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use crate::common::{Process, eventually, own_loopback_address, roofwatch, succeeds};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;
const PORT: &str = "15432";

pub struct Server {
    process: Option<Process>,
    address: String,
    folder: TempDir,
}

fn program(name: &str) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let debian =
        versions.map(|version| version.path().join("bin").join(name)).filter(|path| path.exists()).max();
    let mut command = Command::new(debian.unwrap_or_else(|| PathBuf::from(name)));
    command.current_dir("/");
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

pub fn give_to_server(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

impl Server {
    pub fn start() -> Self {
        let folder = TempDir::new().unwrap();
        give_to_server(folder.path());
        succeeds(
            program("initdb").args(["--no-sync", "--auth=trust", "--username=postgres"]).arg(folder.path()),
        );
        fs::write(folder.path().join("pg_hba.conf"), "host all,replication all 127.0.0.0/8 trust\n").unwrap();
        let mut server = Self { process: None, address: own_loopback_address(), folder };
        server.resume();
        server
    }

    /// Starts a copy that every commit waits for from now on.
    pub fn standby(&self) -> Self {
        let folder = TempDir::new().unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o700)).unwrap();
        give_to_server(folder.path());
        succeeds(
            program("pg_basebackup").args(["-NR", "-cfast", "-d", &self.url(), "-D"]).arg(folder.path()),
        );
        let mut standby = Self { process: None, address: own_loopback_address(), folder };
        standby.resume();
        self.ask("ALTER SYSTEM SET synchronous_standby_names = '*'");
        self.ask("SELECT pg_reload_conf()");
        let waited_for = "SELECT COUNT(*) FROM pg_stat_replication WHERE sync_state = 'sync'";
        eventually("the standby is synchronous", || (self.number(waited_for) == 1).then_some(()));
        standby
    }

    pub fn url_with(&self, standby: &Self) -> String {
        format!("postgres://postgres@{}:{PORT},{}:{PORT}/postgres", self.address, standby.address)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@{}:{PORT}/postgres", self.address)
    }

    pub fn resume(&mut self) {
        // After a kill it refuses to start until the last of its old processes has gone.
        self.process = Some(eventually("PostgreSQL is ready", || {
            let mut command = program("postgres");
            command.arg("-D").arg(self.folder.path()).args([
                "-h",
                &self.address,
                "-p",
                PORT,
                "-k",
                "",
                "-B",
                "2048",
            ]);
            let mut process = Process::spawn(&mut command);
            let is_ready = |process: &Process| process.log().contains("ready to accept");
            eventually("PostgreSQL has started or failed", || {
                (is_ready(&process) || !process.is_running()).then_some(())
            });
            is_ready(&process).then_some(process)
        }));
    }

    /// SIGKILL for the server and each of its children.
    pub fn kill(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        process.signal(Signal::STOP);
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", process.id())).unwrap();
        for child in children.split_whitespace() {
            let _ = kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), Signal::KILL);
        }
        process.kill();
    }

    pub fn ask(&self, sql: &str) -> String {
        succeeds(program("psql").args(["-XAtc", sql, &self.url()]))
    }

    pub fn number(&self, sql: &str) -> u64 {
        self.ask(sql).trim().parse().unwrap()
    }
}

impl Drop for Server {
    /// An immediate stop, which still frees its shared memory.
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            process.signal(Signal::QUIT);
            eventually("PostgreSQL has stopped", || (!process.is_running()).then_some(()));
        }
    }
}

/// A coordinator, and then two data servers.
pub fn distributed() -> Vec<Server> {
    let servers = Vec::from([(); 3].map(|()| Server::start()));
    let [coordinator, first, second] = [0, 1, 2].map(|index| servers[index].url());
    succeeds(&mut roofwatch(&[
        "distribute",
        "--store",
        &coordinator,
        "--data-server",
        &first,
        "--data-server",
        &second,
    ]));
    servers
}
