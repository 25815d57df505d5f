//! The little that is asked of a database, so that each statement is written once for both.

use super::Error;

#[derive(Debug, Clone, Copy)]
pub enum Param<'a> {
    Int(i64),
    Text(&'a str),
    Blob(&'a [u8]),
}

impl From<i64> for Param<'_> {
    fn from(number: i64) -> Self {
        Self::Int(number)
    }
}

impl<'a> From<&'a str> for Param<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a [u8]> for Param<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::Blob(bytes)
    }
}

macro_rules! params {
    ($($value:expr),* $(,)?) => { &[$($crate::store::Param::from($value)),*] };
}
pub(crate) use params;

/// An outer join's NULL reads as 0 or as empty.
#[derive(Debug)]
pub enum Cell {
    Null,
    Int(i64),
    Text(String),
    Blob(Vec<u8>),
}

#[derive(Debug)]
pub struct Row(pub Vec<Cell>);

impl Row {
    pub fn int(&self, column: usize) -> i64 {
        if let Cell::Int(number) = self.0[column] { number } else { 0 }
    }

    pub fn text(&self, column: usize) -> &str {
        if let Cell::Text(text) = &self.0[column] { text } else { "" }
    }

    pub fn blob(&self, column: usize) -> &[u8] {
        if let Cell::Blob(bytes) = &self.0[column] { bytes } else { &[] }
    }

    pub fn take_blob(&mut self, column: usize) -> Vec<u8> {
        if let Cell::Blob(bytes) = &mut self.0[column] { std::mem::take(bytes) } else { Vec::new() }
    }

    pub fn as_params(&self) -> impl Iterator<Item = Param<'_>> {
        self.0.iter().map(|cell| match cell {
            Cell::Null => Param::Int(0),
            Cell::Int(number) => Param::Int(*number),
            Cell::Text(text) => Param::Text(text),
            Cell::Blob(bytes) => Param::Blob(bytes),
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Sqlite,
    Postgres,
}

/// A connection. Parameters are written `$1`, `$2` and so on.
pub trait Sql: Send {
    fn engine(&self) -> Engine;

    /// Runs statements that take no parameters.
    fn script(&mut self, sql: &str) -> Result<(), Error>;

    /// Returns the number of rows changed.
    fn execute(&mut self, sql: &str, params: &[Param]) -> Result<u64, Error>;

    fn each(
        &mut self,
        sql: &str,
        params: &[Param],
        take: &mut dyn FnMut(Row) -> Result<(), Error>,
    ) -> Result<(), Error>;

    /// Inserts the rows whose key is new. `cells` holds them one after the other.
    fn insert_new(&mut self, table: &str, columns: &[&str], cells: &[Param]) -> Result<(), Error>;

    fn query(&mut self, sql: &str, params: &[Param]) -> Result<Vec<Row>, Error> {
        let mut rows = Vec::new();
        self.each(sql, params, &mut |row| {
            rows.push(row);
            Ok(())
        })?;
        Ok(rows)
    }

    fn first(&mut self, sql: &str, params: &[Param]) -> Result<Option<Row>, Error> {
        Ok(self.query(sql, params)?.into_iter().next())
    }

    /// The first cell; 0 if there is none.
    fn number(&mut self, sql: &str, params: &[Param]) -> Result<i64, Error> {
        Ok(self.first(sql, params)?.map_or(0, |row| row.int(0)))
    }
}
