//! `shardkeep launch`: starts and restarts a pod's trainers, tells the sidecar how they exit, and ends with the job.

mod args;
pub mod command;
mod exit_file;
mod liveness;
mod output;
pub mod project;
mod report;
mod standby;
mod trainer;
mod unpack;

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

pub use args::Args;
use command::{Job, Script};
use liveness::SILENCE_LIMIT;
use project::Delivery;
use rustix::process::{Pid, Signal, kill_process};
use shardkeep_pod::{Failure, Outcome, Progress, reason};
use shardkeep_protocol::{Assignment, Connection, FromLauncher, Hello, ToLauncher};
use standby::Standby;
use trainer::{Launch, Trainer};
pub use trainer::{prepend, threads_per_rank};

use crate::events::{Events, signal_name};
use crate::family::{self, Family, TERM_TIMEOUT};
use crate::{Result, cannot, room, say};

/// How long the sidecar may take to create its socket.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);

/// Python writes its stacks from the signal's handler, so it only has to be scheduled.
const DUMP_TIME: Duration = Duration::from_millis(500);

/// A trainer that is blocked on the sidecar is sent the failure. This is its time to raise it.
const GRACE: Duration = Duration::from_secs(2);

/// The longest that a launcher takes from the end of its job to its last SIGKILL.
pub const STOP_TIMEOUT: Duration = GRACE.saturating_add(TERM_TIMEOUT);

/// When a wait is first explained. Each later notice comes after twice as long.
const FIRST_NOTICE: Duration = Duration::from_secs(15);

/// How a pod's log starts the first line of the job's failure, and its other lines, after `shardkeep: `.
pub const JOB_FAILED: &str = "the job failed: ";
pub const FAILURE_LINES: &str = "| ";

const TICK: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(10);

#[allow(clippy::large_enum_variant, reason = "a launcher gets only a few")]
enum News {
    Connected(Arc<Connection>),
    Message(ToLauncher),
    Lost(Failure),
}

struct Launcher<'a> {
    args: &'a Args,
    events: Events<News>,
    family: Family,
    sidecar: Option<Arc<Connection>>,
    /// The sidecar's process, if this one started it.
    hosted: Option<Pid>,
    trainers: Vec<Trainer>,
    /// What the trainers were last started with.
    started: Option<(Script, Assignment)>,
    standby: Option<Standby>,
    project: Option<Delivery>,
    /// The last that the sidecar has told, in case it dies.
    progress: Progress,
    /// Set once the launcher has been told to stop, and has sent the trainers SIGTERM.
    interruption: Option<Failure>,
}

pub fn main(args: Args) -> Result<u8> {
    let (events, family) = (Events::new()?, Family::new()?);
    args.supervisor.map(family::follow).transpose()?;
    let project = match Delivery::receive() {
        Ok(project) => project,
        Err(failure) => {
            let outcome = Outcome { failure: Some(failure), ..Outcome::default() };
            return end(&args, &outcome, || ());
        }
    };
    let (socket, is_local) = (args.socket.clone(), args.supervisor.is_some());
    events.feed(move |tell| tell(News::Lost(listen(&socket, is_local, tell))))?;

    let mut launcher = Launcher {
        args: &args,
        events,
        family,
        sidecar: None,
        hosted: host_sidecar(&args.sidecar)?,
        trainers: Vec::new(),
        started: None,
        standby: None,
        project,
        progress: Progress::default(),
        interruption: None,
    };
    let outcome = launcher.watch();
    end(&args, &outcome, || launcher.finish(&outcome))
}

fn end(args: &Args, outcome: &Outcome, end_trainers: impl FnOnce()) -> Result<u8> {
    // Written first, in case this process is killed while it waits for its trainers. It cannot be written
    // by rename, because kubelet mounts the file itself.
    let written = fs::write(&args.outcome, report::termination_message(outcome.clone()));
    end_trainers();
    if let (Some(failure), None) = (&outcome.failure, args.supervisor) {
        let start = if failure.ends_job() { JOB_FAILED } else { "this pod ends: " };
        say(format!("{start}{failure}").replace('\n', &format!("\nshardkeep: {FAILURE_LINES}")));
    }
    written.map_err(cannot(format_args!("write {}", args.outcome.display())))?;
    Ok(outcome.failure.is_some().into())
}

impl Launcher<'_> {
    /// Returns when the job has ended.
    fn watch(&mut self) -> Outcome {
        let (mut wait, mut since, mut patience) = (None, Instant::now(), FIRST_NOTICE);
        loop {
            let news = self.events.next(TICK);
            let mut lost = self.events.take_stop().and_then(|signal| self.interrupt(signal));
            match news {
                Some(News::Connected(sidecar)) => self.sidecar = Some(sidecar),
                Some(News::Message(ToLauncher::Start(assignment))) => self.start(assignment),
                Some(News::Message(ToLauncher::Trained(progress))) => self.note_training(progress),
                Some(News::Message(ToLauncher::Say(text))) => say(text),
                Some(News::Message(ToLauncher::DumpStacks)) => self.family.signal(Signal::URG),
                Some(News::Message(ToLauncher::Stop { dumps_stacks })) => self.stop(dumps_stacks),
                Some(News::Message(ToLauncher::End(outcome))) => return outcome,
                Some(News::Lost(failure)) => lost = self.interruption.clone().or(Some(failure)),
                Some(News::Message(ToLauncher::Pong)) | None => {}
            }
            if let Some(failure) = lost.or_else(|| self.report_exits()) {
                return Outcome { progress: self.progress.clone(), failure: Some(failure) };
            }

            if wait != self.waiting_for() {
                (wait, since, patience) = (self.waiting_for(), Instant::now(), FIRST_NOTICE);
            } else if let Some(what) = wait.filter(|_| since.elapsed() > patience) {
                say(format_args!("waiting {} s so far for {what}", patience.as_secs()));
                patience *= 2;
            }
        }
    }

    fn waiting_for(&self) -> Option<&'static str> {
        if self.sidecar.is_none() {
            Some("this pod's sidecar to answer")
        } else if self.interruption.is_some() {
            Some("the sidecars to write a checkpoint")
        } else if self.trainers.is_empty() {
            Some("every pod of the job to start, and their sidecars to connect and find the state")
        } else {
            let finished = self.trainers.iter().all(|trainer| trainer.pid.is_none());
            finished.then_some("the trainers of other pods to finish, and any last checkpoint")
        }
    }

    /// Returns the failure if there is nothing to wait for: no sidecar, or no patience after a second signal.
    fn interrupt(&mut self, signal: i32) -> Option<Failure> {
        let failure =
            Failure::new(reason::INTERRUPTED, format!("a launcher was stopped by {}", signal_name(signal)));
        let is_first = self.interruption.replace(failure.clone()).is_none();
        if is_first {
            // Before any trainer dies, so that no other pod takes that for a crash.
            self.send(&FromLauncher::Leave(failure.clone()));
            self.family.without(self.hosted).terminate();
        }
        (!is_first || self.sidecar.is_none()).then_some(failure)
    }

    fn start(&mut self, assignment: Assignment) {
        let Assignment { world_size, ranks_per_pod, max_restarts, precision, has_gpu, is_first, .. } =
            assignment;
        let job = Job { pods: world_size / ranks_per_pod, ranks_per_pod, max_restarts, precision, has_gpu };
        // A running job may be resized, though its command cannot change.
        let script = match command::script(&self.args.command, job) {
            Ok(Script { contradiction: Some(why), .. }) if is_first => Err(why),
            script => script,
        };
        let script = match script {
            Ok(script) => script,
            Err(why) => return self.send(&FromLauncher::Failed(Failure::new(reason::TRAINER_FAILED, why))),
        };
        let launch = Launch { args: self.args, script: &script, assignment: &assignment };
        for local in (0..assignment.ranks_per_pod).filter(|_| self.interruption.is_none()) {
            let standby = self.standby.as_ref().filter(|_| assignment.holds_standby);
            let forked = standby
                .and_then(|standby| Trainer::fork(standby, launch, local, || self.events.is_stopping()));
            if let Some(standby) = self.standby.take_if(|_| forked.is_none()) {
                _ = kill_process(standby.pid, Signal::KILL);
            }
            match forked.map_or_else(|| Trainer::start(launch, local), Ok) {
                Ok(trainer) => self.trainers.push(trainer),
                Err(failure) => return self.send(&FromLauncher::Failed(failure)),
            }
        }
        self.started = Some((script, assignment));
    }

    /// By now the first trainer has imported what it needs, and no longer competes for the CPU to do it.
    fn note_training(&mut self, progress: Progress) {
        self.progress = progress;
        let is_wanted = self.standby.is_none() && self.interruption.is_none();
        if let Some((script, assignment)) =
            self.started.as_ref().filter(|(_, assignment)| assignment.holds_standby && is_wanted)
        {
            let others = self.trainers.iter().filter_map(|trainer| trainer.pid).chain(self.hosted);
            if room::memory_left_by(others).is_some_and(|left| left < standby::NEEDED_BYTES) {
                return say(
                    "the memory limit leaves no room for a standby interpreter, so restarts will be slower",
                );
            }
            let prepare = |command: &mut Command| {
                trainer::prepare(command, Launch { args: self.args, script, assignment }, 0)
            };
            self.standby = Standby::start(&trainer::imports_file(self.args), &script.words, prepare);
        }
    }

    /// Kills the trainers and all that they started. Their state is in the sidecar, so they have nothing to save.
    fn stop(&mut self, dumps_stacks: bool) {
        if self.interruption.is_some() {
            return;
        }
        // One may have crashed before the trainer that is being blamed.
        self.report_exits();
        let trainers = self
            .family
            .without(self.hosted.into_iter().chain(self.standby.as_ref().map(|standby| standby.pid)));
        if dumps_stacks {
            trainers.signal(Signal::URG);
            trainers.wait(DUMP_TIME, || false);
        }
        trainers.kill();
        self.trainers.drain(..).for_each(|trainer| _ = trainer.output.close());
        self.send(&FromLauncher::Idle);
    }

    /// Returns a failure if the sidecar that it started has died before it answered.
    fn report_exits(&mut self) -> Option<Failure> {
        let exits = self.family.reap();
        for &(pid, exit) in &exits {
            // Once it has answered, its connection tells of its end.
            if self.hosted.take_if(|hosted| *hosted == pid).is_some() && self.sidecar.is_none() {
                let message = format!("the sidecar {exit} as it started; see the trainer container's log");
                return Some(Failure::runtime(message));
            }
            self.standby.take_if(|standby| standby.pid == pid);
        }
        let fatal_codes = self.started.as_ref().map_or(&[][..], |(_, assignment)| &assignment.fatal_codes);
        let news = self.trainers.iter_mut().filter_map(|trainer| {
            let exit = exits.iter().find(|(pid, _)| Some(*pid) == trainer.pid);
            trainer.news(exit.map(|(_, exit)| *exit), fatal_codes)
        });
        // One may have caught SIGTERM, and exited in good order with its work undone.
        for mut news in Vec::from_iter(news).into_iter().filter(|_| self.interruption.is_none()) {
            if let (FromLauncher::Crashed(failure), Some(project)) = (&mut news, &self.project) {
                project.explain(failure);
            }
            self.send(&news);
        }
        None
    }

    fn send(&self, message: &FromLauncher) {
        // If the sidecar is gone, `listen` says so.
        _ = self.sidecar.as_ref().map(|sidecar| sidecar.send(message));
    }

    /// Ends the trainers and all that they started, and passes on the last of their output.
    fn finish(self, outcome: &Outcome) {
        // The job is over, so only the trainers are worth waiting for.
        self.hosted.iter().for_each(|&sidecar| _ = kill_process(sidecar, Signal::TERM));
        self.standby.iter().for_each(|standby| _ = kill_process(standby.pid, Signal::KILL));
        let is_interrupted = || self.events.take_stop().is_some();
        if self.interruption.is_none() {
            if outcome.failure.as_ref().is_none_or(Failure::ends_job) {
                self.family.wait(GRACE, is_interrupted);
            }
            self.family.terminate();
        }
        self.family.wait(TERM_TIMEOUT, is_interrupted);
        self.family.kill();
        // Only a slow reader of our own output, such as a pager, holds this up.
        while !self.trainers.iter().all(|trainer| trainer.output.close()) && !is_interrupted() {
            thread::sleep(POLL);
        }
    }
}

fn host_sidecar(command: &[OsString]) -> Result<Option<Pid>> {
    let [program, arguments @ ..] = command else { return Ok(None) };
    let own = std::env::vars_os().filter_map(|(name, value)| {
        Some((name.to_str()?.strip_prefix(shardkeep_pod::SIDECAR_ENV_PREFIX)?.to_owned(), value))
    });
    let child =
        Command::new(program).args(arguments).envs(own).stdin(Stdio::null()).stdout(Stdio::null()).spawn();
    Ok(Some(family::release(child.map_err(cannot("start the sidecar, which needs an image with glibc"))?)))
}

/// Passes on what the sidecar says, and returns why it says no more.
fn listen(socket: &Path, is_local: bool, tell: &dyn Fn(News)) -> Failure {
    let gone = || Failure::new(reason::POD_LOST, "the pod's sidecar is gone");
    let is_silent =
        |error: &io::Error| matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock);
    let silent = || {
        Failure::new(
            reason::POD_LOST,
            format!("the pod's sidecar has not answered for {} s", SILENCE_LIMIT.as_secs()),
        )
    };
    // A local run starts a launcher only once its sidecar has listened.
    let sidecar = match connect(socket, if is_local { Duration::ZERO } else { CONNECT_TIMEOUT }) {
        Ok(sidecar) => Arc::new(sidecar),
        Err(error) if is_silent(&error) => return silent(),
        Err(error) if is_local && error.kind() != io::ErrorKind::InvalidData => return gone(),
        Err(error) => {
            let message = format!("cannot reach the sidecar at {}: {error}; see its log", socket.display());
            return Failure::runtime(message);
        }
    };
    tell(News::Connected(sidecar.clone()));
    loop {
        match liveness::receive(&sidecar, SILENCE_LIMIT) {
            Ok(message) => tell(News::Message(message)),
            Err(error) if is_silent(&error) => return silent(),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return Failure::runtime(format!("the sidecar sent {error}"));
            }
            Err(_) => return gone(),
        }
    }
}

fn connect(socket: &Path, timeout: Duration) -> io::Result<Connection> {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    let deadline = Instant::now() + timeout;
    loop {
        match UnixStream::connect(socket) {
            Err(error)
                if matches!(error.kind(), NotFound | ConnectionRefused) && Instant::now() < deadline =>
            {
                thread::sleep(POLL);
            }
            stream => {
                let stream = stream?;
                stream.set_read_timeout(Some(SILENCE_LIMIT))?;
                return Connection::open(stream, Hello::Launcher);
            }
        }
    }
}
