//! The operator's metrics and probes, over HTTP.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use kube::runtime::reflector::Store;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::cache::Watched;

const MAX_REQUEST_BYTES: u64 = 8 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);

type By<M> = Family<[(&'static str, String); 1], M>;

pub struct Metrics {
    registry: Registry,
    pub is_leader: Gauge,
    pub pass_seconds: Histogram,
    failed_passes: By<Counter>,
    writes: By<Counter>,
    jobs: By<Gauge>,
    stores: Mutex<Vec<Store<Watched>>>,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("shardkeep_operator");
        let (is_leader, pass_seconds) =
            (Gauge::default(), Histogram::new(exponential_buckets(0.005, 4.0, 8)));
        let (failed_passes, writes, jobs) = (By::default(), By::default(), By::default());
        registry.register("leader", "Whether this replica holds the lease", is_leader.clone());
        registry.register("pass_seconds", "Time taken by one look at one job", pass_seconds.clone());
        registry.register("failed_passes", "Looks that failed", failed_passes.clone());
        registry.register(
            "writes",
            "Writes to the API server, other than of events and the lease",
            writes.clone(),
        );
        registry.register("jobs", "TrainingJobs", jobs.clone());
        Self { registry, is_leader, pass_seconds, failed_passes, writes, jobs, stores: Mutex::default() }
    }

    pub fn count_failure(&self, cause: &str) {
        self.failed_passes.get_or_create(&[("cause", cause.into())]).inc();
    }

    pub fn count_write(&self, action: &str) {
        self.writes.get_or_create(&[("action", action.into())]).inc();
    }

    pub fn count_jobs_in(&self, store: Store<Watched>) {
        self.stores.lock().unwrap_or_else(PoisonError::into_inner).push(store);
    }

    fn encode(&self) -> io::Result<String> {
        self.jobs.clear();
        for job in self.stores.lock().unwrap_or_else(PoisonError::into_inner).iter().flat_map(Store::state) {
            let phase =
                job.0.as_ref().map(|job| job.status.as_ref().map(|status| status.phase).unwrap_or_default());
            self.jobs
                .get_or_create(&[("phase", phase.map_or("Unreadable".into(), |phase| format!("{phase:?}")))])
                .inc();
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).map_err(io::Error::other)?;
        Ok(text)
    }
}

/// The operator has one thread, so an answer to `/healthz` also shows that nothing blocks it.
pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => _ = tokio::spawn(timeout(TIMEOUT, respond(stream, metrics.clone()))),
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn respond(mut stream: TcpStream, metrics: Arc<Metrics>) -> io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let (status, body) = match request.split([' ', '?']).nth(1) {
        Some("/healthz") => ("200 OK", String::new()),
        Some("/metrics") => ("200 OK", metrics.encode()?),
        _ => ("404 Not Found", String::new()),
    };
    let headers = format!("Content-Type: {}\r\nContent-Length: {}", shardkeep_pod::METRICS_TYPE, body.len());
    stream.write_all(format!("HTTP/1.0 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await
}
