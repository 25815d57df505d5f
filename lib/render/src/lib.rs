//! Charts and tables for the terminal and for files.

mod table;

pub use table::{printable, table};
