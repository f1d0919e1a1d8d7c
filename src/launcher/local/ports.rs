//! Ports of this machine for tasks to listen on. A program takes a while to bind its port, so each is claimed.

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

/// A claim ends when so many newer ones have been made.
const MAX_PORT_CLAIMS: usize = 512;

/// Each is a socket's name, which other servers see too, and which goes with this process.
static PORT_CLAIMS: Mutex<VecDeque<UnixDatagram>> = Mutex::new(VecDeque::new());

fn claim_port(port: u16) -> std::io::Result<()> {
    let claim = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("marshalyard-port-{port}"))?)?;
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    let mut claims = PORT_CLAIMS.lock();
    claims.push_front(claim);
    claims.truncate(MAX_PORT_CLAIMS);
    Ok(())
}

pub fn claim_free_ports(plan: &AttemptPlan) -> impl Iterator<Item = u16> {
    plan.candidate_host_ports().filter(|port| claim_port(*port).is_ok())
}
