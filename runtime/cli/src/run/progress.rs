//! Asks the sidecars for what `kubectl get trainingjobs` would show.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use shardkeep_pod::{Progress, STATUS_PATH};

use crate::console::{Console, Message};
use crate::{Result, events};

const INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_RESPONSE_BYTES: u64 = 64 << 10;

/// Gives the console the job's progress, until the result is dropped.
///
/// It has a thread, so that neither a slow sidecar nor a blocked stderr can delay Ctrl-C.
pub fn show(pods: Vec<SocketAddr>, console: Console) -> Result<Sender<()>> {
    let (handle, dropped) = mpsc::channel();
    events::spawn(move || {
        while dropped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
            // A sidecar that is gone is reported by its exit.
            if let Some(progress) = pods.iter().map(fetch).collect::<io::Result<_>>().ok().and_then(of_job) {
                console.send(Message::Progress(progress.into()));
            }
        }
    })?;
    Ok(handle)
}

/// The first pod's progress, with the first wait of any.
fn of_job(pods: Vec<Progress>) -> Option<Progress> {
    let wait = |(pod, progress): (usize, &Progress)| {
        Some(format!("pod {pod} is waiting: {}", progress.waiting.as_ref()?))
    };
    let waiting = pods.iter().enumerate().find_map(wait);
    Some(Progress { waiting, ..pods.into_iter().next()? })
}

fn fetch(address: &SocketAddr) -> io::Result<Progress> {
    let mut stream = TcpStream::connect_timeout(address, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(format!("GET {STATUS_PATH} HTTP/1.0\r\n\r\n").as_bytes())?;
    let response = io::read_to_string(stream.take(MAX_RESPONSE_BYTES))?;
    Ok(serde_json::from_str(response.split_once("\r\n\r\n").unwrap_or_default().1)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_of_any_pod_is_shown_beside_the_first_pods_step() {
        let first = Progress { step: 3, ..Progress::default() };
        let second = Progress { waiting: Some("rank 0 has not stepped".into()), ..Progress::default() };
        let Progress { step, waiting, .. } = of_job(vec![first, second]).unwrap();
        assert_eq!((step, waiting.as_deref()), (3, Some("pod 1 is waiting: rank 0 has not stepped")));
    }
}
