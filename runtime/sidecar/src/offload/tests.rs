//! Whatever runs through the pool must give the bits that it gives in memory.

use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardkeep_core::{Adam, Buffer, Combine, Dtype, Field, Region, Rows, Rule, Update, Use, Work};
use shardkeep_device::Device;
use shardkeep_device::cpu::Cpu;

use super::disk::{Disk, SECTOR_BYTES};
use super::pool::{Load, Pool};
use super::ring::{Ring, Run};
use super::{Offloaded, plan};
use crate::store::{Operation, Store};

/// An update of all of them fills several slots.
const ELEMENTS: usize = 40_000;
const SLOT_BYTES: usize = 128 << 10;
const SEED: Buffer = Buffer::Slab(0);
const COPY: Buffer = Buffer::Slab(1);
const INDEX: Buffer = Buffer::Slab(2);
const TABLE: Buffer = Buffer::Table(0, 0);
const FIELDS: [(Field, Dtype); 5] = [
    (Field::Working, Dtype::Bf16),
    (Field::Gradient, Dtype::Bf16),
    (Field::Master, Dtype::Fp32),
    (Field::Moment(0, 0), Dtype::Fp32),
    (Field::Moment(0, 1), Dtype::Fp32),
];

fn seeded() -> Config {
    Config { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The number of slots, and whether to try io_uring and direct IO.
#[derive(Clone, Copy, Debug)]
struct Path(usize, bool, bool);

fn paths() -> impl Strategy<Value = Path> {
    (1..5usize, any::<bool>(), any::<bool>()).prop_map(|(slots, ring, direct)| Path(slots, ring, direct))
}

impl Path {
    fn open(self) -> (Disk, Vec<Option<Ring>>) {
        let mut disk = Disk::create(&std::env::temp_dir(), 7).unwrap();
        if !self.2 {
            disk.use_page_cache().unwrap();
        }
        (disk, (0..self.0).map(|_| Ring::new().ok().filter(|_| self.1)).collect())
    }

    fn offloaded(self) -> Offloaded<Cpu> {
        let (disk, rings) = self.open();
        Offloaded::new(&Cpu::default(), disk, rings, SLOT_BYTES).unwrap()
    }
}

fn field(chunk: usize, field: usize, range: std::ops::Range<usize>) -> Region {
    Region { buffer: Buffer::State(chunk, FIELDS[field].0, 0), dtype: FIELDS[field].1, range }
}

fn state() -> impl Iterator<Item = Region> {
    let table = Region { buffer: TABLE, dtype: Dtype::Bf16, range: 0..ELEMENTS };
    (0..2).flat_map(|chunk| (0..FIELDS.len()).map(move |at| field(chunk, at, 0..ELEMENTS))).chain([table])
}

fn store(offloaded: Option<Offloaded<Cpu>>) -> Store<Cpu> {
    let (cpu, is_offloaded) = (Cpu::default(), offloaded.is_some());
    let mut store = Store::new(cpu, offloaded);
    for region in state() {
        match is_offloaded {
            true => store.allocate_on_disk(region.buffer, region.bytes().end).unwrap(),
            false => store.adopt(region.buffer, Arc::new(cpu.allocate(region.bytes().end).unwrap())),
        }
    }
    [SEED, COPY, INDEX]
        .into_iter()
        .for_each(|slab| store.adopt(slab, Arc::new(cpu.allocate(4 * ELEMENTS).unwrap())));
    let seed = (0..ELEMENTS).flat_map(|at| (1.0 + (at % 1009) as f32 / 7.0).to_ne_bytes());
    fill(&store, SEED, &seed.collect::<Vec<_>>());
    store
}

fn fill(store: &Store<Cpu>, buffer: Buffer, bytes: &[u8]) -> Region {
    let region = Region { buffer, dtype: Dtype::Bf16, range: 0..bytes.len() / 2 };
    store.resolve(&region).unwrap().write().unwrap().copy_from_slice(bytes);
    region
}

fn bits(store: &Store<Cpu>, source: Region) -> Vec<u8> {
    let target = Region { buffer: COPY, ..source.clone() };
    store.apply([Operation::Combine(Combine { target: target.clone(), source, keep: 0.0 })]).unwrap();
    store.resolve(&target).unwrap().read().unwrap().to_vec()
}

/// A kind, a chunk, a field and two ends, which are often equal or on a page's edge.
type Sketch = (u8, usize, usize, [usize; 2]);

fn sketches() -> impl Strategy<Value = Vec<Sketch>> {
    let end = || prop_oneof![0..=ELEMENTS, (0..5usize).prop_map(|at| at * 4096), Just(ELEMENTS)];
    vec((0..6u8, 0..2usize, 0..FIELDS.len(), [end(), end()]), 0..8)
}

fn operation(&(kind, chunk, at, [a, b]): &Sketch) -> Operation {
    let range = a.min(b)..a.max(b);
    let of = |at| field(chunk, at, range.clone());
    let source = Region { buffer: SEED, dtype: Dtype::Fp32, range: 0..range.len() };
    let adam = Adam {
        lr: 0.1,
        betas: (0.9, 0.99),
        eps: 1e-8,
        weight_decay: 0.1,
        decoupled_weight_decay: true,
        maximize: false,
    };
    match kind {
        0 | 1 => Operation::Combine(Combine { target: of(at), source, keep: kind.into() }),
        2 | 3 => Operation::Scale(of(at), f32::from(kind - 2) * 0.3),
        4 => Operation::Measure(of(at)),
        _ => Operation::Update(Update {
            rule: Rule::Adam(adam),
            step: 1,
            gradient: of(1),
            gradient_scale: 0.5,
            master: of(2),
            moments: vec![of(3), of(4)],
            working: Some(of(0)),
        }),
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn operations_of_any_size_give_the_bits_that_they_give_in_memory(path in paths(), work in vec(sketches(), 1..5)) {
        let (plain, offloaded) = (store(None), store(Some(path.offloaded())));
        for sketches in &work {
            let measured = |store: &Store<Cpu>| store.apply(sketches.iter().map(operation)).unwrap();
            prop_assert_eq!(measured(&plain), measured(&offloaded));
        }
        for region in state() {
            prop_assert!(bits(&plain, region.clone()) == bits(&offloaded, region));
        }
    }

    #[test]
    fn scattered_and_repeated_rows_move_as_they_do_in_memory(
        path in paths(),
        row_len in prop_oneof![1..40usize, 2000..5000usize],
        batches in vec((any::<bool>(), vec(any::<u16>(), 0..8)), 1..6),
    ) {
        let results = [store(None), store(Some(path.offloaded()))].map(|mut store| {
            let (table, mut seen) = (state().last().unwrap(), Vec::new());
            for (puts, rows) in &batches {
                let index = rows.iter().flat_map(|&row| ((usize::from(row) % (ELEMENTS / row_len)) as u64).to_ne_bytes());
                let index = fill(&store, INDEX, &index.collect::<Vec<_>>());
                let buffer = if *puts { SEED } else { COPY };
                let values = Region { buffer, dtype: Dtype::Bf16, range: 0..rows.len() * row_len };
                let rows = Rows { table: table.clone(), row_len, index, values };
                store.run(if *puts { Work::Put(rows.clone()) } else { Work::Take(rows.clone()) }).unwrap();
                seen.push(store.resolve(&rows.values).unwrap().read().unwrap().to_vec());
            }
            (seen, bits(&store, table))
        });
        prop_assert!(results[0] == results[1]);
    }

    #[test]
    fn loads_are_visited_in_order_and_wait_for_a_free_slot(path in paths(), sectors in 0..20usize) {
        let (disk, rings) = path.open();
        let (start, disk) = (disk.extend(20 * SECTOR_BYTES as u64).unwrap().start, Arc::new(disk));
        let pool = Pool::start(&disk, rings, SECTOR_BYTES).unwrap();
        let buffers: Vec<_> = pool.buffers().collect();
        for pass in 0..3 {
            let loads = (0..sectors).map(|sector| {
                let runs = vec![Run { in_file: start + (sector * SECTOR_BYTES) as u64, in_buffer: 0..SECTOR_BYTES }];
                Load { reads: runs.clone(), writes: runs, work: sector }
            });
            let mut visits = Vec::new();
            pool.stream(loads.collect(), |slot, sector| {
                // The loan fails if the slot's thread still has the buffer.
                let mut bytes = buffers[slot].write(0..SECTOR_BYTES)?;
                visits.push((sector, slot, bytes.iter().all(|&byte| usize::from(byte) == pass * sector)));
                bytes.fill(((pass + 1) * sector) as u8);
                Ok(())
            }).unwrap();
            prop_assert_eq!(visits, (0..sectors).map(|sector| (sector, sector % path.0, true)).collect::<Vec<_>>());
        }
    }
}

#[test]
fn only_the_edges_of_what_is_overwritten_are_read() {
    let extents = [(field(0, 2, 0..0).buffer, 0..1 << 20)].into();
    let operations = [Use::Overwrite, Use::Change].map(|how| vec![(field(0, 2, 100..10_000), how)]);
    let loads = plan::plan(&operations, &extents, SLOT_BYTES).unwrap();
    let in_file =
        |runs: &[Run]| runs.iter().map(|run| (run.in_file, run.in_buffer.len())).collect::<Vec<_>>();
    assert_eq!(in_file(&loads[0].reads), [(0, 8192), (4 * 8192, 8192)]);
    assert_eq!(in_file(&loads[0].writes), [(0, 5 * 8192)]);
}

#[test]
fn a_file_that_was_cut_short_fails_reads_and_writes_by_name() {
    for (ring, kind) in [(true, 4), (false, 4), (true, 0), (false, 0)] {
        let offloaded = Path(2, ring, true).offloaded();
        let disk = offloaded.disk.clone();
        let store = store(Some(offloaded));
        disk.file.set_len(8192).unwrap();
        let message = store.apply([operation(&(kind, 1, 2, [0, 4096]))]).unwrap_err().to_string();
        assert!(
            message.contains("the offload file of rank 7 in /") && message.contains("cut short"),
            "{message}"
        );
    }
}

#[test]
fn a_short_read_is_an_error() {
    for ring in [true, false] {
        let (disk, rings) = Path(1, ring, true).open();
        let pool = Pool::start(&Arc::new(disk), rings, SLOT_BYTES).unwrap();
        let reads = vec![Run { in_file: 0, in_buffer: 0..SLOT_BYTES }];
        let error =
            pool.stream(vec![Load { reads, writes: Vec::new(), work: () }], |_, ()| Ok(())).unwrap_err();
        assert!(error.to_string().contains("came up short"), "{error}");
    }
}

#[test]
fn a_row_past_the_end_is_an_error() {
    let mut store = store(Some(Path(1, true, true).offloaded()));
    for row in [ELEMENTS as u64 / 4, u64::MAX] {
        let (index, values) = (fill(&store, INDEX, &row.to_ne_bytes()), fill(&store, COPY, &[0; 8]));
        assert!(
            store.run(Work::Put(Rows { table: state().last().unwrap(), row_len: 4, index, values })).is_err()
        );
    }
}

#[test]
fn any_two_regions_of_the_disk_combine_as_they_do_in_memory() {
    let seed = Region { buffer: SEED, dtype: Dtype::Fp32, range: 0..ELEMENTS };
    let results = [store(None), store(Some(Path(2, false, false).offloaded()))].map(|mut store| {
        for (target, source, keep) in [
            (field(0, 2, 0..ELEMENTS), seed.clone(), 0.0),
            (field(1, 3, 100..30_100), field(0, 2, 5000..35_000), 0.0),
            (field(1, 0, 0..9000), field(1, 3, 4000..13_000), 0.5),
        ] {
            store.run(Work::Combine(vec![Combine { target, source, keep }])).unwrap();
        }
        state().map(|region| bits(&store, region)).collect::<Vec<_>>()
    });
    assert!(results[0] == results[1]);
}
