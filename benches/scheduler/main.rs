//! This benchmark runs the real scheduler in simulated time, to measure how busy it keeps the GPUs and how long it
//! takes to decide.
//!
//! Run it with `cargo bench --bench scheduler [-- burst|day|topology|goodput|scale]`. Under `cargo test` it runs at a
//! small size, only to show that it works.

mod first_come;
mod goodput;
mod loads;
mod replay;
mod scale;
mod topology;
#[path = "../../tests/support/world.rs"]
pub mod world;

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let is_full_size = arguments.iter().any(|argument| argument == "--bench");
    let parts = [
        ("burst", loads::burst as fn(bool)),
        ("day", loads::day),
        ("topology", topology::run),
        ("goodput", goodput::run),
        ("scale", scale::run),
    ];
    let is_named = |name: &str| arguments.iter().any(|argument| argument == name);
    let runs_all = !parts.iter().any(|(name, _)| is_named(name));

    for (name, run_part) in parts {
        if runs_all || is_named(name) {
            run_part(is_full_size);
        }
    }
}
