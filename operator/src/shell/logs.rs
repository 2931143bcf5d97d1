//! Keeps the log of a pod that is being deleted, since its node is about to remove it.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::AsyncReadExt;
use futures::channel::oneshot;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{LogParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use shardkeep_crds::TrainingJob;
use tokio::time::{sleep, timeout};

use super::cache::Cache;
use crate::names::OPERATOR;
use crate::objects;
use crate::policy::logs::{KEPT_GENERATIONS, MAX_LINES, Tail};
use crate::view::{PodView, State};

/// How long a stopped pod's deletion waits for its log, and how long a log may go on after its pod has gone.
const PATIENCE: Duration = Duration::from_secs(3);

/// The field manager of an empty log, which therefore conflicts with one that has been kept.
const HESITANT: &str = "shardkeep-operator-empty-log";

const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
const WRITE_TRIES: usize = 3;

#[derive(Clone)]
pub struct Keeper {
    client: Client,
    pods: Cache<PodView>,
    /// The namespaces and names of the pods that it has begun on, until they have gone.
    begun: Arc<Mutex<HashSet<(String, String)>>>,
}

impl Keeper {
    pub fn new(client: Client, pods: Cache<PodView>) -> Self {
        Self { client, pods, begun: Arc::default() }
    }

    /// Begins on the job's pods that someone has deleted. A pass might come too late for them.
    pub fn notice(&self, job: &TrainingJob) {
        if job.metadata.deletion_timestamp.is_none() {
            self.pods
                .find(job, |pod| pod.deleted.is_some())
                .into_iter()
                .for_each(|pod| _ = self.begin(job, pod));
        }
    }

    /// A pod that has stopped goes at once when it is deleted, so its log must be read first.
    pub async fn before_deleting(&self, job: &TrainingJob, name: &str) {
        for pod in self.pods.find(job, |pod| pod.name == name && pod.stopped) {
            _ = timeout(PATIENCE, self.begin(job, pod)).await;
        }
    }

    /// The receiver is woken once the log has been written, or at once if it was begun before.
    fn begin(&self, job: &TrainingJob, pod: PodView) -> oneshot::Receiver<()> {
        let (key, (done, written)) =
            ((job.namespace().unwrap_or_default(), pod.name.clone()), oneshot::channel());
        if self.begun().insert(key.clone()) {
            let (keeper, job) = (self.clone(), job.clone());
            tokio::spawn(async move {
                keeper.keep(&job, &pod).await;
                drop(done);
                keeper.gone(&job, &pod).await;
                keeper.begun().remove(&key);
            });
        }
        written
    }

    async fn keep(&self, job: &TrainingJob, pod: &PodView) {
        let mut tail = Tail::new(job.spec.replicas);
        let error = tokio::select! {
            read = self.read(job, pod, &mut tail) => read.err(),
            () = self.gone(job, pod) => Some("its node did not answer".to_owned()),
        };
        let kept = tail.finish(error.filter(|_| pod.trainer != State::Waiting));
        let object = objects::kept_log(job, pod, pod.made_for % KEPT_GENERATIONS, &kept);
        for _ in 0..WRITE_TRIES {
            // An operator that ran before this one may have come in time.
            let replaces = !kept.log.is_empty();
            match timeout(WRITE_TIMEOUT, self.write(job, &object, replaces)).await {
                Ok(Ok(())) => return,
                Ok(Err(error)) => tracing::warn!(pod = pod.name, "cannot keep its log: {error}"),
                Err(_) => {
                    tracing::warn!(pod = pod.name, "cannot keep its log: the API server did not answer")
                }
            }
            sleep(PATIENCE).await;
        }
    }

    /// Until the trainer's container has ended.
    async fn read(&self, job: &TrainingJob, pod: &PodView, tail: &mut Tail) -> Result<(), String> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &job.namespace().unwrap_or_default());
        let container = job.spec.trainer().map(|trainer| trainer.name.clone());
        let tail_lines = Some(MAX_LINES as i64);
        let params = LogParams { container, timestamps: true, tail_lines, ..LogParams::default() };
        let (earlier, latest) =
            (LogParams { previous: true, ..params.clone() }, LogParams { follow: true, ..params });
        let (earlier, latest) =
            futures::future::join(pods.log_stream(&pod.name, &earlier), pods.log_stream(&pod.name, &latest))
                .await;
        let mut buffer = vec![0; 16 << 10];
        // Most containers have had no earlier life.
        for stream in earlier.ok().map(Ok).into_iter().chain([latest]) {
            let mut stream = std::pin::pin!(stream.map_err(|error| match error {
                kube::Error::Api(answer) => answer.message.clone(),
                error => error.to_string(),
            })?);
            while let length @ 1.. = stream.read(&mut buffer).await.map_err(|error| error.to_string())? {
                tail.push(&buffer[..length]);
            }
        }
        Ok(())
    }

    async fn write(&self, job: &TrainingJob, object: &serde_json::Value, replaces: bool) -> kube::Result<()> {
        let maps = Api::<ConfigMap>::namespaced(self.client.clone(), &job.namespace().unwrap_or_default());
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let params =
            if replaces { PatchParams::apply(OPERATOR).force() } else { PatchParams::apply(HESITANT) };
        match maps.patch_metadata(name, &params, &Patch::Apply(object)).await {
            Err(kube::Error::Api(answer)) if answer.is_conflict() => Ok(()),
            written => written.map(drop),
        }
    }

    async fn gone(&self, job: &TrainingJob, pod: &PodView) {
        while !self.pods.find(job, |known| known.name == pod.name).is_empty() {
            sleep(PATIENCE).await;
        }
        sleep(PATIENCE).await;
    }

    fn begun(&self) -> MutexGuard<'_, HashSet<(String, String)>> {
        self.begun.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
