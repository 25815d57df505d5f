//! Small text files under a root: this machine's `/`, or a copy of another's `proc/` and `sys/`.

use std::{
    fs,
    path::{Path, PathBuf},
    str::FromStr,
};

use roofwatch_model::CpuSet;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tree(PathBuf);

impl Tree {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self(root.into())
    }

    pub fn live() -> Self {
        Self::new("/")
    }

    /// Whether this is the machine that the process runs on, so that system calls describe it too.
    pub(crate) fn is_live(&self) -> bool {
        self.0 == Path::new("/")
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn at(&self, relative: &str) -> Self {
        Self(self.0.join(relative.trim_start_matches('/')))
    }

    pub fn has(&self, file: &str) -> bool {
        self.at(file).0.exists()
    }

    /// A file's content without the blanks around it. Kernels differ in which files they have.
    pub fn text(&self, file: &str) -> Option<String> {
        let bytes = fs::read(self.at(file).0).ok()?;
        Some(
            String::from_utf8_lossy(&bytes).trim_matches(|c: char| c.is_whitespace() || c == '\0').to_owned(),
        )
    }

    pub fn parse<T: FromStr>(&self, file: &str) -> Option<T> {
        self.text(file)?.parse().ok()
    }

    /// A CPU mask in hexadecimal groups of 32 bits, highest first.
    pub(crate) fn mask(&self, file: &str) -> Option<CpuSet> {
        let text = self.text(file)?;
        let groups =
            text.rsplit(',').map(|group| u32::from_str_radix(group, 16).ok()).collect::<Option<Vec<_>>>()?;
        Some(
            (0..groups.len() as u32 * 32)
                .filter(|cpu| groups[*cpu as usize / 32] >> (cpu % 32) & 1 == 1)
                .collect(),
        )
    }

    /// The entries of this folder, sorted by name.
    pub(crate) fn entries(&self) -> Vec<(String, Self)> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut named: Vec<_> = entries
            .map(|entry| (entry.file_name().to_string_lossy().into_owned(), Self(entry.path())))
            .collect();
        named.sort_by(|a, b| a.0.cmp(&b.0));
        named
    }

    /// The entries named `prefix` and a number, in rising order.
    pub(crate) fn numbered(&self, prefix: &str) -> Vec<(u32, Self)> {
        let number = |(name, entry): (String, Self)| Some((name.strip_prefix(prefix)?.parse().ok()?, entry));
        let mut entries: Vec<(u32, Self)> = self.entries().into_iter().filter_map(number).collect();
        entries.sort_by_key(|entry| entry.0);
        entries
    }
}

/// The rest of the line that starts with `key`, in files of `key: value` or `key value` lines.
pub(crate) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(key)?;
        match rest.trim_start().strip_prefix(':') {
            Some(value) => Some(value.trim()),
            None => rest
                .strip_prefix(' ')
                .map(str::trim)
                .filter(|value| value.starts_with(|c: char| c.is_ascii_digit())),
        }
    })
}

/// The first number in such a line.
pub(crate) fn number(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
pub(crate) fn fixture(files: &[(&str, &str)]) -> (tempfile::TempDir, Tree) {
    let folder = tempfile::tempdir().unwrap();
    for (file, text) in files {
        let path = folder.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let tree = Tree::new(folder.path());
    (folder, tree)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_does_not_match_a_longer_one() {
        let text = "model name\t: EPYC\nmodel\t\t: 2\npgfault_x 1\npgfault 7\nMemTotal:   12 kB";
        assert_eq!((field(text, "model"), field(text, "model name")), (Some("2"), Some("EPYC")));
        assert_eq!((number(text, "pgfault"), number(text, "MemTotal")), (Some(7), Some(12)));
    }

    #[test]
    fn masks_span_groups() {
        let (_folder, tree) = fixture(&[("map", "1,00000000,00000005\n")]);
        assert_eq!(tree.mask("map").unwrap().to_string(), "0,2,64");
    }
}
