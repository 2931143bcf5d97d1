//! What no watch tells: how far a sidecar has come, and why a pod does not start.

use std::collections::HashMap;
use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::Request;
use hyper::body::Bytes;
use hyper::client::conn::http1::handshake;
use hyper::header::{AUTHORIZATION, HOST};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use shardkeep_crds::TrainingJob;
use shardkeep_pod::{Progress, STATUS_PATH};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::names::STATUS_PORT;
use crate::view::{Cause, PodView};

/// Also the least time between two writes of a job's progress.
pub const POLL_PERIOD: Duration = Duration::from_secs(5);
const POLL_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 64 << 10;

/// Each job's latest answer. Without it, every status write would bring a pass, a poll and another write.
pub struct Recent<T>(Mutex<HashMap<String, (Instant, Option<T>)>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Recent<T> {
    /// No answer costs the job only the freshness of its status.
    pub async fn get(&self, job_uid: &str, poll: impl Future<Output = Option<T>>) -> Option<T> {
        let fresh = |at: &Instant| at.elapsed() < POLL_PERIOD;
        if let Some((_, answer)) = self.0.lock().await.get(job_uid).filter(|(at, _)| fresh(at)) {
            return answer.clone();
        }
        let answer = timeout(POLL_TIMEOUT, poll).await.ok().flatten();
        let mut answers = self.0.lock().await;
        // Jobs that are gone are dropped just before the map would grow.
        if answers.len() == answers.capacity() {
            answers.retain(|_, (at, _)| fresh(at));
        }
        answers.insert(job_uid.to_owned(), (Instant::now(), answer.clone()));
        answer
    }
}

/// When the sidecar of each pod whose node has gone silent last answered.
#[derive(Default)]
pub struct LastAnswers(Mutex<HashMap<String, HashMap<String, Timestamp>>>);

impl LastAnswers {
    /// Asks the sidecars of such pods, since their kubelets may only be cut off from the API server. Says whether
    /// there are any.
    pub async fn ask(&self, job_uid: &str, pods: &mut [PodView]) -> bool {
        let before = self.0.lock().await.remove(job_uid).unwrap_or_default();
        let silent =
            pods.iter_mut().filter(|pod| pod.silent_since.is_some() && !pod.stopped).map(async |pod| {
                let answers = match pod.ip {
                    Some(ip) => timeout(POLL_TIMEOUT, progress(ip, job_uid))
                        .await
                        .is_ok_and(|answer| answer.is_some()),
                    None => false,
                };
                let last = if answers { Some(Timestamp::now()) } else { before.get(&pod.name).copied() };
                pod.hear(answers, last);
                last.map(|at| (pod.name.clone(), at))
            });
        let heard = futures::future::join_all(silent).await;
        let has_silent = !heard.is_empty();
        if has_silent {
            self.0.lock().await.insert(job_uid.to_owned(), heard.into_iter().flatten().collect());
        }
        has_silent
    }
}

pub async fn progress(ip: IpAddr, token: &str) -> Option<Progress> {
    serde_json::from_slice(&get(SocketAddr::new(ip, STATUS_PORT), STATUS_PATH, token).await.ok()?).ok()
}

/// Kubelet tells of a volume that it cannot mount only in an event.
pub async fn warning(client: &Client, job: &TrainingJob, pod: &str) -> Option<Cause> {
    let events = Api::<Event>::namespaced(client.clone(), &job.namespace()?);
    let about = ListParams::default()
        .fields(&format!("involvedObject.name={pod},type=Warning,reason!=FailedScheduling"));
    let latest =
        events.list(&about).await.ok()?.items.into_iter().max_by_key(|event| event.last_timestamp.clone())?;
    Some(Cause::new(&latest.reason?, format!("pod {pod}: {}", latest.message?)))
}

pub async fn get(
    address: SocketAddr,
    path: &str,
    token: &str,
) -> Result<Bytes, Box<dyn Error + Send + Sync>> {
    let (mut sender, connection) = handshake(TokioIo::new(TcpStream::connect(address).await?)).await?;
    // It ends with the sender, so also at a timeout.
    tokio::spawn(connection);
    let request =
        Request::get(path).header(HOST, address.to_string()).header(AUTHORIZATION, format!("Bearer {token}"));
    let answer = sender.send_request(request.body(String::new())?).await?;
    if !answer.status().is_success() {
        return Err(answer.status().to_string().into());
    }
    Ok(Limited::new(answer.into_body(), MAX_ANSWER_BYTES).collect().await?.to_bytes())
}
