//! Fixed addresses for the weights whose address a script takes.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use shardkeep_device::{cpu, cuda};

use crate::raise;

/// See [`shardkeep_device::Reservation`].
#[pyclass(frozen)]
pub(crate) struct Reservation(Mutex<Box<dyn shardkeep_device::Reservation>>);

#[pymethods]
impl Reservation {
    #[new]
    fn new(bytes: usize, gpu: Option<usize>, on_fault: &str) -> PyResult<Self> {
        Ok(Self(Mutex::new(reserve(bytes, gpu, on_fault).map_err(|error| raise(error.into()))?)))
    }

    #[getter]
    fn address(&self) -> usize {
        self.lock().address()
    }

    fn commit(&self) -> PyResult<()> {
        self.lock().commit().map_err(|error| raise(error.into()))
    }

    fn decommit(&self) -> PyResult<()> {
        self.lock().decommit().map_err(|error| raise(error.into()))
    }
}

impl Reservation {
    fn lock(&self) -> MutexGuard<'_, Box<dyn shardkeep_device::Reservation>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// On a GPU the driver reports a fault, and does not say where it was.
fn reserve(
    bytes: usize,
    gpu: Option<usize>,
    on_fault: &str,
) -> io::Result<Box<dyn shardkeep_device::Reservation>> {
    Ok(match gpu {
        Some(gpu) => Box::new(cuda::Addresses::new(cuda::Context::open(gpu)?, bytes)?),
        None => Box::new(cpu::Addresses::new(bytes, on_fault)?),
    })
}
