//! The pod's progress and its ranks' counters, for Prometheus. The counters start again with each attempt.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use shardkeep_core::Stats;

use crate::state::State;

type Labels = Vec<(&'static str, String)>;
type Samples = Vec<(Labels, f64)>;

pub(crate) fn encode(state: &State) -> Result<String, std::fmt::Error> {
    let (status, progress) = (&state.status, &state.status.progress);
    let one = |value: Option<f64>| Vec::from_iter(value.map(|value| (Labels::new(), value)));
    let by_rank = |label: &'static str, values: fn(&Stats) -> Vec<(&'static str, f64)>| -> Samples {
        let samples = status
            .stats
            .iter()
            .flat_map(|(rank, stats)| values(stats).into_iter().map(move |found| (rank, found)));
        samples
            .map(|(rank, (kind, value))| (vec![("rank", rank.to_string()), (label, kind.into())], value))
            .collect()
    };
    let logged = progress
        .metrics
        .iter()
        .filter_map(|(name, text)| Some((name, text.parse().ok().filter(|x: &f64| x.is_finite())?)));
    let gauges = [
        ("step", "Iterations that stepped an optimizer", one(Some(progress.step as f64))),
        (
            "step_seconds",
            "The time between the last two steps",
            one(status.step_time.map(|time| time.as_secs_f64())),
        ),
        (
            "checkpoint_age_seconds",
            "The time since the last checkpoint was written or resumed from; only on pod 0",
            one(status.last_saved.map(|at| state.now.saturating_sub(at).as_secs_f64())),
        ),
        (
            "checkpoint_failing",
            "Whether the last checkpoint failed",
            one(Some(progress.checkpoint_error.is_some().into())),
        ),
        (
            "memory_bytes",
            "State, cache and buffers",
            by_rank("tier", |s| {
                vec![
                    ("gpu", s.gpu_bytes as f64),
                    ("host", s.host_bytes as f64),
                    ("disk", s.disk_bytes as f64),
                ]
            }),
        ),
        (
            "logged",
            "The latest value given to shardkeep.log",
            logged.map(|(name, x)| (vec![("name", name.clone())], x)).collect(),
        ),
    ];
    let counters = [
        ("restarts", "Restarts of the trainers", one(Some(progress.restarts.into()))),
        (
            "skipped_steps",
            "Steps skipped for a gradient that was not finite",
            one(Some(progress.skipped_steps as f64)),
        ),
        (
            "wait_seconds",
            "Time for which the trainer was blocked. The rest of a step is its own",
            by_rank("for", |s| {
                vec![("weights", s.waits.weights), ("gradients", s.waits.gradients), ("ranks", s.waits.ranks)]
            }),
        ),
        (
            "work_seconds",
            "Time that the sidecar worked",
            by_rank("on", |s| vec![("update", s.update_seconds)]),
        ),
        (
            "moved_bytes",
            "Weights, gradients and rows sent to other ranks",
            by_rank("through", |s| vec![("sidecar", s.sent_bytes as f64), ("nccl", s.nccl_bytes as f64)]),
        ),
        (
            "cache_lookups",
            "Uses of a chunk",
            by_rank("result", |s| vec![("hit", s.cache_hits as f64), ("miss", s.cache_misses as f64)]),
        ),
    ];

    let mut registry = Registry::with_prefix("shardkeep");
    for (name, help, samples) in gauges {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        samples.iter().for_each(|(labels, value)| _ = family.get_or_create(labels).set(*value));
        registry.register(name, help, family);
    }
    for (name, help, samples) in counters {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        samples.iter().for_each(|(labels, value)| _ = family.get_or_create(labels).inc_by(*value));
        registry.register(name, help, family);
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_logged_name_stays_text() {
        let mut state = State::default();
        state.status.progress.metrics = [("a\"} 1\nup{x=\"\\".into(), "2.5".into())].into();
        let line = r#"shardkeep_logged{name="a\"} 1\nup{x=\"\\"} 2.5"#;
        assert!(encode(&state).unwrap().lines().any(|found| found == line));
    }
}
