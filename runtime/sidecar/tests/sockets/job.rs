//! A job of two sidecars in this process, with the test as its launchers and trainers.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use shardkeep_core::{Answer, Call, Config, Dtype, Grid, IdSet, Manifest, Request, Step, TensorSpec};
use shardkeep_pod::{Outcome, Past, Policy, Roster};
use shardkeep_protocol::{Connection, FromLauncher, FromTrainer, Hello, ToLauncher, ToTrainer};
use shardkeep_sidecar::{Options, Sidecar};
use tempfile::TempDir;

/// Turns a hang into a failure. It is below the sidecar's own timeouts, so they cannot pass for a refusal.
pub const HANG: Option<Duration> = Some(Duration::from_secs(15));

pub struct Job {
    folder: TempDir,
    /// Those that do not serve yet, last first.
    idle: Vec<Sidecar>,
    pub peer_address: SocketAddr,
}

impl Job {
    /// Only the first pod serves, and waits for the second.
    pub fn half_started() -> Self {
        let folder = TempDir::new().unwrap();
        let any_port = "127.0.0.1:0".parse().unwrap();
        let sidecars = [0, 1].map(|pod| {
            let options = Options {
                config: Config::new(Grid::sharded(2)),
                ranks_per_pod: 1,
                pod,
                name: None,
                socket: socket(&folder, pod),
                roster: folder.path().join("roster"),
                offload_folder: folder.path().into(),
                secret: b"the secret".into(),
                peer_listen: any_port,
                status_listen: any_port,
            };
            Sidecar::bind(options).unwrap()
        });
        let peers: Vec<_> = sidecars.iter().map(|sidecar| sidecar.peer_address().unwrap()).collect();
        let (peer_address, names, nodes) = (peers[0], Vec::new(), Vec::new());
        let (past, policy) = (Past::default(), Policy { max_restarts: 1, ..Policy::default() });
        let roster =
            Roster { generation: 1, peers, master: any_port, names, nodes, status_token: None, past, policy };
        fs::write(folder.path().join("roster"), serde_json::to_vec(&roster).unwrap()).unwrap();
        let mut job = Self { folder, idle: sidecars.into_iter().rev().collect(), peer_address };
        job.serve_next();
        job
    }

    /// Lets the second pod serve, and returns both launchers once they are told to start.
    pub fn launch(&mut self) -> [Connection; 2] {
        self.serve_next();
        let launchers = [0, 1].map(|pod| Connection::open(self.dial(pod), Hello::Launcher).unwrap());
        for (pod, launcher) in launchers.iter().enumerate() {
            assert!(matches!(next_order(launcher), ToLauncher::Start(assignment) if assignment.pod == pod));
        }
        launchers
    }

    pub fn dial(&self, pod: usize) -> UnixStream {
        let stream = UnixStream::connect(socket(&self.folder, pod)).unwrap();
        stream.set_read_timeout(HANG).unwrap();
        stream
    }

    /// Both trainers, with a model of one tensor.
    pub fn trainers(&self) -> [Trainer; 2] {
        let trainers = [0, 1].map(|pod| Trainer::attach(self.dial(pod)));
        let tensor = TensorSpec {
            name: "w".into(),
            shape: vec![100],
            strides: vec![1],
            dtype: Dtype::Fp32,
            trainable: true,
        };
        meet(&trainers, &Call::Register(Manifest { tensors: vec![tensor], ..Manifest::default() }));
        trainers
    }

    fn serve_next(&mut self) {
        self.idle.pop().unwrap().start().unwrap();
    }
}

fn socket(folder: &TempDir, pod: usize) -> PathBuf {
    folder.path().join(format!("{pod}.sock"))
}

pub struct Trainer {
    pub connection: Connection,
    /// The same socket, for what is not a message.
    pub raw: UnixStream,
}

impl Trainer {
    pub fn attach(raw: UnixStream) -> Self {
        let connection = Connection::open(raw.try_clone().unwrap(), Hello::Trainer(0)).unwrap();
        let welcome = connection.receive().unwrap();
        assert!(matches!(welcome, ToTrainer::Welcome { .. }), "{welcome:?}");
        connection.receive_fd().unwrap();
        Self { connection, raw }
    }

    pub fn tell(&self, request: Request) {
        self.connection.send(&FromTrainer::Request(request)).unwrap();
    }

    pub fn answer(&self) -> Answer {
        match self.connection.receive().unwrap() {
            ToTrainer::Answer(answer) => answer,
            other => panic!("{other:?} is no answer"),
        }
    }

    /// Gathers the model, which takes the other pod's sidecar.
    pub fn assert_gathers(&self) {
        self.tell(Request::Need(vec![0]));
        assert!(matches!(self.answer(), Answer::Lent(places) if places.len() == 1));
    }
}

pub fn step() -> Call {
    Call::Step(Step { optimizer: 0, groups: Vec::new(), opens_iteration: true })
}

fn meet(trainers: &[Trainer; 2], call: &Call) {
    trainers.iter().for_each(|trainer| trainer.tell(Request::Meet(call.clone(), Vec::new())));
    trainers.iter().for_each(|trainer| _ = trainer.answer());
}

/// Runs a gather, a reduce and a step, and checks that the job then completes on both pods.
pub fn assert_completes(launchers: &[Connection; 2], trainers: &[Trainer; 2]) {
    for trainer in trainers {
        trainer.assert_gathers();
        trainer.tell(Request::Open(0));
        trainer.answer();
        trainer.tell(Request::Offer(0, IdSet::from_iter([0])));
    }
    meet(trainers, &step());
    for outcome in finish(launchers) {
        assert_eq!((outcome.failure, outcome.progress.step), (None, 1));
    }
}

/// Reports that both trainers have exited.
pub fn finish(launchers: &[Connection; 2]) -> [Outcome; 2] {
    launchers.iter().for_each(|launcher| launcher.send(&FromLauncher::Finished(0)).unwrap());
    launchers.each_ref().map(outcome)
}

pub fn outcome(launcher: &Connection) -> Outcome {
    match next_order(launcher) {
        ToLauncher::End(outcome) => outcome,
        other => panic!("{other:?} is no outcome"),
    }
}

pub fn next_order(launcher: &Connection) -> ToLauncher {
    let news = std::iter::repeat_with(|| launcher.receive().unwrap());
    news.into_iter().find(|news| !matches!(news, ToLauncher::Trained(_) | ToLauncher::Say(_))).unwrap()
}
