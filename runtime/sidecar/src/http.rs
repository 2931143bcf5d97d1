//! Serves the pod's progress and metrics over HTTP.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use shardkeep_pod::{METRICS_TYPE, Progress, STATUS_PATH};
use shardkeep_protocol::server::{WithDeadline, serve_strangers};

use crate::metrics;
use crate::pod::Pod;

const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: u64 = 8 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn serve(listener: &TcpListener, pod: Arc<Pod>) -> ! {
    // A caller that fails has only itself to tell.
    serve_strangers(listener, MAX_CONNECTIONS, move |stream| respond(stream, &pod), |_, _| {})
}

fn respond(stream: &TcpStream, pod: &Pod) -> io::Result<()> {
    let mut stream = WithDeadline::new(stream, TIMEOUT);
    // All of the head is read, since closing a socket with unread bytes resets it.
    let lines = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).lines();
    let head: Vec<_> =
        lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty)).collect::<Result<_, _>>()?;
    let (status, kind, body) =
        match head.first().and_then(|line| line.strip_prefix("GET ")?.split([' ', '?']).next()) {
            Some(STATUS_PATH) => {
                let state = pod.state();
                let token = state.roster().and_then(|roster| roster.status_token.as_deref());
                ("200 OK", "application/json", serde_json::to_string(&shown(state.progress(), token, &head))?)
            }
            Some("/metrics") => {
                ("200 OK", METRICS_TYPE, metrics::encode(&pod.state()).map_err(io::Error::other)?)
            }
            _ => ("404 Not Found", "text/plain", String::new()),
        };
    let headers = format!("Content-Type: {kind}\r\nContent-Length: {}\r\nConnection: close", body.len());
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes())
}

/// All of it for a request with the roster's token, and for any other only what a probe needs.
fn shown(progress: Progress, token: Option<&str>, head: &[String]) -> Progress {
    let Progress { generation, step, restarts, .. } = progress;
    let given = head.iter().find_map(|line| Some(line.split_once(": Bearer ")?.1));
    match token.is_none() || given == token {
        true => progress,
        false => Progress { generation, step, restarts, ..Progress::default() },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trainers_words_are_only_for_the_holder_of_the_token() {
        let counts = Progress { step: 3, ..Progress::default() };
        let whole = Progress { last_restart: Some("boom".into()), ..counts.clone() };
        for (header, wanted) in
            [("authorization: Bearer a", &whole), ("Authorization: Bearer b", &counts), ("Host: a", &counts)]
        {
            assert_eq!(shown(whole.clone(), Some("a"), &[header.into()]), *wanted);
        }
    }
}
