//! The objects that jobs own, watched by label and kept by owner, so a pass reads only its own job's.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::StreamExt;
use futures::channel::mpsc::UnboundedSender;
use kube::core::DeserializeGuard;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::{self, Event};
use kube::runtime::{WatchStreamExt, watcher as watch};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use shardkeep_crds::TrainingJob;
use tokio::sync::Notify;

use crate::names::JOB_LABEL;

/// How soon a dead connection is noticed.
const WATCH_TIMEOUT_SECONDS: u32 = 60;

/// A job that cannot be read must not stop the watch of the others.
pub type Watched = DeserializeGuard<TrainingJob>;

/// By the name of a job and then of an object, each with the uid of its job: a deleted one's may linger.
type ByOwner<V> = HashMap<ObjectRef<Watched>, BTreeMap<String, (String, V)>>;

pub fn watch_config() -> watcher::Config {
    watcher::Config::default().timeout(WATCH_TIMEOUT_SECONDS)
}

/// A `V` for each object of one kind.
#[derive(Clone)]
pub struct Cache<V>(Arc<Mutex<ByOwner<V>>>);

impl<V: Clone + PartialEq + Send + 'static> Cache<V> {
    /// Returns once the cache is full. From then on, it sends to `wake` each job whose views change.
    pub async fn watch<K>(
        api: Api<K>,
        view: fn(&K) -> Option<V>,
        wake: UnboundedSender<ObjectRef<Watched>>,
    ) -> Self
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let (cache, filled) = (Self(Arc::default()), Arc::new(Notify::new()));
        let (writer, report_filled) = (Self(cache.0.clone()), filled.clone());
        let mut events = watch(api, watch_config().labels(JOB_LABEL)).default_backoff().boxed();
        tokio::spawn(async move {
            let mut listing = ByOwner::new();
            while let Some(event) = events.next().await {
                let changed = match event {
                    Ok(Event::Apply(object)) => {
                        Vec::from_iter(update(&mut writer.lock(), &object, view(&object)))
                    }
                    Ok(Event::Delete(object)) => Vec::from_iter(update(&mut writer.lock(), &object, None)),
                    Ok(Event::Init) => {
                        listing.clear();
                        continue;
                    }
                    Ok(Event::InitApply(object)) => {
                        update(&mut listing, &object, view(&object));
                        continue;
                    }
                    Ok(Event::InitDone) => {
                        let mut current = writer.lock();
                        let previous = std::mem::replace(&mut *current, std::mem::take(&mut listing));
                        report_filled.notify_one();
                        previous.into_keys().chain(current.keys().cloned()).collect()
                    }
                    Err(error) => {
                        tracing::warn!("cannot watch {}: {error}", K::plural(&()));
                        continue;
                    }
                };
                if changed.into_iter().any(|job| wake.unbounded_send(job).is_err()) {
                    break;
                }
            }
        });
        filled.notified().await;
        cache
    }

    /// The views of what `job` owns.
    pub fn of(&self, job: &TrainingJob) -> Vec<V> {
        self.find(job, |_| true)
    }

    /// Those of them that pass.
    pub fn find(&self, job: &TrainingJob, passes: impl Fn(&V) -> bool) -> Vec<V> {
        let name = ObjectRef::new(&job.name_any()).within(&job.namespace().unwrap_or_default());
        self.select(&name, |owner, view| Some(owner) == job.metadata.uid.as_deref() && passes(view))
    }

    /// The views of what the jobs of this name own, or owned, whose uid passes.
    pub fn owned_by(&self, job: &ObjectRef<Watched>, passes: impl Fn(&str) -> bool) -> Vec<V> {
        self.select(job, |uid, _| passes(uid))
    }

    fn select(&self, job: &ObjectRef<Watched>, passes: impl Fn(&str, &V) -> bool) -> Vec<V> {
        let all = self.lock();
        let views = all.get(job).into_iter().flat_map(BTreeMap::values);
        views.filter(|(uid, view)| passes(uid, view)).map(|(_, view)| view.clone()).collect()
    }

    fn lock(&self) -> MutexGuard<'_, ByOwner<V>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Sets or removes an object's view, and returns its owner if that changed anything.
fn update<V: Clone + PartialEq>(
    all: &mut ByOwner<V>,
    object: &impl Resource,
    view: Option<V>,
) -> Option<ObjectRef<Watched>> {
    let job = object.owner_references().iter().find(|owner| owner.kind == TrainingJob::kind(&()))?;
    let owner = ObjectRef::new(&job.name).within(&object.namespace()?);
    let view = view.map(|view| (job.uid.clone(), view));
    let views = all.entry(owner.clone()).or_default();
    let before = match view.clone() {
        Some(view) => views.insert(object.name_any(), view),
        None => views.remove(&object.name_any()),
    };
    if views.is_empty() {
        all.remove(&owner);
    }
    (before != view).then_some(owner)
}
