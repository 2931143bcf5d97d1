//! Works out what a job would need and move, without running it.

use super::replay::for_others;
use super::{Choice, Links, Planner, StepTraffic, there_and_back};
use crate::{Buffer, Config, Dtype, Error, Field, Manifest, Placement, Role, TensorId, TensorSpec, Tier};

const FP32_BYTES: usize = Dtype::Fp32.bytes();

/// What is known of a job besides its [`Config`].
#[derive(Clone, Debug)]
pub struct Workload {
    /// The model of one slice.
    pub manifest: Manifest,
    /// If the trainers compute the steps: the bytes of state that their optimizer keeps for each weight.
    pub state_bytes: Option<usize>,
    /// The order in which a step uses its tensors, if that is known.
    pub order: Option<Vec<TensorId>>,
    /// How many other pods keep a copy of each rank's state.
    pub peer_copies: usize,
    /// How fast its ranks reach each other.
    pub links: Links,
}

/// The figures of the rank that keeps the most.
#[derive(Clone, Debug)]
pub struct Estimate {
    /// The sizes that the job would take.
    pub choice: Choice,
    /// Under `auto`, a chunk size that suits the workload's order and links better. The job knows neither.
    pub better_chunk_bytes: Option<usize>,
    /// What it keeps, where, and how many bytes.
    pub memory: Vec<(&'static str, Tier, usize)>,
    /// What its group exchanges in a step.
    pub traffic: StepTraffic,
    /// What it sends in a step: to its group, to replicas and to the holders of its copies.
    pub sent_bytes: usize,
    /// What it reads from and writes to the disk in a step.
    pub disk_bytes: usize,
    /// What each sidecar needs, in words, or the error with which the job would fail.
    pub verdict: Result<String, Error>,
}

impl Estimate {
    /// Fails if the model is past one of the runtime's limits.
    pub fn new(config: &Config, workload: &Workload) -> Result<Self, Error> {
        let Workload { manifest, state_bytes, order, peer_copies, links } = workload;
        let (grid, guess) = (&config.grid, there_and_back(manifest));
        let nodes = Vec::from_iter(0..grid.world_size() / config.room.ranks);
        let mut start =
            Planner::new(config.clone(), Placement::new(grid, &nodes, *peer_copies).parts(0).len());
        let members = grid.size(Role::Shard);
        let computed = state_bytes.map_or(0, |_| busiest_share(manifest, members));
        // Until a step commits, the new state and weights lie beside the old.
        let blob_bytes = computed.saturating_mul(start.parts * (2 * state_bytes.unwrap_or(0) + FP32_BYTES));
        start.budget.foreseen.add(Buffer::Blob(0), blob_bytes);
        let (planner, choice) = start.with(manifest)?;
        let order = order.as_ref().unwrap_or(&guess);
        let traffic = StepTraffic::replay(&planner, order);
        let blind = start.quickest(manifest, &guess, Links::usual(config))?;
        let informed = start.quickest(manifest, order, *links)?;
        let gradient_bytes =
            planner.trained_bytes(manifest, |_, field| usize::from(field == Field::Gradient));
        Ok(Self {
            choice,
            better_chunk_bytes: (config.chunk_bytes.is_none()
                && choice.sizes.chunk_bytes == blind
                && informed != blind)
                .then_some(informed),
            memory: planner.budget.peak(config, &planner.packing.chunks).entries(config).collect(),
            traffic,
            sent_bytes: traffic.sent_bytes(config)
                + 2 * for_others(gradient_bytes, grid.size(Role::Replicate))
                + (planner.parts - 1) * gradient_bytes
                // Weights and gradients go to the rank that computes, and weights come back.
                + for_others(3 * FP32_BYTES * computed, members),
            disk_bytes: planner.disk_traffic(manifest, traffic)
                + usize::from(config.tier(Buffer::Blob(0)) == Tier::Disk) * blob_bytes,
            verdict: match config.room.holds(planner.needs()) {
                true => Ok(planner.describe_needs()),
                false => Err(planner.refusal(&[manifest])),
            },
        })
    }
}

/// The trained elements that one member computes a step for. It takes whole tensors.
fn busiest_share(manifest: &Manifest, members: usize) -> usize {
    let sizes = manifest.tensors.iter().filter(|tensor| tensor.trainable).filter_map(TensorSpec::elements);
    sizes.clone().fold(0, usize::saturating_add).div_ceil(members).max(sizes.max().unwrap_or(0))
}

impl Planner {
    fn disk_traffic(&self, manifest: &Manifest, traffic: StepTraffic) -> usize {
        let on_disk = |field| usize::from(self.config.tier_of(field) == Tier::Disk);
        let passes = |dtype, field| match field {
            // They are written, measured and applied.
            Field::Gradient => 3,
            // They are cast from the master weights.
            Field::Working if dtype != Dtype::Fp32 => 1,
            _ => 2,
        };
        self.parts * self.trained_bytes(manifest, |dtype, field| on_disk(field) * passes(dtype, field))
            + on_disk(Field::Working) * traffic.gathered_bytes / self.config.grid.size(Role::Shard)
    }

    /// The fields of its own part of the trained chunks, each counted so many `times`.
    fn trained_bytes(&self, manifest: &Manifest, times: impl Fn(Dtype, Field) -> usize) -> usize {
        let (member, mut bytes) = (self.packing.busiest(), 0);
        for (id, chunk) in self.packing.chunks.iter().enumerate().filter(|(_, chunk)| chunk.trainable) {
            let width = |field| times(chunk.dtype, field) * self.config.dtype(chunk.dtype, field).bytes();
            bytes += self.packing.part(id, member).len()
                * chunk.fields(manifest.moments).map(width).sum::<usize>();
        }
        bytes
    }
}
