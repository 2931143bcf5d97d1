//! Reads each line of a job's logs once: from its pods, and from what the operator has kept of those that are gone.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader};
use std::process::Child;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use shardkeep_crds::TrainingJob;
use shardkeep_pod::{JOB_LABEL, KeptLog, LOG_LABEL};

use super::kubectl::Kubectl;
use super::pods::{self, Pod, PodId, message, split_time};
use crate::console::{Console, Message, PAUSE};

/// Each costs a kubectl process. The others are read whenever the job is looked at.
const MAX_FOLLOWED_PODS: usize = 32;

const PODS_AT_ONCE: usize = 8;

/// How long the operator has to keep a log, before the user is told that it is missing.
const KEEPING_TIME: Duration = Duration::from_secs(20);

type Failable<T> = Result<T, String>;

/// How far one pod's log has been shown.
#[derive(Default)]
struct Log {
    last: Option<Timestamp>,
    restarts: u64,
    is_whole: bool,
    follower: Option<Follower>,
    unreadable_since: Option<Instant>,
    is_reported: bool,
}

pub struct Reader<'a> {
    kubectl: &'a Kubectl,
    console: Console,
    ranks_per_pod: usize,
    /// The index of the one pod to read.
    only: Option<usize>,
    logs: BTreeMap<PodId, Log>,
    has_looked: bool,
}

impl<'a> Reader<'a> {
    pub fn new(kubectl: &'a Kubectl, console: Console, ranks_per_pod: usize, rank: Option<usize>) -> Self {
        let only = rank.map(|rank| rank / ranks_per_pod);
        Self { kubectl, console, ranks_per_pod, only, logs: BTreeMap::new(), has_looked: false }
    }

    pub fn pods(&self, job: &TrainingJob) -> Failable<BTreeMap<PodId, Pod>> {
        Ok(self.list("pods", JOB_LABEL, job)?.iter().filter_map(|pod| Pod::of(pod, job)).collect())
    }

    /// Shows what is new, in the order of time. Unless this `is_last`, the running pods are then followed.
    pub fn catch_up(
        &mut self,
        job: &TrainingJob,
        pods: &BTreeMap<PodId, Pod>,
        is_last: bool,
    ) -> Failable<()> {
        let roster = job.status.clone().unwrap_or_default().roster;
        for id in pods::proven(&roster).iter().chain(pods.keys()) {
            self.logs.entry(*id).or_default();
        }
        for (id, log) in &mut self.logs {
            let is_over =
                |follower: &mut Follower| is_last || !pods.contains_key(id) || follower.is_finished();
            log.last = log.last.max(log.follower.take_if(is_over).and_then(Follower::stop));
        }

        let due = self
            .logs
            .iter()
            .filter(|(id, log)| self.is_wanted(**id) && !log.is_whole && log.follower.is_none());
        let (mut texts, mut unread) = (BTreeMap::new(), BTreeMap::new());
        for (id, read) in self.read_all(&Vec::from_iter(due.map(|(id, _)| *id)), pods) {
            match read {
                Ok(text) => texts.extend(text.map(|text| (id, text))),
                Err(why) => _ = unread.insert(id, why),
            }
        }
        if is_last || !self.has_looked || unread.keys().any(|id| !self.logs[id].is_reported) {
            for object in self.list("configmaps", LOG_LABEL, job)? {
                let Some(id) = PodId::of(&object, job) else { continue };
                let is_whole = self.logs.entry(id).or_default().is_whole;
                if !is_whole
                    && self.is_wanted(id)
                    && (unread.remove(&id).is_some() || !pods.contains_key(&id))
                {
                    let KeptLog { log, missing } =
                        serde_json::from_value(object["data"].clone()).unwrap_or_default();
                    texts.insert(id, Text { bytes: log.into_bytes(), missing, restarts: 0, is_whole: true });
                }
            }
        }
        self.has_looked = true;
        self.show(texts);
        self.report(unread, is_last);
        match pods::unknown_generations(&roster, self.logs.keys().copied()) {
            count @ 1.. if is_last => {
                self.console.say(format_args!("the logs of {count} earlier pods were not kept"))
            }
            _ if !is_last => self.follow(pods),
            _ => {}
        }
        Ok(())
    }

    fn is_wanted(&self, id: PodId) -> bool {
        self.only.is_none_or(|only| only == id.index)
    }

    fn list(&self, kind: &str, label: &str, job: &TrainingJob) -> Failable<Vec<Value>> {
        let selector = format!("--selector={label}={}", job.metadata.name.as_deref().unwrap_or_default());
        let mut list: Value = self.kubectl.get(&[kind, &selector])?.unwrap_or_default();
        Ok(list.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default())
    }

    fn read_all(&self, ids: &[PodId], pods: &BTreeMap<PodId, Pod>) -> Vec<(PodId, Failable<Option<Text>>)> {
        let kubectl = self.kubectl;
        let read_some = |ids: &[PodId]| {
            thread::scope(|scope| {
                let start = |id: &PodId| {
                    let (pod, Log { last, restarts, .. }) = (pods.get(id), &self.logs[id]);
                    let work = move || {
                        read(kubectl, pod.ok_or("the pod is gone, and it was not kept")?, *last, *restarts)
                    };
                    (*id, thread::Builder::new().spawn_scoped(scope, work))
                };
                let threads = Vec::from_iter(ids.iter().map(start)).into_iter();
                let join = |thread: io::Result<thread::ScopedJoinHandle<'_, _>>| thread.ok()?.join().ok();
                Vec::from_iter(
                    threads.map(|(id, thread)| {
                        (id, join(thread).unwrap_or(Err("no thread could read it".into())))
                    }),
                )
            })
        };
        ids.chunks(PODS_AT_ONCE).flat_map(read_some).collect()
    }

    fn show(&mut self, texts: BTreeMap<PodId, Text>) {
        let mut lines = Vec::new();
        for (id, text) in &texts {
            let log = self.logs.entry(*id).or_default();
            let all =
                Vec::from_iter(text.bytes.split_inclusive(|&byte| byte == b'\n').filter_map(split_time));
            let new = all.iter().skip_while(|(at, _)| Some(*at) <= log.last);
            if !text.missing.is_empty() {
                self.console.say(format_args!("the log of {id} may lack lines: {}", text.missing));
            }
            let mut last = log.last;
            for &(at, line) in new {
                // The two streams of a container may be a little out of order, and must stay as they are.
                let at = last.map_or(at, |last| last.max(at));
                lines.push((at, *id, last.replace(at), line));
            }
            (log.last, log.restarts, log.is_whole) = (last, text.restarts, text.is_whole);
            (log.unreadable_since, log.is_reported) = (None, false);
        }
        lines.sort_by_key(|(at, ..)| *at);
        for (at, id, before, line) in lines.into_iter().take_while(|_| !self.kubectl.is_stopping()) {
            match before {
                None => introduce(&self.console, id),
                Some(before) if at.duration_since(before).unsigned_abs() > PAUSE => {
                    self.console.send(Message::Pause)
                }
                Some(_) => {}
            }
            message(id.index, self.ranks_per_pod, line)
                .into_iter()
                .for_each(|message| self.console.send(message));
        }
    }

    fn report(&mut self, unread: BTreeMap<PodId, String>, is_last: bool) {
        for (id, why) in unread.into_iter().filter(|_| !self.kubectl.is_stopping()) {
            let log = self.logs.entry(id).or_default();
            let is_overdue = log.unreadable_since.get_or_insert_with(Instant::now).elapsed() > KEEPING_TIME;
            if (is_last || is_overdue) && !std::mem::replace(&mut log.is_reported, true) {
                let part = if log.last.is_some() { "the end of the log" } else { "the log" };
                self.console.say(format_args!("{part} of {id} is missing: {why}"));
            }
        }
    }

    fn follow(&mut self, pods: &BTreeMap<PodId, Pod>) {
        let running = pods.iter().filter(|(id, pod)| pod.is_running && self.is_wanted(**id));
        for (id, pod) in Vec::from_iter(running.take(MAX_FOLLOWED_PODS)) {
            let log = self.logs.entry(*id).or_default();
            if log.follower.is_none() && log.unreadable_since.is_none() && !log.is_whole {
                let child = self.kubectl.stream(&Vec::from_iter(
                    arguments(pod, log.last, Some("--follow")).iter().map(String::as_str),
                ));
                let (id, last, ranks_per_pod, console) =
                    (*id, log.last, self.ranks_per_pod, self.console.clone());
                let mut is_new = last.is_none();
                let show = move |line: &[u8]| {
                    if std::mem::take(&mut is_new) {
                        introduce(&console, id);
                    }
                    message(id.index, ranks_per_pod, line)
                        .into_iter()
                        .for_each(|message| console.send(message));
                };
                // Without one, the next look reads the log.
                log.follower = child.ok().and_then(|child| Follower::start(child, last, show));
            }
        }
    }
}

/// Some of a pod's log.
struct Text {
    bytes: Vec<u8>,
    /// As in [`KeptLog`].
    missing: String,
    restarts: u64,
    is_whole: bool,
}

/// `None` if the trainer's container has yet to start. It had been restarted so often when it was `last` read.
fn read(kubectl: &Kubectl, pod: &Pod, last: Option<Timestamp>, restarts: u64) -> Failable<Option<Text>> {
    let mut text =
        Text { bytes: Vec::new(), missing: String::new(), restarts: pod.restarts, is_whole: pod.has_stopped };
    if !pod.is_running && !pod.has_ended {
        return Ok(pod.has_stopped.then_some(text));
    }
    let life = |flag| {
        let bytes =
            kubectl.run(&Vec::from_iter(arguments(pod, last, flag).iter().map(String::as_str)), &[])?;
        // Kubelet answers so for a container that it has removed.
        match bytes.is_empty() || split_time(&bytes).is_some() {
            true => Ok(bytes),
            false => Err(String::from_utf8_lossy(&bytes[..bytes.len().min(200)]).trim().to_owned()),
        }
    };
    if pod.restarts > restarts {
        let earlier = life(Some("--previous"));
        if earlier.is_err() || pod.restarts > restarts + 1 {
            text.missing =
                "its container has been restarted, and some earlier lives could not be read".into();
        }
        text.bytes = earlier.unwrap_or_default();
        text.bytes.push(b'\n');
    }
    text.bytes.extend(life(None)?);
    Ok(Some(text))
}

fn arguments(pod: &Pod, last: Option<Timestamp>, flag: Option<&str>) -> Vec<String> {
    let since = last.map(|last| format!("--since-time={last}"));
    let words = ["logs", &pod.name, "--container", &pod.container, "--timestamps"];
    words.into_iter().chain(flag).map(String::from).chain(since).collect()
}

fn introduce(console: &Console, PodId { generation, index }: PodId) {
    if generation > 1 {
        console.say(format_args!("pod {index} is a new one from here on, of generation {generation}"));
    }
}

/// A `kubectl logs --follow`, and the thread that shows its lines.
struct Follower {
    child: Child,
    thread: Option<JoinHandle<Option<Timestamp>>>,
}

impl Follower {
    /// Shows the lines after `last`.
    fn start(
        mut child: Child,
        mut last: Option<Timestamp>,
        mut show: impl FnMut(&[u8]) + Send + 'static,
    ) -> Option<Self> {
        let mut stdout = BufReader::new(child.stdout.take()?);
        let work = move || {
            let (mut line, mut is_new) = (Vec::new(), false);
            // The next look gets the whole of a line that the connection has cut.
            while stdout.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
                if let Some((at, text)) = split_time(&line).filter(|(at, _)| is_new || Some(*at) > last) {
                    (is_new, last) = (true, last.max(Some(at)));
                    show(text);
                }
                line.clear();
            }
            last
        };
        let follower = Self { child, thread: thread::Builder::new().spawn(work).ok() };
        follower.thread.is_some().then_some(follower)
    }

    fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// The time of the last line that it has shown.
    fn stop(mut self) -> Option<Timestamp> {
        let thread = self.thread.take();
        drop(self);
        thread?.join().ok()?
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
