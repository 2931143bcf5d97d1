//! Exchanges between ranks that are threads, joined over loopback TCP and within the process.
#![cfg(test)]

use std::collections::BTreeMap;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use shardkeep_collective::{Collective, Error, HostCollective, Link};
use shardkeep_core::{Dtype, Exchange, Incoming, Outgoing, Rank};
use shardkeep_device::cpu::{Cpu, Memory};
use shardkeep_device::{Array, Device};

/// In fp32 that is 12 MB, more than a socket's buffers take.
const LARGE: usize = 3_000_001;

/// Runs `body` on each rank, whose pods are given, and returns the results.
fn on_ranks<T: Send>(pods: &[usize], body: impl Fn(Rank, HostCollective) -> T + Sync) -> Vec<T> {
    let mut links: Vec<_> = pods.iter().map(|_| BTreeMap::new()).collect();
    for (a, b) in (0..pods.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
        let (at_a, at_b) = if pods[a] == pods[b] { Link::local_pair() } else { remote_pair() };
        links[a].insert(b, at_a);
        links[b].insert(a, at_b);
    }
    let body = &body;
    thread::scope(|scope| {
        let start = |(rank, links)| {
            scope.spawn(move || body(rank, HostCollective::new(Cpu::default(), rank, links).unwrap()))
        };
        let threads: Vec<_> = links.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn remote_pair() -> (Link, Link) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let dialed = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (Link::Remote(dialed), Link::Remote(listener.accept().unwrap().0))
}

fn zeros(dtype: Dtype, length: usize) -> Array<Memory> {
    let memory = Arc::new(Cpu::default().allocate(length * dtype.bytes()).unwrap());
    Array { memory, dtype, range: 0..length }
}

/// `offset + factor * (index % 13)`: small whole numbers, which every type holds exactly.
fn ramp(dtype: Dtype, length: usize, factor: usize, offset: usize) -> Array<Memory> {
    let period: Vec<_> = (0..13).flat_map(|index| ((offset + factor * index) as f32).to_le_bytes()).collect();
    let (wide, array) = (zeros(Dtype::Fp32, length), zeros(dtype, length));
    wide.write().unwrap().copy_from_slice(&period.repeat(length / 13 + 1)[..4 * length]);
    Cpu::default().combine(&array, &wide, 0.0).unwrap();
    array
}

fn is_equal(a: &Array<Memory>, b: &Array<Memory>) -> bool {
    *a.read().unwrap() == *b.read().unwrap()
}

fn cut(array: &Array<Memory>, pieces: usize) -> impl Iterator<Item = Array<Memory>> {
    let bound = move |piece| array.range.len() * piece / pieces;
    (0..pieces).map(move |piece| array.slice(bound(piece)..bound(piece + 1)))
}

/// Sends `source` to every rank in three pieces, and receives from each into `target(from)` in five.
fn all_to_all(
    (rank, size): (Rank, usize),
    source: &Array<Memory>,
    target: impl Fn(Rank) -> Array<Memory>,
    keep: f32,
) -> Exchange<Array<Memory>> {
    let mut exchange = Exchange::default();
    for (to, from) in (0..size).map(|turn| ((rank + turn) % size, (rank + size - turn) % size)) {
        exchange.sends.extend(cut(source, 3).map(|source| Outgoing { to, source }));
        let dtype = source.dtype;
        exchange.receives.extend(cut(&target(from), 5).map(|target| Incoming { from, dtype, target, keep }));
    }
    exchange
}

#[test]
fn a_gather_larger_than_the_sockets_and_cut_differently_at_each_end_arrives_whole() {
    on_ranks(&[0, 0, 1], |rank, mut collective| {
        let targets = [0; 3].map(|_| zeros(Dtype::Fp32, LARGE));
        let source = ramp(Dtype::Fp32, LARGE, 1, rank);
        collective.exchange(&all_to_all((rank, 3), &source, |from| targets[from].clone(), 0.0)).unwrap();
        for (from, target) in targets.iter().enumerate() {
            assert!(is_equal(target, &ramp(Dtype::Fp32, LARGE, 1, from)), "from {from} to {rank}");
        }
    });
}

#[test]
fn a_reduce_adds_every_rank_once_in_the_type_of_its_target() {
    // Several times the scratch buffer.
    let length = 1_000_003;
    on_ranks(&[0, 1, 1, 2], |rank, mut collective| {
        for (wire, sum) in
            [(Dtype::Fp32, Dtype::Fp32), (Dtype::Bf16, Dtype::Fp32), (Dtype::Bf16, Dtype::Bf16)]
        {
            let (source, target) = (ramp(wire, length, 1, rank), ramp(sum, length, 0, 100));
            collective.exchange(&all_to_all((rank, 4), &source, |_| target.clone(), 1.0)).unwrap();
            assert!(is_equal(&target, &ramp(sum, length, 4, 106)), "{wire:?} into {sum:?} on rank {rank}");
        }
    });
}

#[test]
fn a_sum_larger_than_the_sockets_takes_its_senders_in_order_wherever_they_are() {
    for pods in [[0, 0, 0], [0, 0, 1], [0, 1, 2]] {
        on_ranks(&pods, |rank, mut collective| {
            let (source, target) = (ramp(Dtype::Fp32, LARGE, 1, rank), ramp(Dtype::Fp32, LARGE, 0, 1));
            // Each sender doubles what came before it.
            collective.exchange(&all_to_all((rank, 3), &source, |_| target.clone(), 2.0)).unwrap();
            let offset = 8 + 4 * rank + 2 * ((rank + 2) % 3) + (rank + 1) % 3;
            assert!(is_equal(&target, &ramp(Dtype::Fp32, LARGE, 7, offset)), "rank {rank} of {pods:?}");
        });
    }
}

#[test]
fn a_source_may_be_overwritten_as_soon_as_its_exchange_returns() {
    for pods in [[0, 0], [0, 1]] {
        on_ranks(&pods, |rank, mut collective| {
            for round in 0..100 {
                let array = ramp(Dtype::Fp32, 1000, 1 - rank, round);
                let mut exchange = Exchange::default();
                if rank == 0 {
                    exchange.sends.push(Outgoing { to: 1, source: array.clone() });
                } else {
                    exchange.receives.push(Incoming {
                        from: 0,
                        dtype: array.dtype,
                        target: array.clone(),
                        keep: 0.0,
                    });
                }
                collective.exchange(&exchange).unwrap();
                assert!(is_equal(&array, &ramp(Dtype::Fp32, 1000, 1, round)));
                array.write().unwrap().fill(0);
            }
        });
    }
}

#[test]
fn ranks_in_different_exchanges_fail_rather_than_mix_them_up() {
    for pods in [[0, 0], [0, 1]] {
        let errors = on_ranks(&pods, |rank, mut collective| {
            let (source, target) = (zeros(Dtype::Fp32, LARGE + rank), zeros(Dtype::Fp32, LARGE + rank));
            collective.exchange(&all_to_all((rank, 2), &source, |_| target.clone(), 0.0)).unwrap_err()
        });
        // The first to notice hangs up, perhaps before the other has.
        assert!(matches!(errors[..], [Error::Mismatch(1), _] | [_, Error::Mismatch(0)]), "{errors:?}");
    }
}

#[test]
fn a_rank_that_is_gone_is_named() {
    for pods in [[0, 0], [0, 1]] {
        let results = on_ranks(&pods, |rank, mut collective| {
            let (source, target) = (zeros(Dtype::Fp32, LARGE), zeros(Dtype::Fp32, LARGE));
            (rank == 0).then(|| collective.exchange(&all_to_all((0, 2), &source, |_| target.clone(), 0.0)))
        });
        assert!(matches!(results[0], Some(Err(Error::Lost(1, _)))), "{results:?}");
    }
}
