//! The signals that ask for a clean stop.

use tokio::signal::unix::{SignalKind, signal};

/// Ends at SIGTERM or SIGINT. Both are caught from this call on, which needs a tokio runtime.
pub fn stop_requested() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}
