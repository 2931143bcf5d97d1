//! The header of a safetensors file, which lets its tensors be read and written one at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

pub use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{Error, Result};

/// The limit of the format.
pub const MAX_BYTES: u64 = 100_000_000;

/// Where a tensor is in its file.
#[derive(Debug)]
pub struct Entry {
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its elements are in row-major order.
    pub shape: Vec<usize>,
    /// Its first byte.
    pub start: u64,
}

/// The tensors of a file of `len` bytes.
pub fn read(mut file: impl Read, len: u64) -> io::Result<BTreeMap<String, Entry>> {
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix)?;
    let bytes = u64::from_le_bytes(prefix);
    if bytes > MAX_BYTES {
        return Err(io::Error::other("it has no header; is it a Git LFS pointer, or a PyTorch pickle?"));
    }
    let mut json = Vec::new();
    file.take(bytes).read_to_end(&mut json)?;
    let metadata: Metadata = serde_json::from_slice(&json)?;
    if (metadata.data_len() as u64).saturating_add(8 + bytes) > len {
        return Err(io::Error::other("it ends before its tensors do; copy or download it again"));
    }
    let entry = |TensorInfo { dtype, shape, data_offsets }: TensorInfo| Entry {
        dtype,
        shape,
        start: 8 + bytes + data_offsets.0 as u64,
    };
    Ok(metadata.tensors().into_iter().map(|(name, info)| (name, entry(info.clone()))).collect())
}

/// All that comes before the data of these tensors. Its JSON is padded to a `multiple` of bytes.
pub fn write(tensors: impl Iterator<Item = (String, Dtype, Vec<usize>)>, multiple: usize) -> Result<Vec<u8>> {
    let mut end = 0;
    let describe = |(name, dtype, shape): (_, Dtype, Vec<usize>)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let failed =
        |error: &dyn std::error::Error| Error::Failed(format!("cannot make a safetensors header: {error}"));
    let framework = [("format".to_owned(), "pt".to_owned())].into();
    let tensors: Vec<(String, _)> = tensors.map(describe).collect();
    // The library would panic.
    let mut names = BTreeSet::new();
    if let Some((name, _)) = tensors.iter().find(|(name, _)| !names.insert(name)) {
        return Err(Error::Failed(format!("two tensors are named {name}")));
    }
    let metadata = Metadata::new(Some(framework), tensors).map_err(|error| failed(&error))?;
    let mut json = serde_json::to_vec(&metadata).map_err(|error| failed(&error))?;
    json.resize(json.len().next_multiple_of(multiple), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
