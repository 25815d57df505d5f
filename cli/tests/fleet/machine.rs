//! Network namespaces and small disks. They need root, and are gone when they are dropped.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tempfile::TempDir;

use crate::common::succeeds;

pub struct Namespace(String);

impl Namespace {
    pub fn new() -> Self {
        let namespace = Self(format!("roofwatch-{:x}", fastrand::u32(..)));
        succeeds(Command::new("ip").args(["netns", "add", &namespace.0]));
        namespace.ip("link set lo up");
        namespace
    }

    fn ip(&self, words: &str) {
        succeeds(Command::new("ip").args(["-n", &self.0]).args(words.split(' ')));
    }

    /// Runs the work on a thread whose sockets and children are in the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let file = File::open(Path::new("/run/netns").join(&self.0)).unwrap();
        let inside = || {
            move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// Joins two namespaces by a numbered link, and gives an address at this end.
    pub fn link(&self, other: &Self, link: usize) -> String {
        self.ip(&format!("link add name link{link} type veth peer name link{link} netns {}", other.0));
        for (namespace, end) in [(self, 1), (other, 2)] {
            namespace.ip(&format!("address add 10.77.{link}.{end}/24 dev link{link}"));
            namespace.ip(&format!("link set link{link} up"));
        }
        format!("10.77.{link}.1:7420")
    }

    /// While it is on, nothing that this end sends on the link arrives, and no one is told.
    pub fn drop_packets(&self, link: usize, on: bool) {
        self.ip(&format!("neighbour flush dev link{link} nud all"));
        for end in [1, 2].into_iter().filter(|_| on) {
            self.ip(&format!("neighbour replace 10.77.{link}.{end} lladdr 02:00:00:00:00:01 dev link{link}"));
        }
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "delete", &self.0]).status();
    }
}

pub struct SmallDisk(TempDir);

impl SmallDisk {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        succeeds(Command::new("mount").args(["-t", "tmpfs", "-o", "size=16m", "tmpfs"]).arg(folder.path()));
        Self(folder)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Gives the file that takes up all the room.
    pub fn fill(&self) -> PathBuf {
        let path = self.path().join("ballast");
        let error = io::copy(&mut io::repeat(1), &mut File::create(&path).unwrap()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
        path
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.path()).status();
    }
}
