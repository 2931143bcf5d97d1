//! What the runtime needs to know of a job, with every size worked out.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Device, Error, Layout, OffloadDevice, Precision, Problem, Role, Size, TrainingJobSpec, quantity,
};

/// A spec without its template and runtime: the JSON of `shardkeep sidecar --settings`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    /// The number of pods.
    pub replicas: u32,
    /// The number of trainers in each pod.
    pub ranks_per_pod: u32,
    /// What the trainers compute on.
    pub device: Device,
    /// The type of the working weights.
    pub precision: Precision,
    /// How parameters are packed, spread and cached.
    pub chunks: ChunkSettings,
    /// Where master weights and optimizer state rest.
    pub offload: OffloadSettings,
    /// The sidecar's memory limit, if it has one.
    pub memory_bytes: Option<u64>,
    /// The rank grid, outermost axis first. The sizes multiply to [`Self::world_size`].
    pub axes: Vec<Axis>,
}

/// [`crate::Chunks`], in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ChunkSettings {
    /// The size of a chunk, or `None` for `auto`.
    pub size_bytes: Option<u64>,
    /// Each rank's room for gathered chunks, or `None` for `auto`.
    pub cache_bytes: Option<u64>,
    /// Who keeps a chunk.
    pub layout: Layout,
    /// Whether 16-bit gradients are summed in fp32.
    pub reduce_in_fp32: bool,
}

/// [`crate::Offload`] and [`crate::IoPool`], in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OffloadSettings {
    /// Where master weights and optimizer state rest.
    pub device: OffloadDevice,
    /// Whether working weights and gradients rest there too.
    pub parameters: bool,
    /// The `sizeLimit` of an `emptyDir`, which its filesystem does not show.
    pub limit_bytes: Option<u64>,
    /// The number of slots in the IO pool.
    pub slots: u32,
    /// The size of each, or `None` for `auto`.
    pub buffer_bytes: Option<u64>,
}

/// One axis of the rank grid.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axis {
    /// Its name in the device mesh.
    pub name: String,
    /// What the ranks along it share.
    pub role: Role,
    /// The number of ranks along it.
    pub size: u32,
}

impl Settings {
    /// The number of ranks in the job.
    pub fn world_size(&self) -> u32 {
        self.replicas.saturating_mul(self.ranks_per_pod)
    }

    /// Whether each rank is sure to have one in another pod that differs from it only along axes of this role.
    pub fn spans_pods(&self, role: Role) -> bool {
        let (mut stride, mut reach) = (1, 0);
        for axis in self.axes.iter().rev() {
            reach += if axis.role == role { (axis.size - 1) * stride } else { 0 };
            stride *= axis.size;
        }
        reach >= self.ranks_per_pod
    }
}

impl TrainingJobSpec {
    /// Works out the sizes. This succeeds for any spec that [`crate::load`] accepted.
    pub fn settings(&self) -> Result<Settings, Error> {
        let invalid =
            |field: &str, message| Error::Invalid(vec![Problem { field: field.to_owned(), message }]);
        let bytes = |field, size: &Size| size.bytes().map_err(|message| invalid(field, message));
        // As in Kubernetes, a limit of zero is none.
        let limit = |field, given: Option<&Value>| match given.map(|given| quantity(given).ok_or(given)) {
            Some(Err(given)) => Err(invalid(field, format!("{given} is not a quantity such as 2Gi or 2e9"))),
            amount => {
                Ok(amount.and_then(Result::ok).map(|bytes| bytes.ceil() as u64).filter(|&bytes| bytes > 0))
            }
        };
        let disk = self.offload.volume.get("emptyDir").and_then(|folder| folder.get("sizeLimit"));
        let memory = self.runtime.resources.as_ref().and_then(|all| all.limits.get("memory"));

        let world = self.replicas.saturating_mul(self.ranks_per_pod);
        let given = self.process_groups.iter().filter_map(|group| group.size).fold(1, u32::saturating_mul);
        let rest = world.checked_div(given).unwrap_or(0);
        let axes: Vec<_> = (self.process_groups.iter())
            .map(|group| Axis {
                name: group.name.clone(),
                role: group.role,
                size: group.size.unwrap_or(rest),
            })
            .collect();
        if axes.iter().map(|axis| axis.size).fold(1, u32::saturating_mul) != world {
            return Err(invalid("spec.processGroups", format!("the sizes must multiply to {world}")));
        }

        Ok(Settings {
            replicas: self.replicas,
            ranks_per_pod: self.ranks_per_pod,
            device: self.device,
            precision: self.precision,
            chunks: ChunkSettings {
                size_bytes: bytes("spec.chunks.size", &self.chunks.size)?,
                cache_bytes: bytes("spec.chunks.cacheSize", &self.chunks.cache_size)?,
                layout: self.chunks.layout,
                reduce_in_fp32: self.chunks.reduce_in_fp32.unwrap_or(self.device == Device::Cuda),
            },
            offload: OffloadSettings {
                device: self.offload.device,
                parameters: self.offload.parameters,
                limit_bytes: limit("spec.offload.volume.emptyDir.sizeLimit", disk)?,
                slots: self.io_pool.size,
                buffer_bytes: bytes("spec.ioPool.bufferSize", &self.io_pool.buffer_size)?,
            },
            memory_bytes: limit("spec.runtime.resources.limits.memory", memory)?,
            axes,
        })
    }
}
