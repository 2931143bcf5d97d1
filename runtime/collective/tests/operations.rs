//! Movements of a whole group on GPUs. Each rank has a trainer's thread that launches NCCL.
#![cfg(test)]

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use shardkeep_collective::nccl::{self, NcclCollective, Streams};
use shardkeep_collective::{Collective, Error, HostCollective, Link};
use shardkeep_core::{Buffer, CollectiveOp, Dtype, IoPool, Launch, Pattern, Rank, Region};
use shardkeep_device::cpu::{self, Cpu};
use shardkeep_device::cuda::Cuda;
use shardkeep_device::{Array, Device};
use shardkeep_protocol::{Connection, Hello};

const RANKS: usize = 3;
const PART: usize = 96;
const LONG_ENOUGH: Duration = Duration::from_secs(60);

fn on_ranks<T: Send>(body: impl Fn(Rank, HostCollective) -> T + Sync) -> Vec<T> {
    let mut links = [(); RANKS].map(|()| BTreeMap::new());
    for (a, b) in (0..RANKS).flat_map(|b| (0..b).map(move |a| (a, b))) {
        let (at_a, at_b) = Link::local_pair();
        links[a].insert(b, at_a);
        links[b].insert(a, at_b);
    }
    let run = |rank, links| body(rank, HostCollective::new(Cpu::default(), rank, links).unwrap());
    thread::scope(|scope| {
        let threads: Vec<_> =
            (0..).zip(links).map(|(rank, links)| scope.spawn(move || run(rank, links))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

struct Gpu {
    cuda: Cuda,
    nccl: NcclCollective,
    trainers: mpsc::Sender<Arc<Connection>>,
    rank: Rank,
}

impl Gpu {
    fn new(rank: Rank, host: HostCollective) -> Self {
        let (trainers, threads) = mpsc::channel();
        let cuda = Cuda::open(rank, IoPool { size: 1, wanted_buffer_bytes: 0 }).unwrap();
        Self { cuda, nccl: NcclCollective::new(host, threads), trainers, rank }
    }

    /// Returns the trainer's end, and a channel that closes when its thread ends.
    fn attach_trainer(&self, deadline: Duration) -> (Arc<Connection>, mpsc::Receiver<()>) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let gpu = Cuda::open(self.rank, IoPool { size: 0, wanted_buffer_bytes: 0 }).unwrap();
        let sidecar = thread::spawn(move || Connection::accept(ours).unwrap().0);
        let trainer = Arc::new(Connection::open(theirs, Hello::Nccl(0)).unwrap());
        self.trainers.send(Arc::new(sidecar.join().unwrap())).unwrap();
        let (connection, (is_running, ended)) = (trainer.clone(), mpsc::channel());
        thread::spawn(move || {
            nccl::serve(&connection, &gpu, &Streams::new(gpu.context()), deadline);
            drop(is_running);
        });
        (trainer, ended)
    }

    /// What the array holds afterwards.
    fn run(&mut self, op: CollectiveOp) -> Result<Vec<f32>, Error> {
        let (cuda, Region { buffer, dtype, range }) = (&self.cuda, op.array.clone());
        let len = range.len();
        let host =
            Array { memory: Arc::new(cpu::Memory::private(4 * len)?), dtype: Dtype::Fp32, range: 0..len };
        let bytes: Vec<_> = (0..len).flat_map(|at| value(op.member, at).to_ne_bytes()).collect();
        host.write()?.copy_from_slice(&bytes);
        let array = Array { memory: Arc::new(cuda.share(4 * range.end)?.0), dtype, range };
        let adopted = host.within(cuda.adopt(host.memory.clone()));
        cuda.combine(&array, &adopted, 0.0)?;
        let launches =
            [Launch::Join(op.ranks.clone(), op.member), Launch::Collective(op), Launch::Drain(Vec::new())];
        self.nccl.launch(launches.into(), &[(buffer, array.memory.clone())].into())?;
        cuda.combine(&adopted, &array, 0.0)?;
        Ok(host.read()?.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)).collect())
    }
}

/// Small whole numbers, whose sums every type holds exactly.
fn value(member: usize, at: usize) -> f32 {
    (at % 11 + 10 * member) as f32
}

fn array(dtype: Dtype, len: usize) -> Region {
    Region { buffer: Buffer::Slab(3), dtype, range: 32..32 + len }
}

fn operation(pattern: Pattern, member: usize, owner: Option<usize>, dtype: Dtype) -> CollectiveOp {
    CollectiveOp { pattern, ranks: (0..RANKS).collect(), member, owner, array: array(dtype, RANKS * PART) }
}

fn check_every_pattern(member: usize, mut run: impl FnMut(CollectiveOp) -> Result<Vec<f32>, Error>) {
    let sum = |at| (0..RANKS).map(|member| value(member, at)).sum::<f32>();
    for dtype in [Dtype::Fp32, Dtype::Bf16, Dtype::Fp16] {
        for owner in [None, Some(1)] {
            let keeper = |at| owner.unwrap_or(at / PART);
            let gathered = run(operation(Pattern::Gather, member, owner, dtype)).unwrap();
            assert_eq!(gathered, (0..RANKS * PART).map(|at| value(keeper(at), at)).collect::<Vec<_>>());
            let reduced = run(operation(Pattern::Reduce, member, owner, dtype)).unwrap();
            assert!(
                (0..RANKS * PART).all(|at| keeper(at) != member || reduced[at] == sum(at)),
                "{reduced:?}"
            );
        }
        let uneven =
            CollectiveOp { array: array(dtype, 41), ..operation(Pattern::AllReduce, member, None, dtype) };
        assert_eq!(run(uneven).unwrap(), (0..41).map(sum).collect::<Vec<_>>());
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_pattern_on_cuda() {
    on_ranks(|rank, host| {
        let mut gpu = Gpu::new(rank, host);
        gpu.attach_trainer(LONG_ENOUGH);
        check_every_pattern(rank, |op| gpu.run(op));
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_mismatch_hangs_until_the_deadline_and_the_next_trainers_get_new_communicators() {
    on_ranks(|rank, host| {
        let (mut gpu, usual) = (Gpu::new(rank, host), operation(Pattern::Gather, rank, None, Dtype::Bf16));
        for odd in [
            CollectiveOp { pattern: Pattern::Reduce, ..usual.clone() },
            CollectiveOp { array: array(Dtype::Bf16, 2 * RANKS * PART), ..usual.clone() },
            CollectiveOp { array: array(Dtype::Fp16, RANKS * PART), ..usual.clone() },
        ] {
            gpu.attach_trainer(Duration::from_secs(1));
            gpu.run(usual.clone()).unwrap();
            let error = gpu.run(if rank == 1 { odd } else { usual.clone() }).unwrap_err();
            assert!(error.to_string().contains("has not ended after 1s"), "{error}");
        }
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_trainer_that_dies_fails_every_rank() {
    let errors = on_ranks(|rank, host| {
        let (mut gpu, gather) = (Gpu::new(rank, host), operation(Pattern::Gather, rank, None, Dtype::Fp32));
        let (trainer, _) = gpu.attach_trainer(LONG_ENOUGH);
        gpu.run(gather.clone()).unwrap();
        if rank == 2 {
            trainer.close();
        }
        gpu.run(gather).unwrap_err().to_string()
    });
    assert!(errors[..2].iter().all(|error| error.contains("remote process exited")), "{errors:?}");
    assert!(errors[2].contains("the trainer that launches it is gone"), "{errors:?}");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_call_that_hangs_is_aborted_whichever_communicator_it_is_in() {
    let all_failed = Barrier::new(RANKS);
    on_ranks(|rank, host| {
        let (mut gpu, gather) = (Gpu::new(rank, host), operation(Pattern::Gather, rank, None, Dtype::Fp32));
        let (_, ended) = gpu.attach_trainer(Duration::from_secs(1));
        gpu.run(gather.clone()).unwrap();
        if rank < 2 {
            gpu.run(CollectiveOp { ranks: [0, 1].into(), ..gather.clone() }).unwrap();
            gpu.run(gather).unwrap_err();
        }
        all_failed.wait();
        drop(gpu);
        assert_eq!(ended.recv_timeout(LONG_ENOUGH), Err(mpsc::RecvTimeoutError::Disconnected));
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_peer_that_never_comes_ends_at_the_deadline() {
    let all_done = Barrier::new(RANKS);
    let errors = on_ranks(|rank, host| {
        let (mut gpu, gather) = (Gpu::new(rank, host), operation(Pattern::Gather, rank, None, Dtype::Fp32));
        gpu.attach_trainer(Duration::from_millis(50));
        // The last member takes the id for a larger group, so neither ever forms.
        let ranks = if rank < 2 { vec![0, 1, 2] } else { vec![0, 1, 2, 3] };
        let error = gpu.run(CollectiveOp { ranks: ranks.into(), ..gather }).unwrap_err();
        all_done.wait();
        error.to_string()
    });
    // The first to give up ends the wait of the others.
    assert!(errors.iter().any(|error| error.contains("has not ended after 50ms")), "{errors:?}");
}
