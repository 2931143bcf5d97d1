//! Turns a checkpoint into a folder that `from_pretrained` loads, one tensor at a time.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Component, Path};

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use shardkeep_core::{Contents, SavedTensor};

use crate::header::Dtype;
use crate::write::safetensors_dtype;
use crate::{Checkpoint, Error, Result, folder, header};

/// The tensor of a slice's first loop state that has a recipe for each model, as JSON.
const RECIPES: &str = "exports";

const WORD_BYTES: usize = size_of::<f32>();

/// What the trainer would have saved. `_io/recipe.py` writes it.
#[derive(Deserialize)]
struct Recipe {
    trained: bool,
    /// Such as `config.json`.
    texts: BTreeMap<String, String>,
    #[serde(flatten)]
    first: TensorFile,
    /// A wrapper's other modules, or a model's other adapters.
    #[serde(default)]
    others: Vec<TensorFile>,
    /// Why the files are only the model's tensors, and no folder that its library loads.
    obstacle: Option<String>,
}

#[derive(Deserialize)]
struct TensorFile {
    /// Its path in the folder.
    weights: String,
    /// For each name in the file, the call of `shard()` and the name that it had there.
    parameters: BTreeMap<String, (usize, String)>,
    /// Those of them that are only a part of their parameter, as one expert is.
    #[serde(default)]
    views: BTreeMap<String, View>,
    /// Those of them whose bytes are kept as fp32 words, each with its real type and shape.
    #[serde(default)]
    raw: BTreeMap<String, (Dtype, Vec<usize>)>,
    /// For each other name, a tensor of the loop state.
    buffers: BTreeMap<String, String>,
    /// Small parameters that were not sharded, each with its shape and bytes.
    #[serde(default)]
    constants: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

#[derive(Clone, Deserialize)]
struct View {
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

impl View {
    /// The element after its last, unless it is malformed.
    fn end(&self) -> Option<usize> {
        let mut dimensions = self.shape.iter().zip(&self.strides);
        let end = dimensions.try_fold(self.offset.checked_add(1)?, |end, (len, &stride)| {
            end.checked_add(len.checked_sub(1)?.checked_mul(stride)?)
        })?;
        let elements = self.shape.iter().try_fold(1usize, |product, &len| product.checked_mul(len))?;
        (self.shape.len() == self.strides.len() && elements <= end).then_some(end)
    }
}

enum Source<'a> {
    /// An array, and the end of the view in it.
    Parameter(String, View, usize),
    /// So many of the first bytes of an array.
    Raw(String, usize),
    Bytes(&'a [u8]),
}

type Tensor<'a> = (&'a String, Dtype, Vec<usize>, Source<'a>);

impl Checkpoint {
    /// Writes the model of this number, or else the first that was trained, into `folder`.
    pub fn export(&self, slice: usize, model: Option<usize>, folder: &Path) -> Result<()> {
        let bytes = self.loop_state(slice, 0)?;
        let unreadable =
            |error: &dyn std::error::Error| self.damaged(format!("its loop state cannot be read: {error}"));
        let state = SafeTensors::deserialize(&bytes).map_err(|error| unreadable(&error))?;
        let json = state.tensor(RECIPES).map_err(|error| unreadable(&error))?.data();
        // That of a deleted model is null.
        let recipes: Vec<Option<Recipe>> =
            serde_json::from_slice(json).map_err(|error| unreadable(&error))?;
        let trained = recipes.iter().position(|recipe| recipe.as_ref().is_some_and(|recipe| recipe.trained));
        let number = model.or(trained).or(recipes.iter().position(Option::is_some)).unwrap_or(0);
        let recipe = recipes.get(number).ok_or_else(|| {
            Error::Failed(format!(
                "{} has {} models, which are numbered from 0",
                self.location(),
                recipes.len()
            ))
        })?;
        let deleted =
            || Error::Failed(format!("the script deleted model {number} before {}", self.location()));
        let recipe = recipe.as_ref().ok_or_else(deleted)?;
        let files = || recipe.others.iter().chain([&recipe.first]);
        let is_inside = |name| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        let mut names = recipe.texts.keys().chain(files().map(|file| &file.weights));
        if let Some(name) = names.find(|&name| !is_inside(name)) {
            return Err(self.damaged(format!("{name} is no file's name")));
        }

        let failed = |error| Error::Failed(format!("cannot export to {}: {error}", folder.display()));
        let staging = folder::stage(folder).map_err(failed)?;
        let create = |name: &str| {
            let path = staging.join(name);
            fs::create_dir_all(path.parent().unwrap_or(&staging))?;
            fs::File::create(path).map(BufWriter::new)
        };
        let write = || {
            for file in files() {
                let tensors = self.tensors(slice, file, &state)?;
                let described =
                    tensors.iter().map(|(name, dtype, shape, _)| (name.to_string(), *dtype, shape.clone()));
                let mut out = create(&file.weights)?;
                out.write_all(&header::write(described, 8)?)?;
                tensors.iter().try_for_each(|(.., source)| self.copy(slice, source, &mut out))?;
                out.flush()?;
            }
            for (name, text) in &recipe.texts {
                create(name)?.into_inner()?.write_all(text.as_bytes())?;
            }
            folder::publish(folder)
        };
        if let Err(error) = write() {
            _ = fs::remove_dir_all(&staging);
            return Err(failed(error));
        }
        match &recipe.obstacle {
            Some(obstacle) => Err(Error::Failed(format!(
                "wrote only {}, for load_state_dict(), because {obstacle}; to get the whole folder, resume the \
                 job and have it call shardkeep.save()",
                folder.join(&recipe.first.weights).display()
            ))),
            None => Ok(()),
        }
    }

    /// Widest first, which keeps every tensor aligned.
    fn tensors<'a>(
        &self,
        slice: usize,
        file: &'a TensorFile,
        state: &SafeTensors<'a>,
    ) -> Result<Vec<Tensor<'a>>> {
        let models = &self.manifest.slices[slice].contents.models;
        let saved = models
            .iter()
            .enumerate()
            .flat_map(|(call, model)| model.tensors.iter().map(move |t| ((call, &t.name), t)));
        let saved: BTreeMap<_, _> = saved.collect();
        let mut tensors = Vec::new();
        for (name, (call, kept_as)) in &file.parameters {
            let array = Contents::weights_array(*call, kept_as);
            let (found, tensor) = (self.array(slice, &array)?, saved.get(&(*call, kept_as)));
            let elements = found.pieces.iter().fold(0, |sum, &(_, _, elements)| elements.saturating_add(sum));
            let mismatch = || self.damaged(format!("{array} does not match its shape"));
            let SavedTensor { shape, strides, .. } =
                tensor.filter(|tensor| is_dense(tensor, elements)).ok_or_else(mismatch)?;
            if let Some((dtype, shape)) = file.raw.get(name) {
                let bits = shape.iter().try_fold(dtype.bitsize(), |product, &len| product.checked_mul(len));
                let bytes = bits.map(|bits| bits / 8).filter(|bytes| bytes.div_ceil(WORD_BYTES) == elements);
                tensors.push((
                    name,
                    *dtype,
                    shape.clone(),
                    Source::Raw(array.clone(), bytes.ok_or_else(mismatch)?),
                ));
                continue;
            }
            let whole = View { shape: shape.clone(), strides: strides.clone(), offset: 0 };
            let view = file.views.get(name).cloned().unwrap_or(whole);
            let end = view.end().filter(|&end| end <= elements).ok_or_else(mismatch)?;
            let dtype = safetensors_dtype(found.dtype);
            tensors.push((name, dtype, view.shape.clone(), Source::Parameter(array, view, end)));
        }
        for (name, kept_as) in &file.buffers {
            // One that the model has since dropped is in no loop state.
            if let Ok(buffer) = state.tensor(kept_as) {
                tensors.push((name, buffer.dtype(), buffer.shape().to_vec(), Source::Bytes(buffer.data())));
            }
        }
        for (name, (dtype, shape, bytes)) in &file.constants {
            TensorView::new(*dtype, shape.clone(), bytes)
                .map_err(|error| self.damaged(format!("{name}: {error}")))?;
            tensors.push((name, *dtype, shape.clone(), Source::Bytes(bytes)));
        }
        tensors.sort_by_key(|(_, dtype, ..)| std::cmp::Reverse(dtype.bitsize()));
        Ok(tensors)
    }

    fn copy(&self, slice: usize, source: &Source<'_>, file: &mut impl Write) -> io::Result<()> {
        let (array, View { shape, strides, offset }, end) = match source {
            Source::Bytes(bytes) => return file.write_all(bytes),
            Source::Raw(array, len) => {
                let mut bytes = self.bytes(slice, array, 0..len.div_ceil(WORD_BYTES))?;
                bytes.truncate(*len);
                return file.write_all(&bytes);
            }
            Source::Parameter(array, view, end) => (array, view, end),
        };
        let bytes = self.bytes(slice, array, *offset..*end)?;
        // Safetensors has only row-major order. The last dimensions usually are in it, and go in one run.
        let (mut outer, mut run) = (shape.len(), 1);
        while outer > 0 && (shape[outer - 1] == 1 || strides[outer - 1] == run) {
            outer -= 1;
            run *= shape[outer];
        }
        let size = bytes.len() / (end - offset);
        (0..shape[..outer].iter().product()).try_for_each(|index: usize| {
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
