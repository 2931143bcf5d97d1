//! Whole jobs of real managers, with simulated trainers, devices and time.
//!
//! A failure prints its seed. `SEEDS=17..18 cargo test -p shardkeep-core --test simulation` repeats that run, and
//! a wider range searches further.
#![cfg(test)]

mod checkers;
mod device;
mod program;
mod trainer;
mod world;

use std::panic::{catch_unwind, resume_unwind};

use shardkeep_core::{
    Config, Dtype, Error, Estimate, Grid, Layout, Links, Offload, Role, Room, Rule, Workload,
};

use crate::program::{CHUNK_BYTES, Crash, Job, Op, change_row, grid, random, smallest_cache, steady};
use crate::world::{Report, Weather, run};

/// Runs `scenario` on the first `count` seeds, or on those that `SEEDS` names.
fn for_seeds(count: u64, scenario: impl Fn(u64) + std::panic::RefUnwindSafe) {
    let seeds = std::env::var("SEEDS").map_or(0..count, |seeds| {
        let (start, end) = seeds.split_once("..").expect("SEEDS is a range, such as 0..1000");
        start.parse().unwrap()..end.parse().unwrap()
    });
    for seed in seeds {
        if let Err(panic) = catch_unwind(|| scenario(seed)) {
            eprintln!("to repeat this run, set SEEDS={seed}..{}", seed + 1);
            resume_unwind(panic);
        }
    }
}

fn weather(seed: u64) -> Weather {
    [Weather::Calm, Weather::Gusty, Weather::Stormy, Weather::Heavy][seed as usize % 4]
}

#[test]
fn a_few_ranks_on_any_paths_get_what_plain_training_gets() {
    for_seeds(150, |seed| _ = run(&random(seed, 2..=6), weather(seed), seed).unwrap());
}

#[test]
fn up_to_64_ranks_on_any_paths_get_what_plain_training_gets() {
    for_seeds(6, |seed| {
        let ranks = if seed % 6 == 2 { 64..=64 } else { 7..=32 };
        run(&random(seed, ranks), weather(seed), seed).unwrap();
    });
}

#[test]
fn a_crash_at_any_point_of_the_protocol_loses_no_step_and_takes_none_twice() {
    let twins = grid(&[(Role::Replicate, 2), (Role::Shard, 2)]);
    for (grid, peer_copies) in [(Grid::sharded(3), 1), (twins, 0)] {
        let mut job =
            Job { peer_copies, ..steady(Config { precision: Dtype::Bf16, ..smallest_cache(grid) }, 2, 2) };
        job.programs.iter_mut().for_each(|program| program.extend([Op::ReadWeights(0), Op::Borrow(vec![1])]));
        for after in 0..run(&job, Weather::Calm, 0).unwrap()[0].happenings {
            for lost in [None, Some(0), Some(1 + after % 2)] {
                job.crashes = vec![Crash { after, lost }];
                run(&job, Weather::Calm, 0).unwrap();
            }
        }
    }
}

#[test]
fn a_crash_at_any_point_undoes_the_writes_and_flushes_that_no_transaction_has_committed() {
    let config = Config { precision: Dtype::Bf16, ..smallest_cache(Grid::sharded(2)) };
    let mut job = Job { peer_copies: 1, ..steady(config, 1, 2) };
    for (rank, program) in job.programs.iter_mut().enumerate() {
        let overwrite = |value: f32| {
            let weights = [Op::Borrow(vec![0]), Op::Release, Op::ReadWeights(0), Op::Write(0, value)];
            weights.into_iter().chain(change_row(1, value, rank == 0))
        };
        // Both before the end of an iteration, and twice after it.
        let end = program.iter().position(|op| matches!(op, Op::EndIteration)).unwrap();
        program.splice(
            end..=end,
            overwrite(5.0).chain([Op::EndIteration]).chain(overwrite(6.0)).chain(overwrite(7.0)),
        );
        program.insert(1, Op::CreateTable(4));
    }
    for after in 0..run(&job, Weather::Calm, 0).unwrap()[0].happenings {
        for lost in [None, Some(after % 2)] {
            job.crashes = vec![Crash { after, lost }];
            run(&job, Weather::Calm, 0).unwrap();
        }
    }
}

#[test]
fn any_job_outlives_crashes_and_lost_ranks_even_while_it_recovers() {
    for_seeds(150, |seed| {
        let (mut job, mut rng) = (random(seed, 2..=7), fastrand::Rng::with_seed(seed));
        let (ranks, length) = (job.programs.len(), run(&job, weather(seed), seed).unwrap()[0].happenings);
        let crash = |_| Crash {
            after: rng.usize(..length) >> rng.u8(..7),
            lost: rng.bool().then(|| rng.usize(..ranks)),
        };
        job.crashes = (0..8).map(crash).collect();
        run(&job, weather(seed), seed).unwrap();
    });
}

#[test]
fn one_seed_gives_one_run() {
    for_seeds(3, |seed| {
        let once = || run(&random(seed, 2..=6), Weather::Stormy, seed);
        assert_eq!(once(), once());
    });
}

#[test]
fn without_deadlines_the_bits_depend_on_neither_timing_nor_cache_size_nor_offload() {
    for_seeds(20, |seed| {
        let mut job = random(seed, 3..=8);
        // A rank that waits in one makes deadlines pass.
        job.programs.iter_mut().for_each(|program| program.retain(|op| !matches!(op, Op::Barrier)));
        let mut bits = Vec::new();
        for (chunks, weather, offload) in [
            (2, Weather::Calm, Offload::Nothing),
            (3, Weather::Gusty, Offload::Everything),
            (100, Weather::Gusty, Offload::Optimizer),
        ] {
            job.config.offload = offload;
            job.config.cache_bytes = Some(chunks * CHUNK_BYTES);
            let reports = run(&job, weather, seed + chunks as u64).unwrap();
            let deadlines: u64 = reports.iter().map(|report| report.stats.deadlines).sum();
            assert!(deadlines == 0 || matches!(weather, Weather::Gusty), "a deadline passed in calm weather");
            bits.extend(
                (deadlines == 0).then(|| reports.iter().map(|report| report.seen).collect::<Vec<_>>()),
            );
        }
        assert!(bits.iter().all(|seen| *seen == bits[0]));
    });
}

/// For each rank, how much `count` grows in one steady step.
fn per_step(config: &Config, chunks: usize, count: impl Fn(&Report) -> usize) -> Vec<usize> {
    let [short, long] = [1, 2].map(|steps| {
        let mut job = steady(config.clone(), chunks, steps);
        // A meeting, so that what the last step prefetches is counted on every rank.
        job.programs.iter_mut().for_each(|program| program.push(Op::Share(0.0)));
        run(&job, Weather::Heavy, 0).unwrap()
    });
    long.iter().zip(&short).map(|(long, short)| count(long) - count(short)).collect()
}

#[test]
fn control_traffic_per_rank_in_a_steady_step_does_not_grow_with_the_ranks() {
    for (ranks, chunks) in [(2, 8), (8, 8), (64, 8), (8, 64)] {
        let config = smallest_cache(Grid::sharded(ranks));
        let messages = per_step(&config, chunks, |report| report.messages).into_iter().max().unwrap();
        let bytes = per_step(&config, chunks, |report| report.message_bytes).into_iter().max().unwrap();
        println!("{ranks} ranks, {chunks} chunks: at most {messages} messages of {bytes} bytes in all");
        // Two gathers and a reduce per chunk and the three parts of a step, to a parent and four children.
        assert!(messages <= 5 * (3 * chunks + 3));
        assert!(bytes <= 16 * messages);
    }
}

#[test]
fn jitter_does_not_make_the_ranks_of_a_large_group_gather_apart() {
    let reports = run(&steady(smallest_cache(Grid::sharded(32)), 8, 2), Weather::Gusty, 0).unwrap();
    assert!(reports.iter().all(|report| report.stats.partial_gathers == 0));
}

#[test]
fn ranks_in_step_gather_together_and_a_larger_cache_saves_gathers() {
    for layout in [Layout::Sharded, Layout::Owner] {
        for (blocks, gathers) in [(2, 18), (6, 14), (10, 10)] {
            let cache_bytes = Some(blocks * CHUNK_BYTES);
            let config = Config { cache_bytes, layout, ..smallest_cache(Grid::sharded(4)) };
            assert_eq!(
                per_step(&config, 10, |report| report.stats.collective_gathers as usize),
                [gathers; 4]
            );
            assert_eq!(per_step(&config, 10, |report| report.stats.partial_gathers as usize), [0; 4]);
        }
    }
}

#[test]
fn the_planners_replay_counts_the_gathers_that_managers_make() {
    for blocks in [2, 3, 7, 12] {
        let config = Config { cache_bytes: Some(blocks * CHUNK_BYTES), ..smallest_cache(Grid::sharded(3)) };
        let Op::Register(manifest) = steady(config.clone(), 10, 0).programs[0].remove(0) else { panic!() };
        let workload = Workload {
            manifest,
            state_bytes: None,
            order: None,
            peer_copies: 0,
            links: Links::usual(&config),
        };
        let Estimate { traffic, sent_bytes, .. } = Estimate::new(&config, &workload).unwrap();
        assert_eq!(
            per_step(&config, 10, |report| report.stats.collective_gathers as usize),
            [traffic.gathers; 3]
        );
        let sent: usize = per_step(&config, 10, |report| report.stats.sent_bytes as usize).iter().sum();
        assert!(sent.abs_diff(3 * sent_bytes) < 3);
    }
}

#[test]
fn all_ranks_take_the_sizes_of_the_one_with_least_room_and_keep_them_when_it_is_replaced() {
    let mut job = Job { peer_copies: 1, ..steady(Config::new(Grid::sharded(3)), 8, 3) };
    for program in &mut job.programs {
        let Op::Register(manifest) = &mut program[0] else { panic!() };
        manifest.tensors.iter_mut().for_each(|tensor| tensor.shape = vec![32 << 10]);
    }
    let chunks = |reports: &[Report]| Vec::from_iter(reports.iter().map(|report| report.stats.chunks.len()));
    assert_eq!(chunks(&run(&job, Weather::Calm, 0).unwrap()), [1; 3]);

    job.cramped = Some((1, Room { ram_bytes: 77 << 19, ..Room::ANY }));
    let reports = run(&job, Weather::Calm, 0).unwrap();
    assert_eq!(chunks(&reports), [8; 3]);
    job.crashes = vec![Crash { after: reports[0].happenings * 2 / 3, lost: Some(1) }];
    assert_eq!(chunks(&run(&job, Weather::Calm, 0).unwrap()), [8; 3]);
}

/// Checks that the job fails with `expected` in its message once `change` is made to the program of any one rank.
fn assert_fails(change: fn(&mut Vec<Op>), kind: fn(String) -> Error, expected: &[&str]) {
    for_seeds(30, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let axes = [(Role::Model, 1..3), (Role::Replicate, 1..3), (Role::Shard, 2..8)];
        let mut job: Job =
            steady(smallest_cache(grid(&axes.map(|(role, sizes)| (role, rng.usize(sizes))))), 6, 2);
        let odd_one = rng.usize(..job.programs.len());
        change(&mut job.programs[odd_one]);
        let error = run(&job, weather(seed), seed).unwrap_err();
        let message = error.to_string();
        assert_eq!(error, kind(message.clone()));
        assert!(expected.iter().all(|part| message.contains(part)), "{message}");
        let mut numbers = message.split([' ', ',']).filter_map(|word| word.parse::<usize>().ok());
        assert!(numbers.any(|number| number == odd_one), "rank {odd_one} is not named in: {message}");
    });
}

#[test]
fn a_rank_with_another_model_fails_the_job_naming_the_parameter() {
    let widen = |program: &mut Vec<Op>| {
        if let Op::Register(manifest) = &mut program[0] {
            manifest.tensors[3..].iter_mut().for_each(|tensor| tensor.shape = vec![7]);
        }
    };
    assert_fails(widen, Error::ModelMismatch, &["w3 (shape [7]", "w3 (shape [128]"]);
}

#[test]
fn a_rank_that_takes_fewer_steps_fails_the_job_naming_the_step() {
    let stop_early = |program: &mut Vec<Op>| program.truncate(program.len() / 2 + 1);
    assert_fails(
        stop_early,
        Error::UnevenSteps,
        &["after 1 steps", "has finished", "is in optimizer.step()"],
    );
}

#[test]
fn a_rank_that_takes_more_steps_fails_the_job_naming_the_step() {
    let go_on = |program: &mut Vec<Op>| program.extend_from_within(1..);
    assert_fails(go_on, Error::UnevenSteps, &["after 2 steps", "has finished", "is in optimizer.step()"]);
}

#[test]
fn a_rank_with_another_learning_rate_fails_the_job_naming_both() {
    let slow_down = |program: &mut Vec<Op>| {
        if let [.., Op::Step(step), _] = &mut program[..]
            && let Some(Rule::Sgd(sgd)) = &mut step.groups[0].rule
        {
            sgd.lr = 0.25;
        }
    };
    assert_fails(slow_down, Error::UnevenSteps, &["lr: 0.25", "lr: 1.0"]);
}

#[test]
fn a_rank_that_clips_alone_fails_the_job_naming_both_calls() {
    let clip = |program: &mut Vec<Op>| program.insert(program.len() - 2, Op::Clip((0..6).collect(), 1.0));
    assert_fails(clip, Error::UnevenSteps, &["clip_grad_norm_()", "optimizer.step()"]);
}

#[test]
fn a_rank_that_discards_gradients_alone_fails_the_job_naming_the_parameter() {
    let discard = |program: &mut Vec<Op>| program.insert(program.len() - 2, Op::Discard((2..4).collect()));
    assert_fails(discard, Error::UnevenSteps, &["discarded the gradient of w2"]);
}

#[test]
fn a_rank_in_a_barrier_that_the_others_skip_fails_the_job_naming_both_calls() {
    let wait = |program: &mut Vec<Op>| program.insert(program.len() - 2, Op::Barrier);
    assert_fails(wait, Error::UnevenSteps, &["torch.distributed.barrier()", "optimizer.step()"]);
}

#[test]
fn a_barrier_that_the_others_skip_before_backward_fails_the_job_too() {
    assert_fails(
        |program| program.insert(1, Op::Barrier),
        Error::UnevenSteps,
        &["after 0 steps", "barrier()"],
    );
}
