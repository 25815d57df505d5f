//! Stores reports, raises alerts and answers queries.

pub mod notify;
