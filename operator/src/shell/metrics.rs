//! The operator's metrics and probes, over HTTP.

use std::collections::VecDeque;
use std::future::ready;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use kube::runtime::reflector::Store;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use shardkeep_pod::METRICS_TYPE;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::cache::Watched;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 8 << 10;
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
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        // The oldest makes way, so that idle connections cannot keep kubelet's probe out.
        open.retain(|connection| !connection.is_finished());
        if open.len() == MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let metrics = metrics.clone();
        let service = service_fn(move |request| ready(respond(request.uri().path(), &metrics)));
        let connection = Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        open.push_back(tokio::spawn(timeout(TIMEOUT, connection)));
    }
}

fn respond(path: &str, metrics: &Metrics) -> io::Result<Response<String>> {
    let (status, body) = match path {
        "/healthz" => (StatusCode::OK, String::new()),
        "/metrics" => (StatusCode::OK, metrics.encode()?),
        _ => (StatusCode::NOT_FOUND, String::new()),
    };
    Response::builder().status(status).header(CONTENT_TYPE, METRICS_TYPE).body(body).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shell::polls::get;

    #[tokio::test]
    async fn idle_connections_are_capped_and_keep_no_request_out() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, Metrics::new().into()));
        let mut idle =
            Vec::from_iter((0..MAX_CONNECTIONS).map(|_| std::net::TcpStream::connect(address).unwrap()));
        assert!(get(address, "/metrics", "").await.unwrap().ends_with(b"# EOF\n"));
        idle[0].set_nonblocking(true).unwrap();
        assert_eq!(io::Read::read(&mut idle[0], &mut [0]).unwrap(), 0);
        assert!(get(address, "/other", "").await.unwrap_err().to_string().contains("404"));
    }
}
