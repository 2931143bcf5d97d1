//! From a job's settings to the runtime's.

use shardkeep_core::{Axis, Config, Dtype, Grid, IoPool, Layout, Offload, Role, Tier};
use shardkeep_crds::{self as crds, MAX_RANKS, Settings};

/// Far more than any machine has, and far from overflow.
const MAX_SIZE_BYTES: u64 = 1 << 60;

/// Checks what the runtime takes for granted, since the settings may have been typed by hand.
pub fn config(settings: &Settings, pod: u32) -> Result<Config, String> {
    let Settings { replicas, chunks, offload, axes, .. } = settings;
    if pod >= *replicas {
        return Err(format!("--pod {pod} is not in a job of {replicas} replicas: pods count from 0"));
    }
    let world = replicas.checked_mul(settings.ranks_per_pod).filter(|world| (1..=MAX_RANKS).contains(world));
    if world.is_none() || world != axes.iter().try_fold(1, |product, axis| axis.size.checked_mul(product)) {
        return Err(format!(
            "--settings: the axes' sizes must multiply to replicas times ranksPerPod, at most {MAX_RANKS}"
        ));
    }
    if chunks.size_bytes.is_some_and(|bytes| !(1..=MAX_SIZE_BYTES).contains(&bytes)) {
        return Err(format!("--settings: chunks.sizeBytes must be from 1 to {MAX_SIZE_BYTES}"));
    }
    if !(1..=64).contains(&offload.slots) || offload.buffer_bytes.is_some_and(|bytes| bytes > 1 << 30) {
        return Err(
            "--settings: offload.slots must be from 1 to 64, and offload.bufferBytes at most 1Gi".to_owned()
        );
    }
    let axis = |axis: &crds::Axis| Axis {
        name: axis.name.clone(),
        size: axis.size as usize,
        role: match axis.role {
            crds::Role::Shard => Role::Shard,
            crds::Role::Replicate => Role::Replicate,
            crds::Role::Model => Role::Model,
        },
    };
    let has_gpu = settings.device == crds::Device::Cuda;
    let is_on_host = has_gpu && offload.device == crds::OffloadDevice::Cpu;
    let defaults = Config::new(Grid { axes: axes.iter().map(axis).collect() });
    Ok(Config {
        precision: match settings.precision {
            crds::Precision::Fp32 => Dtype::Fp32,
            crds::Precision::Bf16 => Dtype::Bf16,
            crds::Precision::Fp16 => Dtype::Fp16,
        },
        chunk_bytes: chunks.size_bytes.map(|bytes| bytes as usize),
        cache_bytes: chunks.cache_bytes.map(|bytes| bytes.min(MAX_SIZE_BYTES) as usize),
        layout: match chunks.layout {
            crds::Layout::Sharded => Layout::Sharded,
            crds::Layout::Owner => Layout::Owner,
        },
        reduce_in_fp32: chunks.reduce_in_fp32,
        has_gpu,
        offload: match (is_on_host || offload.device == crds::OffloadDevice::Nvme, offload.parameters) {
            (false, _) => Offload::Nothing,
            (true, false) => Offload::Optimizer,
            (true, true) => Offload::Everything,
        },
        offload_tier: if is_on_host { Tier::Host } else { Tier::Disk },
        io_pool: IoPool {
            size: offload.slots as usize,
            wanted_buffer_bytes: (offload.buffer_bytes)
                .map_or(defaults.io_pool.wanted_buffer_bytes, |bytes| bytes as usize),
        },
        ..defaults
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(overrides: &[&str]) -> Settings {
        let overrides: Vec<_> = overrides.iter().map(|text| text.to_string()).collect();
        crds::load(None, &overrides).unwrap().spec.settings().unwrap()
    }

    #[test]
    fn the_defaults_of_a_job_are_those_of_the_runtime() {
        assert_eq!(config(&settings(&[]), 0), Ok(Config::new(Grid::sharded(1))));
    }

    #[test]
    fn settings_reach_the_runtime() {
        let given = settings(&[
            "replicas=2",
            "precision=bf16",
            "chunks={size: 1Mi, cacheSize: 4Mi}",
            "offload={device: nvme, parameters: true}",
            "ioPool={size: 2, bufferSize: 1Mi}",
        ]);
        let wanted = Config {
            precision: Dtype::Bf16,
            chunk_bytes: Some(1 << 20),
            cache_bytes: Some(4 << 20),
            offload: Offload::Everything,
            io_pool: IoPool { size: 2, wanted_buffer_bytes: 1 << 20 },
            ..Config::new(Grid::sharded(2))
        };
        assert_eq!(config(&given, 1), Ok(wanted));
    }

    #[test]
    fn settings_that_contradict_themselves_are_refused() {
        assert!(config(&settings(&[]), 1).unwrap_err().contains("--pod 1"));
        for ranks_per_pod in [0, 2, u32::MAX] {
            let given = Settings { ranks_per_pod, ..settings(&["replicas=2"]) };
            assert!(config(&given, 0).unwrap_err().contains("must multiply"));
        }
    }
}
