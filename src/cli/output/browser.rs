//! Opens web pages in the user's browser.

use std::io::{IsTerminal, stdout};

/// Returns whether a graphical browser can be opened. Without a desktop a text browser would start, and pages such as
/// JupyterLab do not work in a text browser.
pub fn has_browser() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let has_desktop = cfg!(target_os = "macos") || is_set("DISPLAY") || is_set("WAYLAND_DISPLAY");
    is_set("BROWSER") || (has_desktop && stdout().is_terminal())
}

/// Opens a web page, and returns whether a browser was started. The URL comes from a server, so it must not be able to
/// name a local file or another program.
pub fn open_in_browser(url: &str) -> bool {
    (url.starts_with("http://") || url.starts_with("https://")) && has_browser() && webbrowser::open(url).is_ok()
}
