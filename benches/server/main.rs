//! This benchmark puts the real server under load, and compares it with Kubernetes doing the same work.
//!
//! `benches/run` provides a cluster and PostgreSQL, and `docs/reference/performance.md` describes the method. Under
//! `cargo test` the benchmark runs at a tiny size, only to show that it works.

mod contention;
mod environment;
mod figures;
mod launch;
mod many_jobs;
mod queue;
mod restart;
mod simulated_cluster;
mod submit;
#[path = "../../tests/support/mod.rs"]
pub mod support;
mod sweeps;
mod targets;
mod throughput;
mod traffic;
mod watchers;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use self::environment::Environment;

/// The allocator of `yard`, for the server that `simulated_cluster` runs in this process.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

// The parts of the benchmark, in the order in which they run. Doc comments here would show in `--help`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Sweeps, memory, reads and restarts with a long queue
    Queue,
    Watchers,
    Submit,
    /// Operations on whole sweeps, a ranking, and an export of metrics
    Sweeps,
    /// Quick calls during slow lists and a large sweep
    Contention,
    /// Short local jobs from submission to end, against Slurm
    Throughput,
    /// Many live tasks, a large job and a new leader, on simulated nodes
    Simulated,
    /// From a submit to its pod
    Launch,
    /// Many short jobs through the cluster's GPUs
    Drain,
    /// From a replica's failure until its gang runs again
    Restart,
    Logs,
    /// Needs to run where pods' addresses answer
    Gateway,
    Idle,
}

#[derive(Parser)]
struct Arguments {
    /// By default, all
    parts: Vec<Part>,
    /// A cluster with GPUs that nobody else uses. Without one, there are no baselines and no parts that need pods
    #[arg(long)]
    kubeconfig: Option<PathBuf>,
    /// Of a PostgreSQL user who may create databases
    #[arg(long)]
    database_url: Option<String>,
    /// For the pods: any with busybox's commands
    #[arg(long, default_value = "test/busybox:1")]
    image: String,
    /// Measure Slurm too, which needs what `benches/slurm-array` needs
    #[arg(long)]
    slurm: bool,
    /// Full size. `cargo bench` passes it
    #[arg(long)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    // `cargo test` passes its filters and flags on to every target, and this benchmark's parser would reject them.
    let is_for_benchmark = std::env::args().any(|argument| ["--bench", "--kubeconfig", "--help"].contains(&&*argument));
    if !is_for_benchmark && std::env::args().len() > 1 {
        return eprintln!("not run: these arguments are for the tests");
    }

    let arguments = Arguments::parse();
    let environment = Environment::new(&arguments).await;
    figures::describe_machine();

    let is_wanted = |part: &&Part| arguments.parts.is_empty() || arguments.parts.contains(part);
    for part in Part::value_variants().iter().filter(is_wanted) {
        println!("\n{}", part.to_possible_value().unwrap().get_name());
        match (part, &environment.cluster) {
            (Part::Queue, _) => queue::run(&environment).await,
            (Part::Watchers, _) => watchers::run(&environment).await,
            (Part::Submit, _) => submit::run(&environment).await,
            (Part::Sweeps, _) => sweeps::run(&environment).await,
            (Part::Contention, _) => contention::run(&environment).await,
            (Part::Throughput, _) => throughput::run(&environment, arguments.slurm).await,
            (Part::Simulated, _) => simulated_cluster::run(&environment).await,
            (Part::Idle, _) => launch::idle(&environment).await,
            (_, None) => println!("  not measured: it needs --kubeconfig"),
            (Part::Launch, Some(cluster)) => launch::time_to_first_pod(&environment, cluster).await,
            (Part::Drain, Some(cluster)) => many_jobs::time_many_jobs(&environment, cluster).await,
            (Part::Restart, Some(cluster)) => restart::run(&environment, cluster).await,
            (Part::Logs, Some(cluster)) => traffic::logs(&environment, cluster).await,
            (Part::Gateway, Some(cluster)) => traffic::download(&environment, cluster).await,
        }
    }
    environment.targets.print();
}
