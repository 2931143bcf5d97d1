//! Watches, API calls and timers around `policy`.

mod apply;
mod cache;
mod context;
mod key;
mod leader;
mod logs;
mod metrics;
mod pass;
mod polls;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{NamespaceResourceScope, PartialObjectMeta};
use kube::runtime::controller::{self, Action, Controller};
use kube::runtime::events::Recorder;
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Client, Resource};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout};

use self::cache::{Cache, Watched};
use self::context::Context;
use self::leader::Leadership;
use self::logs::Keeper;
use self::metrics::Metrics;
use self::pass::RETRY;
use self::polls::Recent;
use crate::names::OPERATOR;
use crate::objects::RuntimeDefaults;
use crate::policy::reason::UNREADABLE;
use crate::view::{Cause, Owned, PodView};

/// The client has no timeout of its own. Work that is cut short goes on in the next pass.
const PASS_TIMEOUT: Duration = Duration::from_secs(60);
/// Lets the events of a job's many pods share one pass.
const DEBOUNCE: Duration = Duration::from_millis(200);
const JOBS_AT_ONCE: u16 = 16;

/// How the operator is installed.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// The image of the sidecar, the launcher and the Python package
    #[arg(long)]
    image: String,
    /// When nodes pull that image
    #[arg(long, default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: String,
    /// A namespace to watch; repeat it for each [default: all]
    #[arg(long = "namespace", value_name = "NAME")]
    namespaces: Vec<String>,
    /// The Lease, in the operator's own namespace, that picks the replica that works. The Secret NAME-key beside it holds the operator's key
    #[arg(long, value_name = "NAME", default_value = OPERATOR)]
    lease: String,
    /// Where to serve /metrics and /healthz
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Gives each job a NetworkPolicy, in which these peers may read its sidecars' status and metrics
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    status_readers: Option<Value>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot write the status: {0}")]
    Status(#[from] kube::Error),
    #[error("the API server took more than {PASS_TIMEOUT:?}")]
    Timeout,
    #[error("the pass panicked; this is a bug in shardkeep")]
    Panic,
}

/// Reconciles TrainingJobs, once it leads, until SIGTERM or SIGINT.
#[tokio::main(flavor = "current_thread")]
pub async fn run(options: Options) -> Result<(), String> {
    let listen_for = |kind| signal(kind).map_err(|error| format!("cannot handle signals: {error}"));
    let (mut terminate, mut interrupt) =
        (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
    let mut stopped =
        std::pin::pin!(futures::future::select(Box::pin(terminate.recv()), Box::pin(interrupt.recv())));
    let config =
        kube::Config::infer().await.map_err(|error| format!("no cluster (set KUBECONFIG): {error}"))?;
    // The API server's Service is in the cluster's first IP family, as every pod's first address is.
    let is_ipv6 = config.cluster_url.host().is_some_and(|host| host.contains(':'));
    let listen: IpAddr = if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let client = Client::try_from(config).map_err(|error| format!("cannot make a client: {error}"))?;
    let listener = TcpListener::bind((listen, options.port)).await;
    let metrics = Arc::new(Metrics::new());
    tokio::spawn(metrics::serve(
        listener.map_err(|error| format!("cannot listen: {error}"))?,
        metrics.clone(),
    ));

    let mut leadership = tokio::select! {
        leadership = Leadership::acquire(client.clone(), &options.lease) => leadership,
        _ = &mut stopped => return Ok(()),
    };
    metrics.is_leader.set(1);
    let named = options.namespaces.iter().map(|name| Some(name.as_str()));
    let scopes = named.chain(options.namespaces.is_empty().then_some(None));
    let controls = scopes.map(|scope| control(&client, scope, &options, listen, &metrics).boxed_local());
    // Every action is safe to repeat, so stopping between any two is a clean stop.
    let ended = tokio::select! {
        _ = futures::future::select_all(controls) => Err("the watch ended".to_owned()),
        () = leadership.lost() => Err("another replica has taken the lease".to_owned()),
        _ = stopped => Ok(()),
    };
    leadership.release().await;
    ended
}

async fn control(
    client: &Client,
    namespace: Option<&str>,
    options: &Options,
    listen: IpAddr,
    metrics: &Arc<Metrics>,
) {
    let (wake, woken) = futures::channel::mpsc::unbounded();
    let budget = |budget: &PodDisruptionBudget| match budget.spec.as_ref()?.min_available {
        Some(IntOrString::Int(pods)) => pods.try_into().ok().map(Owned::DisruptionBudget),
        _ => None,
    };
    let roster = |_: &PartialObjectMeta<ConfigMap>| Some(Owned::Roster);
    // An empty cache would read as lost objects, so nothing is reconciled until all are full.
    let mut others = vec![
        Cache::watch(scoped(client, namespace), |_: &Service| Some(Owned::Service), wake.clone()).await,
        Cache::watch(scoped(client, namespace), roster, wake.clone()).await,
        Cache::watch(scoped(client, namespace), budget, wake.clone()).await,
    ];
    if options.status_readers.is_some() {
        let policy = |_: &NetworkPolicy| Some(Owned::NetworkPolicy);
        others.push(Cache::watch(scoped(client, namespace), policy, wake.clone()).await);
    }
    let pods = Cache::watch(scoped(client, namespace), PodView::of, wake).await;
    let context = Arc::new(Context {
        client: client.clone(),
        defaults: RuntimeDefaults {
            image: options.image.clone(),
            pull_policy: options.image_pull_policy.clone(),
            listen,
        },
        status_readers: options.status_readers.clone(),
        logs: Keeper::new(client.clone(), pods.clone()),
        pods,
        others,
        key: key::obtain(client, &format!("{}-key", options.lease)).await,
        last_answers: Default::default(),
        progress: Recent::default(),
        warnings: Recent::default(),
        recorder: Recorder::new(client.clone(), OPERATOR.into()),
        metrics: metrics.clone(),
        lacks_restart_rules: false.into(),
    });
    tracing::info!(namespace, image = options.image, "watching TrainingJobs");
    let controller = Controller::new(scoped::<Watched>(client, namespace), cache::watch_config());
    metrics.count_jobs_in(controller.store());
    let (jobs, logs) = (controller.store(), context.logs.clone());
    let woken = woken.inspect(move |job| {
        jobs.get(job).iter().flat_map(|job| &job.0).for_each(|job| logs.notice(job));
    });
    let settings = controller::Config::default().debounce(DEBOUNCE).concurrency(JOBS_AT_ONCE);
    let passes =
        controller.with_config(settings).reconcile_on(woken).run(guarded_pass, retry, context.clone());
    passes
        .for_each(|result| async {
            match result {
                Err(controller::Error::ObjectNotFound(job)) => {
                    let job = ObjectRef::new(&job.name).within(job.namespace.as_deref().unwrap_or_default());
                    _ = timeout(RETRY, apply::release_orphans(&job, None, &context)).await;
                }
                Err(controller::Error::QueueError(error)) => {
                    tracing::warn!("cannot watch TrainingJobs: {error}")
                }
                _ => {}
            }
        })
        .await;
}

async fn guarded_pass(job: Arc<Watched>, context: Arc<Context>) -> Result<Action, Error> {
    let pass = async {
        let is_deleted = job.meta().deletion_timestamp.is_some();
        let live = job.meta().uid.as_deref().filter(|_| !is_deleted);
        apply::release_orphans(&ObjectRef::from_obj(&*job), live, &context).await;
        match &job.0 {
            _ if is_deleted => {}
            Ok(job) => return pass::reconcile(job, &context).await,
            Err(invalid) => {
                let cause =
                    Cause::new(UNREADABLE, format!("the operator leaves this job alone: {}", invalid.error));
                pass::announce(&job.object_ref(&()), cause, true, &context).await;
            }
        }
        Ok(Action::await_change())
    };
    let start = Instant::now();
    let ended = timeout(PASS_TIMEOUT, AssertUnwindSafe(pass).catch_unwind()).await;
    context.metrics.pass_seconds.observe(start.elapsed().as_secs_f64());
    Ok(ended.map_err(|_| Error::Timeout)?.map_err(|_| Error::Panic)??)
}

fn retry(job: Arc<Watched>, error: &Error, context: Arc<Context>) -> Action {
    tracing::warn!(namespace = job.meta().namespace, job = job.meta().name, "{error}");
    let (cause, pause) = match error {
        Error::Status(_) => ("status", RETRY),
        Error::Timeout => ("timeout", RETRY),
        Error::Panic => ("panic", PASS_TIMEOUT),
    };
    context.metrics.count_failure(cause);
    Action::requeue(pause)
}

fn scoped<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
    client: &Client,
    namespace: Option<&str>,
) -> Api<K> {
    namespace.map_or_else(|| Api::all(client.clone()), |namespace| Api::namespaced(client.clone(), namespace))
}
