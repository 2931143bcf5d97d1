//! Runs the threads of a pod's ranks for one attempt, and keeps what outlives them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Shutdown, TcpStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use shardkeep_collective::nccl::{NcclCollective, Probe};
use shardkeep_collective::{Collective, DataLinks, HostCollective, Link, LinkId};
use shardkeep_core::{Config, Error, Field, Manager, Placement, Plan, Rank, Retained, Role, Room, Tier};
use shardkeep_device::Device;
use shardkeep_device::cpu::Cpu;
use shardkeep_device::cuda::Cuda;
use shardkeep_pod::{Failure, reason};
use shardkeep_protocol::Connection;

use crate::bandwidth;
use crate::checkpoint::saver::Saver;
use crate::checkpoint::share::Target;
use crate::engine::{self, Engine};
use crate::mailbox::{Input, Mailbox};
use crate::offload::Offloaded;
use crate::peers::Peers;
use crate::pod::Pod;
use crate::queue::Queue;
use crate::recovery::source::Source;
use crate::store::Store;

/// A kind of device, and the collective that goes with it.
pub(crate) trait Backend: Device {
    /// The device of a local rank, and how much of a GPU's memory it has.
    fn open(local_rank: usize, config: &Config) -> io::Result<(Self, usize)>;

    fn collective(
        host: HostCollective,
        nccl_threads: mpsc::Receiver<Arc<Connection>>,
        probe: Probe,
    ) -> impl Collective<Self>;
}

impl Backend for Cpu {
    fn open(_: usize, _: &Config) -> io::Result<(Self, usize)> {
        Ok((Self::default(), 0))
    }

    fn collective(
        host: HostCollective,
        _: mpsc::Receiver<Arc<Connection>>,
        _: Probe,
    ) -> impl Collective<Self> {
        host
    }
}

impl Backend for Cuda {
    fn open(local_rank: usize, config: &Config) -> io::Result<(Self, usize)> {
        let gpu = Self::open(local_rank, config.io_pool)?;
        gpu.context().free_bytes().map(|bytes| (gpu, bytes))
    }

    fn collective(
        host: HostCollective,
        nccl_threads: mpsc::Receiver<Arc<Connection>>,
        probe: Probe,
    ) -> impl Collective<Self> {
        NcclCollective::new(host, nccl_threads).probing(probe)
    }
}

/// What a rank keeps for as long as its sidecar lives.
pub(crate) struct LocalRank<D: Device> {
    pub config: Config,
    device: D,
    pub store: Store<D>,
    saver: Saver,
    pub retained: Retained,
}

impl<D: Backend> LocalRank<D> {
    /// One for each of the pod's ranks.
    pub fn all(pod: &Arc<Pod>, offload_folder: &Path) -> Result<Vec<Self>, Failure> {
        let open = |(local_rank, rank)| {
            let (device, gpu_bytes) = D::open(local_rank, &pod.config)
                .map_err(|error| Failure::new(reason::NO_GPU, error.to_string()))?;
            let offloaded = (pod.config.tier_of(Field::Master) == Tier::Disk).then(|| {
                Offloaded::open(&device, offload_folder, rank, pod.config.io_pool, pod.recorder(rank))
            });
            Ok(Self {
                config: Config { room: Room { gpu_bytes, ..pod.config.room }, ..pod.config.clone() },
                store: Store::new(device.clone(), offloaded.transpose().map_err(cannot_start)?),
                device,
                saver: Saver::new(pod.clone(), rank),
                retained: Retained::default(),
            })
        };
        pod.ranks.clone().enumerate().map(open).collect()
    }

    /// Why the rank would not fit under `placement`, if it would not. Nothing is allocated.
    pub fn lack(&self, pod: &Pod, rank: Rank, placement: &Arc<Placement>, source: &Source) -> Option<String> {
        let origin = source.origin(&pod.config.grid, rank, Retained::default());
        match Manager::resume(self.config.clone(), rank, placement.clone(), origin, BTreeSet::new()) {
            Err(Error::DoesNotFit(why)) => Some(why),
            _ => None,
        }
    }

    pub fn settle(&mut self, plan: &Plan) -> io::Result<()> {
        self.retained.settle(plan).into_iter().try_for_each(|work| self.store.run(work).map(drop))
    }
}

pub(crate) struct Attempt<'a> {
    pub pod: &'a Arc<Pod>,
    pub placement: Arc<Placement>,
    pub source: Source,
    pub target: Target,
}

impl Attempt<'_> {
    /// Runs the ranks until `body` returns, which it must not before the attempt is over.
    pub fn run<D: Backend, T>(
        self,
        locals: &mut [LocalRank<D>],
        control: BTreeMap<LinkId, TcpStream>,
        data: Option<Arc<DataLinks>>,
        body: impl FnOnce() -> T,
    ) -> Result<T, Failure> {
        let Self { pod, placement, source, target } = &self;
        let streams: Vec<_> =
            control.values().map(TcpStream::try_clone).collect::<Result<_, _>>().map_err(cannot_start)?;
        let (engines, inboxes): (Vec<_>, Vec<_>) = locals.iter().map(|_| mpsc::channel()).unzip();
        let (peers, is_over) = (Peers::new(pod, control, engines.clone()), AtomicBool::new(false));
        let (mut in_pod, mut ranks, mut mailboxes) = (links_in_pod(pod), Vec::new(), Vec::new());

        for ((local, rank), (to_engine, inbox)) in
            locals.iter_mut().zip(pod.ranks.clone()).zip(engines.into_iter().zip(inboxes))
        {
            let LocalRank { config, device, store, saver, retained } = local;
            let origin = source.origin(&pod.config.grid, rank, std::mem::take(retained));
            let manager = Manager::resume(config.clone(), rank, placement.clone(), origin, store.buffers())
                .map_err(|error| engine::failure(&error))?;
            let ((to_queue, tasks), (to_nccl, nccl_threads)) = (mpsc::channel(), mpsc::channel());
            let host = HostCollective::new(Cpu::default(), rank, in_pod.remove(&rank).unwrap_or_default());
            let host = host.map_err(cannot_start)?.reaching(data.clone());
            let collective = D::collective(host, nccl_threads, bandwidth::probe(pod, rank));
            let checkpoint = match source {
                Source::Checkpoint(checkpoint, _) => {
                    Some((&**checkpoint, pod.config.grid.index(rank, Role::Model)))
                }
                _ => None,
            };
            let queue = Queue {
                pod,
                rank,
                store,
                saver,
                target,
                checkpoint,
                engine: to_engine.clone(),
                is_over: &is_over,
            };
            let engine =
                Engine::new(pod, rank, manager, device.clone(), to_queue, &peers).map_err(cannot_start)?;
            ranks.push((move || *retained = engine.run(&inbox), move || queue.run(&tasks, collective)));
            mailboxes.push(Mailbox { engine: to_engine, queue: to_nccl, nccl_threads: Vec::new() });
        }

        pod.state().shares.0 = 0;
        pod.handles().mailboxes = mailboxes;
        Ok(thread::scope(|scope| {
            peers.listen(scope);
            for (engine, queue) in ranks {
                pod.spawn_in(scope, "engine", engine);
                pod.spawn_in(scope, "queue", queue);
            }
            let result = body();
            let failure = pod.state().failure();
            let mailboxes = std::mem::take(&mut pod.handles().mailboxes);
            is_over.store(true, Ordering::SeqCst);
            for Mailbox { engine, nccl_threads, .. } in mailboxes {
                _ = engine.send(Input::End(failure.clone()));
                nccl_threads.iter().for_each(|thread| thread.close());
            }
            streams.iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
            data.iter().for_each(|links| links.close());
            result
        }))
    }
}

/// Each rank's, by the rank at their other end.
fn links_in_pod(pod: &Pod) -> BTreeMap<Rank, BTreeMap<Rank, Link>> {
    let mut links: BTreeMap<Rank, BTreeMap<Rank, Link>> = BTreeMap::new();
    for (a, b) in pod.ranks.clone().flat_map(|a| (a + 1..pod.ranks.end).map(move |b| (a, b))) {
        let (at_a, at_b) = Link::local_pair();
        links.entry(a).or_default().insert(b, at_a);
        links.entry(b).or_default().insert(a, at_b);
    }
    links
}

fn cannot_start(error: io::Error) -> Failure {
    Failure::runtime(format!("cannot start the runtime: {error}"))
}
