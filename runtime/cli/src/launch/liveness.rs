//! Notices a sidecar that is stopped or stuck. Its connections stay open, so nothing else would.

use std::io;
use std::time::{Duration, Instant};

use shardkeep_protocol::{Connection, FromLauncher, ToLauncher};

/// As long as the other pods wait for it.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(60);

const PINGS: u32 = 12;

/// The sidecar's next message. It fails with `TimedOut` if the sidecar answers no ping for `limit`.
pub fn receive(sidecar: &Connection, limit: Duration) -> io::Result<ToLauncher> {
    let (period, mut silence) = (limit / PINGS, Duration::ZERO);
    while silence < limit {
        let start = Instant::now();
        if sidecar.is_readable(period)? {
            return sidecar.receive();
        }
        // If this process was stopped too, as on a machine that sleeps, that time does not count.
        silence += start.elapsed().min(period);
        // If the sidecar is gone, its last words are still to be read.
        _ = sidecar.send(&FromLauncher::Ping);
    }
    Err(io::ErrorKind::TimedOut.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::thread;

    use shardkeep_protocol::Hello;

    use super::*;

    #[test]
    fn a_sidecar_is_given_up_only_if_it_answers_no_ping() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let sidecar = thread::spawn(|| {
            let (launcher, _) = Connection::accept(theirs).unwrap();
            assert_eq!(launcher.receive::<FromLauncher>().unwrap(), FromLauncher::Ping);
            launcher.send(&ToLauncher::Pong).unwrap();
            launcher
        });
        let connection = Connection::open(ours, Hello::Launcher).unwrap();
        assert_eq!(receive(&connection, Duration::from_secs(6)).unwrap(), ToLauncher::Pong);
        let _still_open = sidecar.join().unwrap();
        let silent = receive(&connection, Duration::from_millis(12));
        assert_eq!(silent.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
