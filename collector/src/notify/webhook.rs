//! A JSON message that carries the whole alert, and the `text` that Slack shows.

use roofwatch_model::alert::{Alert, Notification};
use serde_json::{Value, json};

/// Slack cuts a message at 40,000 characters, and asks for at most 4,000.
const LONGEST_TEXT: usize = 3000;

pub fn body(notification: &Notification) -> Value {
    let Notification { key, alert } = notification;
    // With no markup, no link previews and these three escapes, a host's name stays a name.
    let text: String = text(alert).chars().take(LONGEST_TEXT).collect();
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    json!({"text": text, "mrkdwn": false, "unfurl_links": false, "key": key, "alert": alert})
}

fn text(alert: &Alert) -> String {
    if let Some(resolution) = &alert.resolution {
        return format!("Resolved {} ({resolution}): {}", alert.id, alert.summary);
    }
    let evidence: String = alert.cause.evidence.iter().map(|line| format!("\n• {line}")).collect();
    format!("[{}] {} {}\nCause: {}{evidence}", alert.severity, alert.id, alert.summary, alert.cause.name)
}
