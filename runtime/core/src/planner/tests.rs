use proptest::prelude::*;

use super::*;
use crate::{Dtype, Grid, IoPool, Layout, TensorSpec};

const MIB: usize = 1 << 20;

fn model(dtype: Dtype, elements: impl IntoIterator<Item = usize>) -> Manifest {
    let spec =
        |len| TensorSpec { name: "w".into(), shape: vec![len], strides: vec![1], dtype, trainable: true };
    Manifest { tensors: elements.into_iter().map(spec).collect(), moments: 2, ..Manifest::default() }
}

fn gpt2(dtype: Dtype) -> Manifest {
    let layer = [1, 1, 3 * 768, 3, 768, 1, 1, 1, 4 * 768, 4, 4 * 768, 1];
    let rows = [50257, 1024].into_iter().chain(layer.repeat(12)).chain([1, 1]);
    model(dtype, rows.map(|rows| rows * 768))
}

fn limited(config: Config, ram_bytes: usize) -> Config {
    Config { room: Room { ram_bytes, ..Room::ANY }, ..config }
}

fn on(ranks: usize) -> Config {
    Config::new(Grid::sharded(ranks))
}

fn estimate(config: &Config, manifest: &Manifest) -> Estimate {
    let workload = Workload {
        manifest: manifest.clone(),
        state_bytes: None,
        order: None,
        peer_copies: 0,
        links: Links::usual(config),
    };
    Estimate::new(config, &workload).unwrap()
}

fn refusal(config: &Config, manifest: &Manifest) -> String {
    estimate(config, manifest).verdict.unwrap_err().to_string()
}

#[test]
fn gpt2_takes_less_padding_and_memory_than_at_the_largest_size_and_no_more_gathers() {
    for manifest in [gpt2(Dtype::Bf16), gpt2(Dtype::Fp32)] {
        let auto = estimate(&on(2), &manifest);
        let largest = estimate(&Config { chunk_bytes: Some(16 * MIB), ..on(2) }, &manifest);
        assert_eq!(auto.choice.cache_reason, CacheReason::Whole);
        assert_eq!((auto.traffic.gathered_bytes, auto.sent_bytes), (largest.sent_bytes, largest.sent_bytes));
        assert!(auto.traffic.gathers <= largest.traffic.gathers);
        assert!(auto.choice.padding_percent < largest.choice.padding_percent && auto.choice < largest.choice);
    }
}

#[test]
fn a_frozen_model_that_the_cache_holds_is_never_gathered_again() {
    let mut manifest = gpt2(Dtype::Bf16);
    manifest.tensors.iter_mut().for_each(|tensor| tensor.trainable = false);
    assert_eq!(estimate(&on(2), &manifest).traffic, StepTraffic::default());
}

#[test]
fn chunks_stay_large_where_they_size_the_gradient_buffers_of_fused_ones() {
    let manifest = model(Dtype::Fp32, [5 * MIB, 1024].repeat(20));
    assert_eq!(estimate(&on(2), &manifest).choice.sizes.chunk_bytes, 16 * MIB);
}

#[test]
fn a_later_model_shares_the_blocks_of_the_first_unless_they_are_too_small() {
    let (large, tiny) = (gpt2(Dtype::Bf16), model(Dtype::Bf16, [100, 10]));
    let sizes = |first: &Manifest, second: &Manifest| {
        let (planner, choice) = Planner::new(on(2), 1).with(first).unwrap();
        [choice, planner.choose(second).unwrap()].map(|choice| choice.sizes.chunk_bytes)
    };
    let [own, shared] = sizes(&large, &tiny);
    assert_eq!((shared, sizes(&tiny, &large)), (own, [320, own]));
}

#[test]
fn instant_hops_call_for_smaller_chunks_than_the_job_would_take() {
    let links = Links { bytes_per_second: 1e9, latency_seconds: 0.0 };
    let workload =
        Workload { manifest: gpt2(Dtype::Fp32), state_bytes: None, order: None, peer_copies: 0, links };
    let Estimate { choice, better_chunk_bytes, .. } = Estimate::new(&on(2), &workload).unwrap();
    assert!(better_chunk_bytes.unwrap() < choice.sizes.chunk_bytes);
}

#[test]
fn seventy_billion_parameters_on_512_gpus_keep_sixteen_bytes_each() {
    let layer = [8192, 1024, 1024, 8192, 28672, 28672, 28672, 1, 1];
    let rows = Vec::from_iter([32000].into_iter().chain(layer.repeat(80)).chain([1, 32000]));
    let config = Config { has_gpu: true, ..on(512) };
    let Estimate { memory, .. } = estimate(&config, &model(Dtype::Bf16, rows.iter().map(|rows| rows * 8192)));
    let (state, share) = (memory[0].2 + memory[1].2, rows.iter().sum::<usize>() * 8192 * 16 / 512);
    assert!((share..share + share / 1000).contains(&state));
}

#[test]
fn a_limit_that_leaves_no_memory_for_a_cuda_context_is_refused() {
    let (manifest, config) =
        (model(Dtype::Fp32, [1024; 4]), |mib| Config { has_gpu: true, ..limited(on(1), mib * MIB) });
    assert!(estimate(&config(280), &manifest).verdict.is_err());
    assert!(estimate(&config(400), &manifest).verdict.is_ok());
}

#[test]
fn a_tight_limit_names_the_io_pool_and_a_chunk_size_that_is_set() {
    let (manifest, tight) = (model(Dtype::Fp32, [MIB / 4; 32]), limited(on(1), 60 * MIB));
    let offload = "set offload.device: nvme and offload.parameters: true";
    let says = refusal(&tight, &manifest);
    assert!(says.contains(&format!("{offload} and ioPool.bufferSize: 1Mi (128Mi of disk)")), "{says}");
    let says = refusal(&Config { chunk_bytes: Some(16 * MIB), ..tight.clone() }, &manifest);
    assert!(says.contains(&format!("{offload} and chunks.size: auto and ioPool.bufferSize: 1Mi")), "{says}");

    let io_pool = IoPool { wanted_buffer_bytes: MIB, ..tight.io_pool };
    let advised = estimate(&Config { offload: Offload::Everything, io_pool, ..tight }, &manifest);
    assert_eq!((advised.verdict.is_ok(), advised.choice.chunk_reason), (true, ChunkReason::Room));
}

#[test]
fn replicas_are_advised_only_if_enough_of_them_would_help() {
    let manifest = model(Dtype::Fp32, [MIB / 4; 32]);
    assert!(refusal(&limited(on(1), 60 * MIB), &manifest).ends_with("or add replicas along a shard axis"));
    let says = refusal(&limited(on(1), 30 * MIB), &manifest);
    assert!(
        says.contains("of disk; raise runtime.resources.limits.memory") && !says.contains("replicas"),
        "{says}"
    );
}

#[test]
fn quantities_have_at_most_one_decimal() {
    let shown = [0, 1000, 128 << 10, 27 << 19, usize::MAX].map(|bytes| Quantity(bytes).to_string());
    assert_eq!(shown, ["0", "1000", "128Ki", "13.5Mi", "16Ei"]);
}

prop_compose! {
    fn any_job()(
        layer in prop::collection::vec((1..1usize << 23, 0..12usize), 1..6),
        layers in 1..60usize,
        ranks in 1..9usize,
        (is_narrow, has_gpu, has_owners) in any::<(bool, bool, bool)>(),
    ) -> (Config, Manifest) {
        let layer = Vec::from_iter(layer.into_iter().map(|(len, shift)| 1 + (len >> (shift * shift / 10))));
        let layout = if has_owners { Layout::Owner } else { Layout::Sharded };
        (Config { has_gpu, layout, ..on(ranks) }, model(if is_narrow { Dtype::Bf16 } else { Dtype::Fp32 }, layer.repeat(layers)))
    }
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 64, ..crate::seeded() })]

    #[test]
    fn auto_is_as_quick_as_the_largest_sizes_and_touches_no_more_memory((config, manifest) in any_job()) {
        let planner = Planner::new(config.clone(), 1);
        let sizes = planner.choose(&manifest).unwrap().sizes;
        let [auto, largest] = [(sizes.chunk_bytes, sizes.cache_bytes), (config.most_chunk_bytes(), config.most_cache_bytes())]
            .map(|(chunk_bytes, cache_bytes)| {
                let draft = Draft::new(&planner, &manifest, chunk_bytes).unwrap();
                let touched = draft.touched_bytes(cache_bytes);
                let traffic = StepTraffic::replay(&draft.finish(cache_bytes).unwrap(), &there_and_back(&manifest));
                (touched, traffic.seconds(&config, Links::usual(&config)))
            });
        prop_assert!(auto.0 <= largest.0 && auto.1 <= largest.1 * TOLERANCE);
    }

    #[test]
    fn only_a_lack_of_room_changes_the_chunk_size((config, manifest) in any_job(), room in 40..2000usize, cache in 0..99usize) {
        let choose = |config| Planner::new(config, 1).choose(&manifest).unwrap();
        let liked = choose(config.clone());
        let other = Config { offload: Offload::Everything, cache_bytes: (cache < 50).then_some(cache * MIB), ..config };
        let choice = choose(limited(other.clone(), room * MIB));
        prop_assert!(choice.is_sound(&other));
        match choice.chunk_reason {
            ChunkReason::Room => prop_assert!(estimate(&limited(other, room * MIB), &manifest).verdict.is_ok()),
            _ => prop_assert_eq!(choice.sizes.chunk_bytes, liked.sizes.chunk_bytes),
        }
    }

    #[test]
    fn the_limit_that_is_advised_is_enough((config, manifest) in any_job(), room in 1..300usize) {
        let (planner, _) = Planner::new(limited(config.clone(), room * MIB), 1).with(&manifest).unwrap();
        prop_assert!(estimate(&limited(config, planner.needs().ram_bytes), &manifest).verdict.is_ok());
    }
}
