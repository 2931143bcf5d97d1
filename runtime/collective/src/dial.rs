//! Calls another sidecar, and sets up the socket of a link.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use rustix::net::sockopt;
use shardkeep_protocol::server::WithDeadline;

use crate::handshake::{Credentials, LinkId};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
pub(crate) const REDIAL_PAUSE: Duration = Duration::from_millis(100);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) fn dial(credentials: &Credentials, link: LinkId, address: &SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(address, CONNECT_TIMEOUT)?;
    credentials.dial(&mut WithDeadline::new(&stream, HANDSHAKE_TIMEOUT), link)?;
    Ok(stream)
}

/// A peer may be busy for as long as it likes, so only keep-alive probes decide that a link is dead.
pub(crate) fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(None)?;
    stream.set_write_timeout(None)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE_INTERVAL)?;
    Ok(sockopt::set_tcp_keepintvl(stream, KEEPALIVE_INTERVAL)?)
}
