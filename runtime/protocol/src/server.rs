//! Serves connections on threads of their own, without letting callers use up the process.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// After a failed `accept`, most likely for lack of file descriptors.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Hands each connection to `serve` for ever. While `limit` are being served, more are closed at once.
pub fn serve_each<S: Send + 'static>(
    accept: impl Fn() -> io::Result<S>,
    limit: usize,
    serve: impl Fn(S) + Send + Sync + 'static,
) -> ! {
    // Each thread holds one reference, so the count of references is the count of threads.
    let serve = Arc::new(serve);
    loop {
        match accept() {
            Ok(stream) if Arc::strong_count(&serve) <= limit => {
                let serve = serve.clone();
                // With no thread to be had the connection is closed, as when past the limit.
                _ = thread::Builder::new().spawn(move || serve(stream));
            }
            Ok(_) => {}
            Err(_) => thread::sleep(RETRY_PAUSE),
        }
    }
}

/// The same for callers that anyone may send: each goes through `vet` and, if that succeeds, to `admit`.
///
/// Past `limit` at once, the address with the most loses its oldest. So no caller can keep another out.
pub fn serve_strangers<T>(
    listener: &TcpListener,
    limit: usize,
    vet: impl Fn(&TcpStream) -> io::Result<T> + Send + Sync + 'static,
    admit: impl Fn(T, TcpStream) + Send + Sync + 'static,
) -> ! {
    let waiting = Arc::new(Mutex::new(BTreeMap::<(IpAddr, Instant), TcpStream>::new()));
    let accept = || {
        let (stream, address) = listener.accept()?;
        let (key, mut waiting) =
            ((address.ip(), Instant::now()), waiting.lock().unwrap_or_else(PoisonError::into_inner));
        waiting.insert(key, stream.try_clone()?);
        if waiting.len() > limit {
            let keys: Vec<_> = waiting.keys().copied().collect();
            let greediest =
                keys.chunk_by(|a, b| a.0 == b.0).min_by_key(|calls| (usize::MAX - calls.len(), calls[0].1));
            if let Some(oldest) = greediest.and_then(|calls| waiting.remove(&calls[0])) {
                _ = oldest.shutdown(Shutdown::Both);
            }
        }
        Ok((key, stream))
    };
    let waiting = waiting.clone();
    // Threads whose caller was closed take a moment to end.
    serve_each(accept, 4 * limit, move |(key, stream)| {
        let vetted = vet(&stream);
        if waiting.lock().unwrap_or_else(PoisonError::into_inner).remove(&key).is_some() {
            _ = vetted.map(|vetted| admit(vetted, stream));
        }
    })
}

/// A stream with one deadline for everything, which a caller cannot stretch by sending a byte at a time.
#[derive(Debug)]
pub struct WithDeadline<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> WithDeadline<'a> {
    /// Gives `stream` `timeout` from now. It keeps a timeout of its own afterwards.
    pub fn new(stream: &'a TcpStream, timeout: Duration) -> Self {
        Self { stream, deadline: Instant::now() + timeout }
    }

    fn remaining(&self) -> io::Result<Duration> {
        let remaining = self.deadline.saturating_duration_since(Instant::now());
        if remaining.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(remaining) }
    }
}

impl Read for WithDeadline<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.remaining()?))?;
        self.stream.read(buffer)
    }
}

impl Write for WithDeadline<'_> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.remaining()?))?;
        self.stream.write(buffer)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
