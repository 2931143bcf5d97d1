//! Turns a checkpoint into a folder that `from_pretrained` loads, one tensor at a time.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use shardkeep_core::{Contents, SavedTensor};

use crate::write::safetensors_dtype;
use crate::{Checkpoint, Error, Result, header};

/// The tensor of a slice's first loop state that has a recipe for each model, as JSON.
const RECIPES: &str = "exports";

/// What the trainer would have saved.
#[derive(Deserialize)]
struct Recipe {
    trained: bool,
    /// The name of the safetensors file.
    weights: String,
    /// Such as `config.json`.
    texts: BTreeMap<String, String>,
    /// For each name in the file, the call of `shard()` and the name that it had there.
    parameters: BTreeMap<String, (usize, String)>,
    /// For each other name, a tensor of the loop state.
    buffers: BTreeMap<String, String>,
}

enum Source<'a> {
    Parameter(String, &'a SavedTensor),
    Buffer(TensorView<'a>),
}

impl Checkpoint {
    /// Writes the model of this number, or else the first that was trained, into `folder`.
    pub fn export(&self, slice: usize, model: Option<usize>, folder: &Path) -> Result<()> {
        let bytes = self.loop_state(slice, 0)?;
        let unreadable =
            |error: &dyn std::error::Error| self.damaged(format!("its loop state cannot be read: {error}"));
        let state = SafeTensors::deserialize(&bytes).map_err(|error| unreadable(&error))?;
        let json = state.tensor(RECIPES).map_err(|error| unreadable(&error))?.data();
        let recipes: Vec<Recipe> = serde_json::from_slice(json).map_err(|error| unreadable(&error))?;
        let recipe = recipes.get(model.or(recipes.iter().position(|recipe| recipe.trained)).unwrap_or(0));
        let recipe = recipe.ok_or_else(|| {
            Error::Failed(format!(
                "{} has {} models, which are numbered from 0",
                self.location(),
                recipes.len()
            ))
        })?;
        if let Some(name) = recipe.texts.keys().chain([&recipe.weights]).find(|name| name.contains('/')) {
            return Err(self.damaged(format!("{name} is no file's name")));
        }

        let models = &self.manifest.slices[slice].contents.models;
        let saved = models
            .iter()
            .enumerate()
            .flat_map(|(call, model)| model.tensors.iter().map(move |t| ((call, &t.name), t)));
        let saved: BTreeMap<_, _> = saved.collect();
        let mut tensors = Vec::new();
        for (name, (call, kept_as)) in &recipe.parameters {
            let array = Contents::weights_array(*call, kept_as);
            let (found, tensor) = (self.array(slice, &array)?, saved.get(&(*call, kept_as)));
            let elements = found.pieces.iter().fold(0, |sum, &(_, _, elements)| elements.saturating_add(sum));
            let tensor = tensor.filter(|tensor| is_dense(tensor, elements));
            let tensor = tensor.ok_or_else(|| self.damaged(format!("{array} does not match its shape")))?;
            tensors.push((
                name.clone(),
                safetensors_dtype(found.dtype),
                tensor.shape.clone(),
                Source::Parameter(array, tensor),
            ));
        }
        for (name, kept_as) in &recipe.buffers {
            // One that the model has since dropped is in no loop state.
            let buffer = state.tensor(kept_as).ok();
            tensors.extend(
                buffer.map(|view| (name.clone(), view.dtype(), view.shape().to_vec(), Source::Buffer(view))),
            );
        }
        tensors.sort_by_key(|(_, dtype, ..)| std::cmp::Reverse(dtype.bitsize()));
        let header = header::write(
            tensors.iter().map(|(name, dtype, shape, _)| (name.clone(), *dtype, shape.clone())),
            8,
        )?;

        let partial = folder.join("export.partial");
        let write = || {
            fs::create_dir_all(folder)?;
            let mut file = BufWriter::new(fs::File::create(&partial)?);
            file.write_all(&header)?;
            tensors.iter().try_for_each(|(.., source)| self.copy(slice, source, &mut file))?;
            file.into_inner()?.sync_all()?;
            recipe.texts.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
            fs::rename(&partial, folder.join(&recipe.weights))
        };
        write().map_err(|error| {
            _ = fs::remove_file(&partial);
            Error::Failed(format!("cannot export to {}: {error}", folder.display()))
        })
    }

    fn copy(&self, slice: usize, source: &Source<'_>, file: &mut impl Write) -> io::Result<()> {
        let (array, SavedTensor { shape, strides, .. }) = match source {
            Source::Buffer(view) => return file.write_all(view.data()),
            Source::Parameter(array, tensor) => (array, tensor),
        };
        let (elements, mut bytes) = (shape.iter().product(), Vec::new());
        self.read(slice, array, 0..elements, |_, segment| bytes.write_all(segment))?;
        // Safetensors has only row-major order. The last dimensions usually are in it, and go in one run.
        let (mut outer, mut run) = (shape.len(), 1);
        while outer > 0 && (shape[outer - 1] == 1 || strides[outer - 1] == run) {
            outer -= 1;
            run *= shape[outer];
        }
        let size = bytes.len() / elements;
        (0..elements / run).try_for_each(|index| {
            let dimensions = shape[..outer].iter().zip(&strides[..outer]).rev();
            let (_, at) = dimensions
                .fold((index, 0), |(rest, at), (len, stride)| (rest / len, at + rest % len * stride));
            file.write_all(&bytes[at * size..(at + run) * size])
        })
    }
}

/// Whether its strides cover so many elements, and no more.
fn is_dense(SavedTensor { shape, strides, .. }: &SavedTensor, elements: usize) -> bool {
    let mut dimensions: Vec<_> = strides.iter().zip(shape).filter(|(_, len)| **len != 1).collect();
    dimensions.sort_unstable();
    let covered = dimensions
        .into_iter()
        .try_fold(1usize, |run, (&stride, &len)| run.checked_mul(len).filter(|_| stride == run));
    shape.len() == strides.len() && elements > 0 && covered == Some(elements)
}
