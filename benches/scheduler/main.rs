//! The real scheduler in simulated time: how busy it keeps the GPUs, and how long it takes to decide.
//!
//! `cargo bench --bench scheduler [-- burst|day|scale]`. Under `cargo test` it runs small, to show that it works.

mod first_come;
mod loads;
mod replay;
mod scale;
#[path = "../../tests/support/world.rs"]
pub mod world;

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let is_full = arguments.iter().any(|argument| argument == "--bench");
    let parts = [("burst", loads::burst as fn(bool)), ("day", loads::day), ("scale", scale::run)];
    let is_named = |name: &str| arguments.iter().any(|argument| argument == name);
    for (name, part) in parts {
        if is_named(name) || !parts.iter().any(|(name, _)| is_named(name)) {
            part(is_full);
        }
    }
}
