//! Alerts, as they are stored, listed and sent.
