//! Says what a job needs, and what to change if it does not fit. Whatever is advised has been tried on the planner.

use super::{Planner, Quantity};
use crate::layout::packing::Packing;
use crate::memory::pools::{Pool, Pools};
use crate::{Config, Error, IoPool, Manifest, Offload, Room, Tier};

const MIB: usize = 1 << 20;

/// Smaller slots for the IO pool. They make the disk slower, so they are the last resort.
const SMALL_BUFFER_BYTES: [usize; 2] = [MIB, 128 << 10];

impl Planner {
    /// Why its `models` do not fit.
    pub fn refusal(&self, models: &[&Manifest]) -> Error {
        let (room, needs) = (self.config.room, self.needs());
        let limit = match room.is_shared_with_trainer {
            true => format!(
                "raise the trainer's resources.limits.memory to {}Mi more than it needs itself",
                needs.ram_bytes.div_ceil(MIB)
            ),
            false => format!("raise runtime.resources.limits.memory to {}Mi", needs.ram_bytes.div_ceil(MIB)),
        };
        let stateless = Self { parts: 0, budget: self.budget.without_state(), ..self.clone() };
        let fixes = [
            (!room.has_memory_for(needs)).then(|| self.settings_that_fit(models)).flatten(),
            (needs.ram_bytes > room.ram_bytes).then_some(limit),
            (needs.disk_bytes > room.disk_bytes)
                .then(|| "give offload.volume or offload.path more room".into()),
            stateless.needs_under(&self.config, models).map(|_| "add replicas along a shard axis".into()),
        ];
        let fixes: Vec<_> = fixes.into_iter().flatten().collect();
        let advice = if fixes.is_empty() { "use GPUs with more memory".into() } else { fixes.join(", or ") };
        Error::DoesNotFit(format!("{}; {advice}", self.describe_needs()))
    }

    pub(super) fn describe_needs(&self) -> String {
        let (room, needs) = (self.config.room, self.needs());
        let tier = |what, needed: usize, has| match has {
            usize::MAX => format!("{}Mi of {what}", needed.div_ceil(MIB)),
            _ => format!("{}Mi of {what} (it has {}Mi)", needed.div_ceil(MIB), has / MIB),
        };
        let gpu = self.config.has_gpu.then(|| tier("each GPU", needs.gpu_bytes, room.gpu_bytes) + ", ");
        format!(
            "each sidecar needs {}{} and {}",
            gpu.unwrap_or_default(),
            tier("memory", needs.ram_bytes, room.ram_bytes),
            tier("disk", needs.disk_bytes, room.disk_bytes),
        )
    }

    /// The mildest change that is enough, if there is one.
    fn settings_that_fit(&self, models: &[&Manifest]) -> Option<String> {
        alternatives(&self.config).into_iter().find_map(|other| {
            let disk_bytes = self.needs_under(&other, models)?.disk_bytes;
            let disk = (disk_bytes > 0).then(|| format!(" ({}Mi of disk)", disk_bytes.div_ceil(MIB)));
            Some(format!("set {}{}", changes(&self.config, &other).join(" and "), disk.unwrap_or_default()))
        })
    }

    /// What the job would need had it begun with `config`, if there is memory for that.
    fn needs_under(&self, config: &Config, models: &[&Manifest]) -> Option<Room> {
        let start = Self {
            config: config.clone(),
            parts: self.parts,
            packing: Packing::new(config),
            pools: Pools::default(),
            budget: self.budget.before_models(Pool::SIZED.map(|pool| self.pools.capacity(pool)).iter().sum()),
        };
        let end = models.iter().try_fold(start, |planner, model| Some(planner.with(model).ok()?.0))?;
        Some(end.needs()).filter(|&needs| config.room.has_memory_for(needs))
    }
}

/// Other settings that may take less memory, mildest first.
fn alternatives(config: &Config) -> Vec<Config> {
    let tiers = [Tier::Host, Tier::Disk].into_iter().filter(|&tier| config.has_gpu || tier == Tier::Disk);
    let offloads = tiers.flat_map(|tier| [(Offload::Optimizer, tier), (Offload::Everything, tier)]);
    let buffers = SMALL_BUFFER_BYTES.into_iter().filter(|&bytes| bytes < config.io_pool.buffer_bytes());
    let mut others = Vec::new();
    for wanted_buffer_bytes in [config.io_pool.wanted_buffer_bytes].into_iter().chain(buffers) {
        let io_pool = IoPool { wanted_buffer_bytes, ..config.io_pool };
        for (offload, offload_tier) in
            [(config.offload, config.offload_tier)].into_iter().chain(offloads.clone())
        {
            let sizes = [(config.chunk_bytes, config.cache_bytes), (config.chunk_bytes, None), (None, None)];
            for (chunk_bytes, cache_bytes) in sizes {
                let other =
                    Config { io_pool, offload, offload_tier, chunk_bytes, cache_bytes, ..config.clone() };
                if other != *config && !others.contains(&other) {
                    others.push(other);
                }
            }
        }
    }
    others
}

/// In the words of a TrainingJob.
fn changes(config: &Config, other: &Config) -> Vec<String> {
    let tier_of = |config: &Config| (config.offload != Offload::Nothing).then_some(config.offload_tier);
    let has_parameters = |config: &Config| config.offload == Offload::Everything;
    let device = if other.offload_tier == Tier::Disk { "nvme" } else { "cpu" };
    let changes = [
        (tier_of(other) != tier_of(config), format!("offload.device: {device}")),
        (
            has_parameters(other) != has_parameters(config),
            format!("offload.parameters: {}", has_parameters(other)),
        ),
        (other.chunk_bytes != config.chunk_bytes, "chunks.size: auto".into()),
        (other.cache_bytes != config.cache_bytes, "chunks.cacheSize: auto".into()),
        (
            other.io_pool != config.io_pool,
            format!("ioPool.bufferSize: {}", Quantity(other.io_pool.buffer_bytes())),
        ),
    ];
    changes.into_iter().filter_map(|(applies, change)| applies.then_some(change)).collect()
}
