//! Learns a model's shapes without touching its weights.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use serde::Deserialize;
use serde_json::Value;
use shardkeep_checkpoint::{header, weights};
use shardkeep_core::{Dtype, Manifest, TensorId, TensorSpec};

type Result<T> = std::result::Result<T, String>;

/// A profile's `model.json`.
#[derive(Debug, Deserialize)]
pub struct Model {
    /// In the order of registration.
    tensors: Vec<Tensor>,
    /// As one step uses them.
    pub order: Option<Vec<TensorId>>,
}

#[derive(Debug, Deserialize)]
struct Tensor {
    name: String,
    shape: Vec<usize>,
    trainable: bool,
}

impl Model {
    pub fn manifest(&self, dtype: Dtype, moments: usize) -> Manifest {
        let spec = |Tensor { name, shape, trainable }: &Tensor| TensorSpec {
            name: name.clone(),
            shape: shape.clone(),
            strides: Vec::new(),
            dtype,
            trainable: *trainable,
        };
        Manifest { tensors: self.tensors.iter().map(spec).collect(), moments, ..Manifest::default() }
    }
}

/// `program` is how this command was run.
pub fn read(source: &Path, program: &[OsString]) -> Result<Model> {
    let model = if source.is_dir() {
        from_folder(source, program)?
    } else if source.extension() == Some(OsStr::new("json")) {
        from_json(source, program)?
    } else if !source.exists() && is_hub_name(source) {
        from_config(source, program)?
    } else {
        from_headers(source)?
    };
    match model.order.iter().flatten().find(|&&index| index >= model.tensors.len()) {
        _ if model.tensors.is_empty() => Err(format!("{} has no floating-point tensors", source.display())),
        Some(index) => Err(format!("the order in {} names tensor {index}, which it lacks", source.display())),
        None => Ok(model),
    }
}

/// A config is last, because it takes Python to read.
fn from_folder(folder: &Path, program: &[OsString]) -> Result<Model> {
    let (profile, config) = (folder.join("model.json"), folder.join("config.json"));
    if profile.exists() {
        return from_json(&profile, program);
    }
    match from_headers(folder)? {
        model if !model.tensors.is_empty() => Ok(model),
        _ if config.exists() => from_json(&config, program),
        _ => Err(format!(
            "{} has no safetensors, no config.json, and no model.json of a profile",
            folder.display()
        )),
    }
}

fn is_hub_name(name: &Path) -> bool {
    let text = name.to_string_lossy();
    text.starts_with(char::is_alphanumeric)
        && text.matches('/').count() <= 1
        && !text.ends_with(".safetensors")
}

fn from_json(path: &Path, program: &[OsString]) -> Result<Model> {
    let file = File::open(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let not = |what, error| format!("{} is not {what}: {error}", path.display());
    let json: Value = serde_json::from_reader(io::BufReader::new(file.take(header::MAX_BYTES)))
        .map_err(|error| not("JSON", error))?;
    if json.get("weight_map").is_some() {
        from_headers(path)
    } else if json.get("model_type").is_some() {
        from_config(path, program)
    } else {
        Model::deserialize(json).map_err(|error| not("an index, a transformers config or a profile", error))
    }
}

/// A file does not say in which order its tensors were registered, so their names must.
fn from_headers(source: &Path) -> Result<Model> {
    let found = weights::find(source).map_err(|error| error.to_string())?;
    let floats = found.into_iter().filter(|(_, (_, header::Entry { dtype, shape, .. }))| {
        (dtype.to_string().starts_with('F') || *dtype == header::Dtype::BF16) && !shape.contains(&0)
    });
    let mut tensors =
        Vec::from_iter(floats.map(|(name, (_, entry))| Tensor { name, shape: entry.shape, trainable: true }));
    tensors.sort_by_cached_key(|tensor| natural(&tensor.name));
    Ok(Model { tensors, order: None })
}

/// Sorts `layers.2` before `layers.10`.
fn natural(name: &str) -> Vec<(Option<u64>, String)> {
    name.split('.').map(|word| (word.parse().ok(), word.to_owned())).collect()
}

fn from_config(source: &Path, program: &[OsString]) -> Result<Model> {
    let python = match program {
        [interpreter, _, ..] => interpreter,
        _ => OsStr::new("python3"),
    };
    let mut command = Command::new(python);
    command.args(["-m", "shardkeep._io.describe"]).arg(source).stderr(Stdio::inherit());
    let cannot = |why: String| format!("cannot build {} on the meta device: {why}", source.display());
    let output = command.output().map_err(|error| cannot(format!("{}: {error}", python.display())))?;
    match output.status.success() {
        true => serde_json::from_slice(&output.stdout).map_err(|error| cannot(error.to_string())),
        false if output.stdout.is_empty() => Err(cannot(format!("Python ended with {}", output.status))),
        false => Err(cannot(String::from_utf8_lossy(&output.stdout).trim().to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use header::Dtype::{BF16, F32, I64};
    use serde_json::json;

    use super::*;

    fn safetensors(tensors: &[(&str, header::Dtype)]) -> Vec<u8> {
        let described = tensors.iter().map(|&(name, dtype)| (name.into(), dtype, vec![2, 4]));
        let data = vec![0; tensors.iter().map(|(_, dtype)| dtype.bitsize()).sum()];
        [header::write(described, 8).unwrap(), data].concat()
    }

    #[test]
    fn the_headers_of_an_index_give_the_floats_in_the_order_of_their_layers() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a.safetensors"), safetensors(&[("h.10.w", BF16), ("ids", I64)]))
            .unwrap();
        fs::write(folder.path().join("b.safetensors"), safetensors(&[("h.2.w", F32)])).unwrap();
        let names = || Vec::from_iter(read(folder.path(), &[]).unwrap().tensors.into_iter().map(|t| t.name));
        assert_eq!(names(), ["h.2.w", "h.10.w"]);
        fs::write(folder.path().join("c.safetensors"), safetensors(&[("h.2.w", F32)])).unwrap();
        assert!(read(folder.path(), &[]).unwrap_err().contains("h.2.w is in both"));

        let index = json!({"weight_map": {"h.10.w": "a.safetensors"}});
        for name in ["a", "b"] {
            fs::write(folder.path().join(format!("{name}.safetensors.index.json")), "{}").unwrap();
        }
        assert!(read(folder.path(), &[]).unwrap_err().contains("several indexes"));
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        assert_eq!(names(), ["h.10.w"]);
    }

    #[test]
    fn what_is_no_model_is_refused_with_the_cause() {
        let folder = tempfile::tempdir().unwrap();
        assert!(read(folder.path(), &[]).unwrap_err().contains("has no safetensors"));
        let tensor = json!({"name": "w", "shape": [1], "trainable": true});
        for (name, bytes, says) in [
            ("lfs.safetensors", b"version https://git-lfs".to_vec(), "Git LFS"),
            ("short.safetensors", vec![9, 0, 0, 0, 0, 0, 0, 0, b'{'], "is not a whole safetensors file"),
            ("list.safetensors", b"\x03\0\0\0\0\0\0\0[1]".to_vec(), "is not a whole safetensors file"),
            ("empty.safetensors", safetensors(&[]), "no floating-point tensors"),
            ("cut.json", b"{".to_vec(), "is not JSON"),
            ("other.json", b"{}".to_vec(), "is not an index, a transformers config or a profile"),
            (
                "index.json",
                json!({"weight_map": {"w": "gone.safetensors"}}).to_string().into(),
                "gone.safetensors",
            ),
            (
                "model.json",
                json!({"tensors": [tensor], "order": [0, 1]}).to_string().into(),
                "names tensor 1",
            ),
        ] {
            fs::write(folder.path().join(name), bytes).unwrap();
            let error = read(&folder.path().join(name), &[]).unwrap_err();
            assert!(error.contains(says), "{error}");
        }
    }
}
