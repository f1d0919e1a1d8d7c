//! Serves the dashboard's page and its assets, which are part of the program.

use std::io::Write;

use axum::{
    extract::Path,
    response::{IntoResponse, Response},
};
use flate2::{Compression, write::GzEncoder};
use http::{HeaderMap, HeaderValue, StatusCode, header};

use crate::auth::new_secret;

/// The built dashboard. A debug build reads these files from the checkout, so that it needs no rebuild when they
/// change.
#[derive(rust_embed::Embed)]
#[folder = "web/dist"]
struct BuiltFiles;

/// Lets the page load and call only its own origin. The terminal creates style elements, which carry the nonce, and
/// style attributes for its colours.
fn content_security_policy(nonce: &str) -> String {
    format!(
        "default-src 'none'; script-src 'self'; style-src 'self' 'nonce-{nonce}'; style-src-attr 'unsafe-inline'; \
         img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
}

fn not_found() -> Response {
    (StatusCode::NOT_FOUND, "Marshalyard: there is no such file.\n").into_response()
}

/// Serves the dashboard's only page, whose script shows the view that the path names.
pub async fn serve_page(request_headers: HeaderMap) -> Response {
    let (Some(file), Ok(nonce)) = (BuiltFiles::get("index.html"), new_secret()) else { return not_found() };
    // Another site's page can send a browser to a sign-in link of its own. So the dashboard uses a link without asking
    // only if the browser says that no page started the navigation.
    let is_opened_by_user = request_headers.get("sec-fetch-site").is_some_and(|site| site == "none");
    let page = String::from_utf8_lossy(&file.data)
        .replace("{style_nonce}", &nonce)
        .replace("{is_opened_by_user}", &is_opened_by_user.to_string());

    let headers = [
        ("content-type", "text/html; charset=utf-8"),
        ("cache-control", "no-store"),
        ("content-security-policy", &content_security_policy(&nonce)),
        ("cross-origin-opener-policy", "same-origin"),
        ("referrer-policy", "same-origin"),
        ("x-content-type-options", "nosniff"),
    ];
    (headers, page).into_response()
}

/// Serves a script, a style sheet or an image. An asset's name has a hash of its contents, so it can be cached for
/// ever.
pub async fn serve_asset(Path(name): Path<String>, request_headers: HeaderMap) -> Response {
    let content_type = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => return not_found(),
    };
    let Some(file) = BuiltFiles::get(&format!("assets/{name}")) else { return not_found() };
    let headers = [
        ("content-type", content_type),
        ("cache-control", "public, max-age=31536000, immutable"),
        ("vary", "accept-encoding"),
        ("x-content-type-options", "nosniff"),
    ];
    let accepted_encodings = request_headers.get(header::ACCEPT_ENCODING).and_then(|value| value.to_str().ok());
    if !accepted_encodings.is_some_and(|encodings| encodings.contains("gzip")) {
        return (headers, file.data).into_response();
    }

    let compress = move || {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&file.data).and_then(|()| encoder.finish())
    };
    match tokio::task::spawn_blocking(compress).await {
        Ok(Ok(body)) => (headers, [(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"))], body).into_response(),
        _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
