//! `shardkeep run`: does on one machine what the operator and kubelet do on a cluster.

mod containers;
mod debugger;
mod gpus;
mod pods;
mod progress;
mod relay;

use std::ffi::OsString;
use std::thread;
use std::time::{Duration, Instant};

use containers::Containers;
use debugger::Debugger;
use pods::{Pods, Process};
use relay::Relay;
use shardkeep_pod::{Breakdowns, Failure, Loss, Outcome, reason};
use signal_hook::consts::{SIGINT, SIGPIPE};

use crate::console::{self, Console, Printer, describe, stdout_is_closed};
use crate::events::{Events, signal_name};
use crate::family::{Exit, Family};
use crate::job::JobArgs;
use crate::launch::{JOB_FAILED, command};
use crate::sidecar::Addresses;
use crate::{Error, Result, launch};

/// How long the sidecars may take to start listening.
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// How long the launchers have to stop by themselves.
const STOP_TIMEOUT: Duration = launch::STOP_TIMEOUT.saturating_add(Duration::from_secs(4));

/// How long a job that was stopped waits for a slow reader of its last output.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

const TICK: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(2);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    output: console::OutputArgs,
    /// The trainer's command, in place of the template's
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// How a run ended.
#[allow(clippy::large_enum_variant, reason = "a run has one")]
enum End {
    Job(Outcome),
    Stopped(i32),
    /// In the debugger.
    Quit,
    /// After so many seconds.
    Overdue(u32),
}

pub fn main(program: &[OsString], args: Args) -> Result<u8> {
    let (spec, settings) = args.job.load()?;
    if spec.suspend {
        return Err(Error::Input(
            "the job has suspend: true, so nothing would run; add --set suspend=false".into(),
        ));
    }
    let containers = Containers::new(&spec, args.command)?;
    command::check(&containers.command, &spec, &settings)?;
    let ranks = settings.world_size() as usize;
    args.output.check(ranks)?;

    let (events, family) = (Events::new()?, Family::new()?);
    let printer = Printer::start(&args.output, ranks)?;
    let mut relay = Relay::new(printer.console.clone());
    let mut pods = Pods::new(program, settings, spec.policy(), containers, &mut relay)?;
    let end = supervise(&mut pods, &events, &family, &printer.console, spec.active_deadline_seconds);
    // Only sidecars are left, unless a launcher was killed or is stuck.
    family.kill();
    drop(pods);

    let deadline = (!matches!(end, Ok(End::Job(_)))).then(|| Instant::now() + DRAIN_TIMEOUT);
    let gives_up = || events.is_stopping() || deadline.is_some_and(|deadline| Instant::now() > deadline);
    while !relay.is_drained() && !gives_up() {
        thread::sleep(POLL);
    }
    let told = end.map(End::told);
    printer.finish(told.as_ref().ok().map(|(verdict, _)| verdict.clone()), gives_up);
    Ok(told?.1)
}

impl End {
    /// The last message, and the exit status.
    fn told(self) -> (String, u8) {
        let stopped = |why: &str, signal: i32| {
            (format!("the job was stopped: {}: {why}", reason::INTERRUPTED), 128 + signal as u8)
        };
        match self {
            Self::Job(Outcome { progress, failure: None }) => {
                (format!("the job is complete at {}", describe(&progress)), 0)
            }
            Self::Job(Outcome { failure: Some(failure), .. }) => (format!("{JOB_FAILED}{failure}"), 1),
            Self::Overdue(seconds) => (format!("{JOB_FAILED}{}", Failure::deadline_exceeded(seconds)), 1),
            Self::Stopped(signal) => stopped(&signal_name(signal), signal),
            Self::Quit => stopped("the debugger at a breakpoint() was quit, or had no more input", SIGINT),
        }
    }
}

/// Runs the job until every launcher has exited, or has had its time to.
fn supervise(
    pods: &mut Pods,
    events: &Events<(usize, Addresses)>,
    family: &Family,
    console: &Console,
    most_seconds: Option<u32>,
) -> Result<End> {
    let debugger = Debugger::listen(&pods.debugger_socket(), console.clone())?;
    let (mut active, mut counted) = (Duration::ZERO, Instant::now());
    (0..pods.count()).try_for_each(|pod| pods.start_sidecar(pod, events))?;
    let mut deadline = Some(Instant::now() + START_TIMEOUT);
    let (mut outcomes, mut stopped, mut _display) = (Vec::new(), None, None);
    let mut breakdowns = Breakdowns::default();
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        if let Some((pod, addresses)) = events.next(TICK)
            && let Some(all) =
                pods.listening(pod, addresses).filter(|_| stopped.is_none() && outcomes.is_empty())
        {
            pods.start_generation(&all)?;
            _display = Some(progress::show(all.iter().map(|pod| pod.status).collect(), console.clone())?);
            deadline = None;
        }
        pods.set_paused(debugger.is_in_use())?;
        let passed = std::mem::replace(&mut counted, Instant::now()).elapsed();
        active += if pods.policy.is_paused { Duration::ZERO } else { passed };
        let overdue =
            most_seconds.filter(|&seconds| outcomes.is_empty() && active.as_secs() >= seconds.into());
        match (&stopped, events.take_stop()) {
            // A second Ctrl-C does not wait.
            (Some(_), Some(_)) => break,
            (None, None) if debugger.has_quit() => {
                stopped = Some(End::Quit);
                pods.stop_launchers();
            }
            (None, signal) if signal.is_some() || overdue.is_some() || stdout_is_closed() => {
                stopped = Some(overdue.map_or(End::Stopped(signal.unwrap_or(SIGPIPE)), End::Overdue));
                pods.stop_launchers();
            }
            _ => {}
        }
        for (pid, exit) in family.reap() {
            let Some((pod, process)) = pods.exited(pid) else { continue };
            let goes_on = stopped.is_none() && outcomes.is_empty();
            match consequence(pod, process, exit, pods.take_outcome(pod, process), pods.has_launcher(pod)) {
                Consequence::End(outcome) => outcomes.push((pod, outcome)),
                Consequence::Relaunch if goes_on => pods.start_launcher(pod)?,
                Consequence::Replace(Outcome { progress, failure }) if goes_on => {
                    pods.past.learn(&progress);
                    // Pods that go together are one breakdown.
                    let loss = failure.filter(|_| deadline.is_none()).map(|end| Loss::of(pod, &end));
                    let (step, max_restarts) = (pods.past.step, pods.policy.max_restarts);
                    if let Some(Err(failure)) = loss.map(|loss| breakdowns.charge(&loss, step, max_restarts))
                    {
                        outcomes.push((pod, Outcome { progress, failure: Some(failure) }));
                        pods.stop_launchers();
                    } else {
                        pods.start_sidecar(pod, events)?;
                        deadline = Some(Instant::now() + START_TIMEOUT);
                    }
                }
                // The others may be waiting for it.
                Consequence::Relaunch | Consequence::Replace(_) if stopped.is_none() => pods.stop_launchers(),
                _ => {}
            }
        }
        if (stopped.is_some() || !outcomes.is_empty()) && !pods.has_launchers() {
            break;
        }
        // A last checkpoint may take any time.
        let is_ending = stopped.is_some() || outcomes.iter().any(|(_, outcome)| outcome.failure.is_some());
        if is_ending && (pods.policy.checkpoint.is_none() || !outcomes.is_empty()) {
            deadline = deadline.into_iter().chain([Instant::now() + STOP_TIMEOUT]).min();
        }
    }
    Ok(stopped.unwrap_or_else(|| End::Job(verdict(outcomes))))
}

/// What the exit of a pod's process means.
#[derive(Debug, PartialEq)]
enum Consequence {
    Nothing,
    /// The launcher was killed, and its sidecar waits for another.
    Relaunch,
    /// The pod has ended, but not the job.
    Replace(Outcome),
    End(Outcome),
}

/// `written` is the launcher's account of it.
fn consequence(
    pod: usize,
    process: Process,
    exit: Exit,
    written: Option<Outcome>,
    has_launcher: bool,
) -> Consequence {
    let message = match (process, exit, written) {
        (Process::Launcher, _, Some(outcome)) if outcome.failure.as_ref().is_none_or(Failure::ends_job) => {
            return Consequence::End(outcome);
        }
        (Process::Launcher, _, Some(outcome)) => return Consequence::Replace(outcome),
        (Process::Launcher, Exit::Signal(_), None) => return Consequence::Relaunch,
        (Process::Launcher, ..) => format!("the launcher of pod {pod} {exit}"),
        // The launcher will notice.
        (Process::Sidecar, ..) if has_launcher => return Consequence::Nothing,
        (Process::Sidecar, ..) => format!("the sidecar of pod {pod} {exit} as it started"),
    };
    Consequence::End(failed(reason::RUNTIME_FAILED, message))
}

fn failed(reason: &str, message: String) -> Outcome {
    Outcome { failure: Some(Failure::new(reason, message)), ..Outcome::default() }
}

/// A launcher succeeds only once every rank has finished; then pod 0 has rank 0's metrics. Else the first failure.
fn verdict(outcomes: Vec<(usize, Outcome)>) -> Outcome {
    let complete =
        outcomes.iter().filter(|(_, outcome)| outcome.failure.is_none()).min_by_key(|(pod, _)| *pod);
    complete.or(outcomes.first()).map(|(_, outcome)| outcome.clone()).unwrap_or_else(|| {
        failed(
            reason::RUNTIME_FAILED,
            format!("the sidecars did not start listening in {} s", START_TIMEOUT.as_secs()),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launcher_that_exits_with_no_outcome_fails_the_job_and_a_killed_one_is_started_again() {
        let after = |exit| consequence(1, Process::Launcher, exit, None, false);
        let failure = failed(reason::RUNTIME_FAILED, "the launcher of pod 1 exited with code 0".into());
        assert_eq!(
            (after(Exit::Code(0)), after(Exit::Signal(9))),
            (Consequence::End(failure), Consequence::Relaunch)
        );
    }

    #[test]
    fn the_first_failure_is_the_verdict() {
        let lost = |pod| (pod, failed(reason::STATE_LOST, format!("pod {pod}")));
        assert_eq!(verdict(vec![lost(2), lost(1)]), lost(2).1);
    }

    #[test]
    fn a_job_in_which_nothing_ran_is_not_complete() {
        assert!(verdict(Vec::new()).failure.is_some());
    }
}
