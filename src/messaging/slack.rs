//! Formats a notification for one of Slack's incoming webhooks.

use serde_json::json;

use crate::proto::Notification;

/// Returns the request's body. Users' text goes into the `text` elements of a rich-text block, which Slack does not
/// parse, so that a task's name can neither mention a channel nor show a link.
pub fn body(Notification { subject, message, log_tail, url, .. }: &Notification) -> String {
    let mut summary = vec![
        json!({"type": "text", "text": subject, "style": {"bold": true}}),
        json!({"type": "text", "text": format!("\n{message}\n")}),
    ];
    if !url.is_empty() {
        summary.push(json!({"type": "link", "url": url, "text": "Open in the dashboard"}));
    }
    let mut elements = vec![json!({"type": "rich_text_section", "elements": summary})];
    if !log_tail.is_empty() {
        elements.push(json!({"type": "rich_text_preformatted", "elements": [{"type": "text", "text": log_tail}]}));
    }

    // Slack shows the top-level text in push notifications, and reads these three characters as markup there.
    let text = subject.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let blocks = [json!({"type": "rich_text", "elements": elements})];
    json!({"text": text, "mrkdwn": false, "unfurl_links": false, "blocks": blocks}).to_string()
}
