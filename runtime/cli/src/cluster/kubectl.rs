//! Reaches the cluster through the user's kubectl, and so with whatever logins and proxies that has.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use crate::{Result, cannot, events};

/// Enough for a large upload on a slow line.
const TIMEOUT: Duration = Duration::from_secs(300);

const POLL: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The job's namespace [default: as for kubectl]
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// The kubeconfig's context [default: the current one]
    #[arg(long)]
    context: Option<String>,
}

pub struct Kubectl {
    pub namespace: Option<String>,
    context: Option<String>,
    /// The signal that has asked this process to stop, or zero.
    stop: Arc<AtomicUsize>,
}

impl Kubectl {
    /// From here on a signal ends any call, and no longer the process.
    pub fn new(ClusterArgs { namespace, context }: &ClusterArgs) -> Result<Self> {
        let stop = Arc::<AtomicUsize>::default();
        for signal in events::stop_signals() {
            signal_hook::flag::register_usize(signal, stop.clone(), signal as usize)
                .map_err(cannot("handle signals"))?;
        }
        Ok(Self { namespace: namespace.clone(), context: context.clone(), stop })
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.load(Ordering::SeqCst) != 0
    }

    /// The signal that has come since the last call, if any. Calls work again afterwards.
    pub fn take_stop(&self) -> Option<u8> {
        Some(self.stop.swap(0, Ordering::SeqCst) as u8).filter(|&signal| signal != 0)
    }

    /// Those that choose the cluster and the namespace. `shardkeep logs` takes the same.
    pub fn flags(&self) -> impl Iterator<Item = String> {
        let flags = [("context", &self.context), ("namespace", &self.namespace)];
        flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)))
    }

    /// What it prints, or why it has failed.
    pub fn run(&self, arguments: &[&str], input: &[u8]) -> std::result::Result<Vec<u8>, String> {
        let run = || {
            let [mut stdin, stdout, stderr] =
                [tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?];
            stdin.write_all(input).and_then(|()| stdin.rewind())?;
            let mut command = self.command(arguments);
            command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
            match self.wait(spawn(&mut command)?)? {
                true => contents(stdout),
                false => Err(io::Error::other(last_words(&String::from_utf8_lossy(&contents(stderr)?)))),
            }
        };
        run().map_err(|error| error.to_string())
    }

    /// `kubectl get`. It is `None` if the object does not exist.
    pub fn get<T: DeserializeOwned>(&self, arguments: &[&str]) -> std::result::Result<Option<T>, String> {
        let json = self.run(&[&["get", "--output=json", "--ignore-not-found"], arguments].concat(), &[])?;
        let object = (!json.trim_ascii().is_empty()).then(|| serde_json::from_slice(&json));
        object.transpose().map_err(|error| format!("cannot read kubectl's answer: {error}"))
    }

    /// Starts one whose output goes on.
    pub fn stream(&self, arguments: &[&str]) -> io::Result<Child> {
        spawn(self.command(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()))
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.args(self.flags()).args(arguments);
        command
    }

    /// Whether it has succeeded.
    fn wait(&self, mut child: Child) -> io::Result<bool> {
        let deadline = Instant::now() + TIMEOUT;
        let why = loop {
            match child.try_wait()? {
                Some(status) if status.success() || !self.is_stopping() => return Ok(status.success()),
                _ if self.is_stopping() => break "it was interrupted".to_owned(),
                _ if Instant::now() > deadline => {
                    break format!("kubectl did not answer in {} s", TIMEOUT.as_secs());
                }
                _ => thread::sleep(POLL),
            }
        };
        _ = child.kill().and_then(|()| child.wait());
        Err(io::Error::other(why))
    }
}

fn spawn(command: &mut Command) -> io::Result<Child> {
    command
        .spawn()
        .map_err(|error| io::Error::other(format!("kubectl must be on PATH, and does not start: {error}")))
}

fn contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
    Ok(bytes)
}

/// Kubectl's error, without the log lines of its retries, which start like `E0102`.
fn last_words(stderr: &str) -> String {
    let is_log =
        |line: &&str| line.get(1..5).is_some_and(|date| date.bytes().all(|byte| byte.is_ascii_digit()));
    let lines = stderr.lines().filter(|line| !is_log(line)).map(|line| line.trim_start_matches("error: "));
    shardkeep_pod::shorten(Vec::from_iter(lines).join("\n").trim(), 2000)
}
