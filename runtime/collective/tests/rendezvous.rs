//! Two pods find each other on loopback, whoever else calls.
#![cfg(test)]

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use shardkeep_collective::{Channel, Collective, HostCollective, LinkId, Lobby};
use shardkeep_core::{Dtype, Exchange, Incoming, Outgoing, Rank};
use shardkeep_device::Array;
use shardkeep_device::cpu::{Cpu, Memory};

const SECRET: &str = "the secret";
const GENERATION: u64 = 2;

struct Pod {
    address: SocketAddr,
    waiting: mpsc::Receiver<String>,
    links: JoinHandle<BTreeMap<LinkId, TcpStream>>,
}

/// Rank 0, or else a rank 1 that dials it at `leader`.
fn pod(leader: Option<SocketAddr>, secret: &str, generation: u64) -> Pod {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let local = Rank::from(leader.is_some());
    let link = |channel| (LinkId { local, remote: 1 - local, channel }, leader.unwrap_or(address));
    let wanted = [Channel::Control(0), Channel::Control(1)].map(link).into();
    let lobby = Lobby::open(listener, secret.into()).unwrap();
    let (report, waiting) = mpsc::channel();
    let links = thread::spawn(move || {
        lobby.rendezvous(generation, &wanted, |why| report.send(why).is_ok()).unwrap().unwrap_or_default()
    });
    Pod { address, waiting, links }
}

/// Starts the real rank 1, and checks that both of the leader's links lead to it.
fn assert_joins(leader: Pod) {
    let follower = pod(Some(leader.address), SECRET, GENERATION);
    let [ours, theirs] = [leader.links, follower.links].map(|links| links.join().unwrap());
    assert_eq!((ours.len(), theirs.len()), (2, 2));
    for (id, mut stream) in &ours {
        stream.write_all(&[u8::from(id.channel == Channel::Control(1))]).unwrap();
    }
    for (id, mut stream) in &theirs {
        let mut byte = [0xff];
        stream.read_exact(&mut byte).unwrap();
        assert_eq!(byte, [u8::from(id.channel == Channel::Control(1))]);
    }
}

#[test]
fn a_wrong_secret_or_an_older_generation_is_refused_and_the_member_still_joins() {
    for (secret, generation) in [("a guess", GENERATION), (SECRET, GENERATION - 1)] {
        let leader = pod(None, SECRET, GENERATION);
        let why = pod(Some(leader.address), secret, generation).waiting.recv().unwrap();
        assert!(why.contains("refused this job's secret or generation"), "{why}");
        assert_joins(leader);
    }
}

#[test]
fn a_caller_that_says_nothing_does_not_hold_up_the_member() {
    let leader = pod(None, SECRET, GENERATION);
    let mut silent = TcpStream::connect(leader.address).unwrap();
    silent.read_exact(&mut [0; 8]).unwrap();
    assert_joins(leader);
    silent.set_nonblocking(true).unwrap();
    let still_open = silent.read(&mut [0]).unwrap_err();
    assert_eq!(still_open.kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn callers_that_take_every_place_do_not_keep_the_member_out() {
    let leader = pod(None, SECRET, GENERATION);
    let call = |_| {
        let mut stream = TcpStream::connect(leader.address).unwrap();
        stream.read_exact(&mut [0; 8]).map(|()| stream).unwrap()
    };
    let mut silent: Vec<_> = (0..200).map(call).collect();
    assert_joins(leader);
    // Their own timeout has not freed any place.
    let last = silent.last_mut().unwrap();
    last.set_nonblocking(true).unwrap();
    assert_eq!(last.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn a_listener_of_another_version_is_named_in_what_the_pod_waits_for() {
    let newer = TcpListener::bind("127.0.0.1:0").unwrap();
    let follower = pod(Some(newer.local_addr().unwrap()), SECRET, GENERATION);
    let (mut stream, _) = newer.accept().unwrap();
    stream.write_all(b"shkr\x63\0\0\0").unwrap();
    let why = follower.waiting.recv().unwrap();
    assert!(why.contains("speaks protocol 99"), "{why}");
    // The pod keeps dialing, so its port must not pass to another test.
    std::mem::forget(newer);
}

#[test]
fn ranks_open_a_data_link_only_to_exchange_and_stop_waiting_for_one_when_the_attempt_ends() {
    let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = Vec::from_iter(listeners.iter().map(|listener| listener.local_addr().unwrap()));
    let [unused, listeners @ ..] = listeners;
    let links = listeners
        .map(|listener| Lobby::open(listener, SECRET.into()).unwrap().data_links(0, 1, addresses.clone()));
    let [mut first, mut second] = [1, 2].map(|rank| {
        HostCollective::new(Cpu::default(), rank, BTreeMap::new())
            .unwrap()
            .reaching(Some(links[rank - 1].clone()))
    });
    let [source, target] = [(); 2].map(|()| Array {
        memory: Arc::new(Memory::private(4).unwrap()),
        dtype: Dtype::Fp32,
        range: 0..1,
    });
    let receive = Incoming { from: 2, dtype: Dtype::Fp32, target: target.clone(), keep: 0.0 };
    let receive = Exchange { sends: Vec::new(), receives: vec![receive] };

    source.write().unwrap().copy_from_slice(b"sent");
    second.exchange(&Exchange { sends: vec![Outgoing { to: 1, source }], receives: Vec::new() }).unwrap();
    first.exchange(&receive).unwrap();
    assert_eq!(*target.read().unwrap(), *b"sent");
    unused.set_nonblocking(true).unwrap();
    assert!(unused.accept().is_err(), "rank 0 was dialled");

    let mut uncalled =
        HostCollective::new(Cpu::default(), 1, BTreeMap::new()).unwrap().reaching(Some(links[0].clone()));
    let waiting = thread::spawn(move || uncalled.exchange(&receive).unwrap_err().to_string());
    links[0].close();
    assert!(waiting.join().unwrap().contains("lost the connection to the sidecar of rank 2"));
}
