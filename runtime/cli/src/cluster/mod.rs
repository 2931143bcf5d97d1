//! `shardkeep logs`, and the same for a job that has just been submitted.

mod kubectl;
mod pods;
mod reader;

use std::thread;
use std::time::{Duration, Instant};

pub use kubectl::{ClusterArgs, Kubectl};
use reader::Reader;
use shardkeep_crds::{Phase, TrainingJob, TrainingJobStatus};
use shardkeep_pod::Progress;
use signal_hook::consts::SIGPIPE;

use crate::console::{Console, Message, OutputArgs, Printer, describe, stdout_is_closed};
use crate::launch::JOB_FAILED;
use crate::launch::project::PARTS_VOLUME;
use crate::{Error, Result};

const INTERVAL: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(50);

/// How long the pods of a finished job are followed. The operator deletes them sooner.
const ENDING_TIME: Duration = Duration::from_secs(30);

/// How long the operator may take to give a job a status, or a node to find its project, before the user is told.
const START_TIME: Duration = Duration::from_secs(20);

/// How long a command that was stopped waits for a slow reader of its last output.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The TrainingJob
    name: String,
    /// Go on until the job ends, and exit with its result
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn main(args: &Args) -> Result<u8> {
    // As kubectl prints and takes it.
    let named = args.name.split_once('/').filter(|(kind, _)| kind.to_lowercase().starts_with("trainingjob"));
    let name = named.map_or(args.name.as_str(), |(_, name)| name);
    show(&Kubectl::new(&args.cluster)?, name, &args.output, args.follow)
}

/// Shows a job's output, and returns the exit status.
pub fn show(kubectl: &Kubectl, name: &str, output: &OutputArgs, follows: bool) -> Result<u8> {
    let job = get(kubectl, name).map_err(|why| Error::Cluster(format!("cannot read the job: {why}")))?;
    let job = job.ok_or_else(|| {
        Error::Input(format!(
            "there is no job {name} in this namespace; `kubectl get trainingjobs -A` lists them all"
        ))
    })?;
    let ranks_per_pod = job.spec.ranks_per_pod.max(1) as usize;
    let ranks = job.spec.replicas.max(1) as usize * ranks_per_pod;
    output.check(ranks)?;
    let printer = Printer::start(output, ranks)?;
    let reader = Reader::new(kubectl, printer.console.clone(), ranks_per_pod, output.rank);
    let ended = watch(kubectl, job, reader, &printer.console, follows);

    let stop = kubectl.take_stop().or(stdout_is_closed().then_some(SIGPIPE as u8));
    let told = match stop {
        Some(signal) => {
            let flags: String = kubectl.flags().map(|flag| format!(" {flag}")).collect();
            let detached = format!(
                "detached, and the job goes on. `shardkeep logs --follow {name}{flags}` follows it, and \
                 `kubectl delete trainingjob {name}{flags}` ends it"
            );
            Ok((
                (follows && !ended.is_ok_and(|status| status.phase.is_finished())).then_some(detached),
                128 + signal,
            ))
        }
        None => ended.map(|status| (verdict(&status), (follows && status.phase == Phase::Failed).into())),
    };
    let deadline = stop.map(|_| Instant::now() + DRAIN_TIMEOUT);
    let gives_up = || kubectl.is_stopping() || deadline.is_some_and(|deadline| Instant::now() > deadline);
    printer.finish(told.as_ref().ok().and_then(|(verdict, _)| verdict.clone()), gives_up);
    Ok(told?.1)
}

fn get(kubectl: &Kubectl, name: &str) -> std::result::Result<Option<TrainingJob>, String> {
    kubectl.get(&[&format!("trainingjobs.shardkeep.dev/{name}")])
}

/// Returns the last status that it has seen.
fn watch(
    kubectl: &Kubectl,
    mut job: TrainingJob,
    mut reader: Reader<'_>,
    console: &Console,
    follows: bool,
) -> Result<TrainingJobStatus> {
    let (name, start) = (job.metadata.name.clone().unwrap_or_default(), Instant::now());
    let (mut said, mut ended_at, mut trouble) = (None, None, None);
    loop {
        let status = job.status.clone().unwrap_or_default();
        let looked = reader.pods(&job).and_then(|pods| {
            let is_last = !follows
                || status.phase.is_finished()
                    && (pods.values().all(|pod| !pod.is_running)
                        || ended_at.get_or_insert_with(Instant::now).elapsed() > ENDING_TIME);
            reader.catch_up(&job, &pods, is_last).map(|()| is_last)
        });
        let news = match looked {
            _ if kubectl.is_stopping() => return Ok(status),
            Err(why) if !follows => return Err(Error::Cluster(format!("cannot read the job's pods: {why}"))),
            Ok(true) if status.phase.is_finished() => return Ok(status),
            looked => match looked.err().or(trouble.take()) {
                Some(why) => Some(format!("cannot look at the job, and will keep trying: {why}")),
                None => wait(&status, start.elapsed()),
            },
        };
        if news != said {
            news.iter().for_each(|news| console.say(news));
            said = news;
        }
        if !follows {
            return Ok(status);
        }
        console.send(Message::Progress(progress(&status).into()));

        let next = Instant::now() + INTERVAL;
        while Instant::now() < next {
            if kubectl.is_stopping() || stdout_is_closed() {
                return Ok(status);
            }
            thread::sleep(POLL);
        }
        match get(kubectl, &name).map(|found| found.filter(|found| found.metadata.uid == job.metadata.uid)) {
            Ok(Some(found)) => job = found,
            // As after its `ttlSecondsAfterFinished`.
            Ok(None) if status.phase.is_finished() => return Ok(status),
            Ok(None) => {
                return Err(Error::Cluster(format!(
                    "the job {name} has been deleted, so its result is not known"
                )));
            }
            Err(why) => trouble = Some(why),
        }
    }
}

/// Why the job is not training, if it is not.
fn wait(status: &TrainingJobStatus, watched: Duration) -> Option<String> {
    match (status.phase, status.condition("Running")) {
        // The project is sent just after the job, so a quick node has to look twice.
        (Phase::Pending, Some(why)) if why.message.contains(PARTS_VOLUME) && watched < START_TIME => {
            Some("the job waits: Starting: the nodes are fetching the project".into())
        }
        (Phase::Pending | Phase::Suspended, Some(why)) => {
            Some(format!("the job waits: {}: {}", why.reason, why.message))
        }
        (Phase::Pending, None) if watched > START_TIME => Some(
            "the job waits: no operator has taken it up; see that one runs and watches this namespace".into(),
        ),
        _ => None,
    }
}

fn progress(status: &TrainingJobStatus) -> Progress {
    let TrainingJobStatus { step, skipped_steps, millionths_done, restarts, .. } = *status;
    let message = status.condition("Running").map(|running| running.message.clone());
    let waiting = message.filter(|message| status.phase == Phase::Running && message.contains("is waiting"));
    let metrics = status.metrics.clone();
    Progress { step, skipped_steps, millionths_done, restarts, metrics, waiting, ..Progress::default() }
}

fn verdict(status: &TrainingJobStatus) -> Option<String> {
    match (status.phase, status.condition("Failed")) {
        (Phase::Complete, _) => Some(format!("the job is complete at {}", describe(&progress(status)))),
        (_, failed) => failed.map(|failed| format!("{JOB_FAILED}{}: {}", failed.reason, failed.message)),
    }
}
