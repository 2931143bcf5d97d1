//! A model's files, read and written by the same code as in the `shardkeep` command.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use shardkeep_checkpoint::remote::{self, Remote};
use shardkeep_checkpoint::{folder, header, weights};

/// A tensor's type, shape and first byte.
type Entry = (String, Vec<usize>, u64);

fn plain(header::Entry { dtype, shape, start }: header::Entry) -> Entry {
    (dtype.to_string(), shape, start)
}

fn raise(error: impl ToString) -> PyErr {
    crate::Error::new_err(error.to_string())
}

#[pyfunction]
pub fn find_weights(py: Python<'_>, source: PathBuf) -> PyResult<BTreeMap<String, (PathBuf, Entry)>> {
    let found = py.detach(|| weights::find(&source)).map_err(raise)?;
    Ok(found.into_iter().map(|(name, (file, entry))| (name, (file, plain(entry)))).collect())
}

#[pyfunction]
pub fn read_index(path: PathBuf) -> PyResult<BTreeMap<String, String>> {
    weights::read_index(&path).map_err(raise)
}

#[pyfunction]
pub fn read_header(file: &[u8]) -> PyResult<BTreeMap<String, Entry>> {
    let entries = header::read(file, file.len() as u64).map_err(raise)?;
    Ok(entries.into_iter().map(|(name, entry)| (name, plain(entry))).collect())
}

#[pyfunction]
pub fn write_header(tensors: Vec<(String, String, Vec<usize>)>, multiple: usize) -> PyResult<Vec<u8>> {
    let typed = |(name, dtype, shape)| Ok((name, serde_json::from_value(String::into(dtype))?, shape));
    let tensors: serde_json::Result<Vec<_>> = tensors.into_iter().map(typed).collect();
    header::write(tensors.map_err(raise)?.into_iter(), multiple).map_err(raise)
}

#[pyfunction]
pub fn local_path(path: PathBuf) -> PyResult<PathBuf> {
    folder::local(&path).map_err(raise)
}

#[pyfunction]
pub fn stage_folder(py: Python<'_>, path: PathBuf) -> PyResult<PathBuf> {
    Ok(py.detach(|| folder::stage(&path))?)
}

#[pyfunction]
pub fn publish_folder(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    Ok(py.detach(|| folder::publish(&path))?)
}

#[pyfunction]
pub fn is_bucket(path: OsString) -> bool {
    shardkeep_checkpoint::is_bucket(&path.to_string_lossy())
}

#[pyfunction]
pub fn upload_folder(py: Python<'_>, path: PathBuf, url: &str) -> PyResult<()> {
    py.detach(|| remote::publish(&path, url)).map_err(raise)
}

/// Weights in a bucket. Its files are named by their URLs, as text, which a `Path` would spoil.
#[pyclass(frozen)]
pub struct Bucket(Remote);

#[pymethods]
impl Bucket {
    #[new]
    fn new(url: &str) -> PyResult<Self> {
        Remote::open(url).map(Self).map_err(raise)
    }

    fn find_weights(&self, py: Python<'_>) -> PyResult<BTreeMap<String, (OsString, Entry)>> {
        let found = py.detach(|| self.0.find_weights()).map_err(raise)?;
        Ok(found.into_iter().map(|(name, (file, entry))| (name, (file.into(), plain(entry)))).collect())
    }

    fn size(&self, py: Python<'_>, file: PathBuf) -> PyResult<Option<u64>> {
        py.detach(|| self.0.size(&file)).map_err(raise)
    }

    fn read<'py>(
        &self,
        py: Python<'py>,
        file: PathBuf,
        start: u64,
        bytes: usize,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        PyByteArray::new_with(py, bytes, |buffer| {
            py.detach(|| self.0.read(&file, start, buffer)).map_err(raise)
        })
    }
}
