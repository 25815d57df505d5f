//! Stores reports, raises alerts and answers queries.
