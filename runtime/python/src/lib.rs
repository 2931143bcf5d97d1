//! The native half of the Python package: `shardkeep._native`. It knows nothing of PyTorch.

mod client;
mod files;
mod reservation;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shardkeep_core::{Dtype, Grid, Role};
use shardkeep_device::cuda::{self, Uuid};
use shardkeep_protocol::Hello;

pyo3::create_exception!(shardkeep, Error, PyRuntimeError, "Something that shardkeep cannot do right.");

fn raise(error: shardkeep_client::Error) -> PyErr {
    match error {
        shardkeep_client::Error::Interrupted(cause) => {
            cause.downcast().map_or_else(|other| Error::new_err(other.to_string()), |error| *error)
        }
        other => Error::new_err(other.to_string()),
    }
}

/// A rank's place in its job.
#[pyclass(frozen)]
struct Identity {
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    world_size: usize,
    #[pyo3(get)]
    data_rank: usize,
    #[pyo3(get)]
    data_world_size: usize,
    /// Which slice of the model it holds.
    #[pyo3(get)]
    slice: usize,
    /// The name and size of each axis.
    #[pyo3(get)]
    axes: Vec<(String, usize)>,
    #[pyo3(get)]
    precision: String,
    uuid: Option<Uuid>,
    ordinal: OnceLock<usize>,
}

#[pymethods]
impl Identity {
    /// Asks the sidecar at `socket`. Without one, it is the only rank.
    #[new]
    fn new(py: Python<'_>, socket: Option<PathBuf>, local_rank: usize) -> PyResult<Self> {
        let shardkeep_protocol::Identity { rank, grid, precision, gpu } = match socket {
            Some(socket) => py
                .detach(|| Ok(shardkeep_client::dial(&socket, Hello::Visitor(local_rank))?.receive()?))
                .map_err(raise)?,
            None => shardkeep_protocol::Identity {
                rank: 0,
                grid: Grid::sharded(1),
                precision: Dtype::Fp32,
                gpu: None,
            },
        };
        Ok(Self {
            rank,
            world_size: grid.world_size(),
            data_rank: grid.data_rank(rank),
            data_world_size: grid.world_size() / grid.size(Role::Model),
            slice: grid.index(rank, Role::Model),
            axes: grid.axes.into_iter().map(|axis| (axis.name, axis.size)).collect(),
            precision: format!("{precision:?}").to_lowercase(),
            uuid: gpu,
            ordinal: OnceLock::new(),
        })
    }

    /// This process's number for its GPU, if it has one. Asking starts the driver, which a fork cannot then use.
    #[getter]
    fn gpu(&self) -> PyResult<Option<usize>> {
        if let (Some(uuid), None) = (self.uuid, self.ordinal.get()) {
            _ = self.ordinal.set(cuda::find(uuid).map_err(|error| raise(error.into()))?);
        }
        Ok(self.ordinal.get().copied())
    }
}

/// Merges the recordings in a profile's folder into its timeline.
#[pyfunction]
fn write_timeline(py: Python<'_>, folder: PathBuf) -> PyResult<()> {
    py.detach(|| shardkeep_profile::write_timeline(&folder, &shardkeep_profile::read(&folder)?))
        .map_err(|error| Error::new_err(error.to_string()))
}

/// Which objects the dictionaries hold: their lengths, and the addresses of their keys and values.
#[pyfunction]
fn identities(dictionaries: Vec<Bound<'_, PyDict>>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(1024);
    for dictionary in dictionaries {
        bytes.extend(dictionary.len().to_ne_bytes());
        for object in dictionary.iter().flat_map(<[_; 2]>::from) {
            bytes.extend(object.as_ptr().addr().to_ne_bytes());
        }
    }
    bytes
}

/// Runs the `shardkeep` command. `program` is how to run it again.
#[pyfunction]
fn main(py: Python<'_>, program: Vec<OsString>, args: Vec<OsString>) -> u8 {
    py.detach(|| shardkeep_cli::main(program, args))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::files::{
        Bucket, find_weights, is_bucket, local_path, publish_folder, read_header, read_index, stage_folder,
        upload_folder, write_header,
    };
    #[pymodule_export]
    use super::{
        Error, Identity, client::Client, identities, main, reservation::Reservation, write_timeline,
    };

    #[pymodule_export]
    const EXIT_VARIABLE: &str = shardkeep_protocol::EXIT_VARIABLE;
    #[pymodule_export]
    const IMPORTS_VARIABLE: &str = shardkeep_protocol::IMPORTS_VARIABLE;
    #[pymodule_export]
    const SOCKET_VARIABLE: &str = shardkeep_protocol::SOCKET_VARIABLE;
    #[pymodule_export]
    const WINDOW: usize = shardkeep_core::WINDOW;
    #[pymodule_export]
    const SLOTS: usize = shardkeep_core::SLOTS;
    #[pymodule_export]
    const PUSHES: usize = shardkeep_core::PUSHES;
    #[pymodule_export]
    const MAX_METRICS: usize = shardkeep_pod::MAX_METRICS;
    #[pymodule_export]
    const MAX_METRIC_NAME_BYTES: usize = shardkeep_pod::MAX_METRIC_NAME_BYTES;
}
