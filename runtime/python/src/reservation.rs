//! Fixed addresses for the weights whose address a script takes.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use shardkeep_device::cuda::Context;

use crate::raise;

/// See [`shardkeep_device::Reservation`].
#[pyclass(frozen)]
pub(crate) struct Reservation(Mutex<Box<dyn shardkeep_device::Reservation>>);

#[pymethods]
impl Reservation {
    #[new]
    fn new(bytes: usize, gpu: Option<usize>) -> PyResult<Self> {
        let reserved =
            gpu.map(Context::open).transpose().and_then(|gpu| shardkeep_device::reserve(bytes, gpu));
        Ok(Self(Mutex::new(reserved.map_err(|error| raise(error.into()))?)))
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
