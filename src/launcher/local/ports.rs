//! Finds free ports on this machine for tasks to listen on.
//!
//! A program takes a while to bind its port, and the port still looks free meanwhile. So each port that is handed out
//! is claimed, and no server on this machine hands out a claimed port.

use std::{
    collections::VecDeque,
    net::{Ipv4Addr, TcpListener},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use parking_lot::Mutex;

use crate::plan::AttemptPlan;

/// A claim ends once this many newer claims have been made.
const MAX_PORT_CLAIMS: usize = 512;

/// The claims of this process, newest first. Each is an abstract Unix socket that is named after its port, so other
/// servers see the claim, and it disappears when this process exits.
static PORT_CLAIMS: Mutex<VecDeque<UnixDatagram>> = Mutex::new(VecDeque::new());

/// Claims `port`, or fails if the port is claimed already or is in use.
fn claim_port(port: u16) -> std::io::Result<()> {
    let claim = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("marshalyard-port-{port}"))?)?;
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;

    let mut claims = PORT_CLAIMS.lock();
    claims.push_front(claim);
    claims.truncate(MAX_PORT_CLAIMS);
    Ok(())
}

/// Yields the free ports among the plan's candidates, and claims each port as it is yielded.
pub fn claim_free_ports(plan: &AttemptPlan) -> impl Iterator<Item = u16> {
    plan.candidate_host_ports().filter(|port| claim_port(*port).is_ok())
}
