//! Learns a model's shapes without touching its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;
use serde_json::Value;
use shardkeep_core::{Dtype, Manifest, TensorId, TensorSpec};

type Result<T> = std::result::Result<T, String>;

/// The limit of the safetensors format.
const MAX_JSON_BYTES: u64 = 100_000_000;

/// What a folder is searched for, by the ends of the names. A config is last, because it takes Python to read.
const ENDINGS: [&str; 6] = [
    "/model.json",
    "/model.safetensors",
    "/model.safetensors.index.json",
    ".safetensors.index.json",
    ".safetensors",
    "/config.json",
];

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
        Manifest { tensors: self.tensors.iter().map(spec).collect(), buffers: Vec::new(), moments }
    }
}

/// `program` is how this command was run.
pub fn read(source: &Path, program: &[OsString]) -> Result<Model> {
    let files = if source.is_dir() { pick(source)? } else { vec![source.to_owned()] };
    let model = match &files[..] {
        [file] if file.extension() == Some(OsStr::new("json")) => from_json(file, program)?,
        [name] if !name.exists() && is_hub_name(name) => from_config(name, program)?,
        files => from_headers(files)?,
    };
    match model.order.iter().flatten().find(|&&index| index >= model.tensors.len()) {
        _ if model.tensors.is_empty() => Err(format!("{} has no floating-point tensors", source.display())),
        Some(index) => Err(format!("the order in {} names tensor {index}, which it lacks", source.display())),
        None => Ok(model),
    }
}

fn pick(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths: Vec<_> =
        fs::read_dir(folder).map_err(unreadable(folder))?.flatten().map(|entry| entry.path()).collect();
    let ending_in =
        |end| Vec::from_iter(paths.iter().filter(|path| path.to_string_lossy().ends_with(end)).cloned());
    let name = folder.display();
    match ENDINGS.into_iter().map(ending_in).find(|found| !found.is_empty()) {
        Some(found) if found.len() > 1 && found[0].extension() == Some(OsStr::new("json")) => {
            Err(format!("{name} has several indexes; name one"))
        }
        Some(found) => Ok(found),
        None => Err(format!("{name} has no safetensors, no config.json, and no model.json of a profile")),
    }
}

fn is_hub_name(name: &Path) -> bool {
    let text = name.to_string_lossy();
    text.starts_with(char::is_alphanumeric)
        && text.matches('/').count() <= 1
        && !text.ends_with(".safetensors")
}

fn from_json(path: &Path, program: &[OsString]) -> Result<Model> {
    let file = File::open(path).map_err(unreadable(path))?;
    let not = |what, error| format!("{} is not {what}: {error}", path.display());
    let json: Value = serde_json::from_reader(io::BufReader::new(file.take(MAX_JSON_BYTES)))
        .map_err(|error| not("JSON", error))?;
    if let Some(homes) = json.get("weight_map") {
        let homes = BTreeMap::<String, String>::deserialize(homes).map_err(|error| not("an index", error))?;
        let files: BTreeSet<_> = homes.values().map(|file| path.with_file_name(file)).collect();
        from_headers(&Vec::from_iter(files))
    } else if json.get("model_type").is_some() {
        from_config(path, program)
    } else {
        Model::deserialize(json).map_err(|error| not("an index, a transformers config or a profile", error))
    }
}

/// A file does not say in which order its tensors were registered, so their names must.
fn from_headers(files: &[PathBuf]) -> Result<Model> {
    #[derive(Deserialize)]
    struct Entry {
        dtype: String,
        shape: Vec<usize>,
    }
    let mut shapes = BTreeMap::new();
    for path in files {
        let damaged = |error| format!("{} is not a safetensors file: {error}", path.display());
        let mut entries: BTreeMap<String, Value> = serde_json::from_slice(&header(path)?).map_err(damaged)?;
        entries.remove("__metadata__");
        for (name, entry) in entries {
            let Entry { dtype, shape } = Entry::deserialize(entry).map_err(damaged)?;
            if (dtype.starts_with('F') || dtype == "BF16") && !shape.contains(&0) {
                shapes.insert(name, shape);
            }
        }
    }
    let mut tensors =
        Vec::from_iter(shapes.into_iter().map(|(name, shape)| Tensor { name, shape, trainable: true }));
    tensors.sort_by_cached_key(|tensor| natural(&tensor.name));
    Ok(Model { tensors, order: None })
}

fn header(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let (mut file, mut prefix) = (File::open(path)?, [0; 8]);
        file.read_exact(&mut prefix)?;
        let len = u64::from_le_bytes(prefix);
        if len > MAX_JSON_BYTES {
            return Err(io::Error::other(
                "it has no safetensors header; is it a Git LFS pointer, or a pickle?",
            ));
        }
        let mut header = vec![0; len as usize];
        file.read_exact(&mut header).map(|()| header)
    };
    read().map_err(unreadable(path))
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

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> String {
    move |error| format!("cannot read {}: {error}", path.display())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn safetensors(header: &Value) -> Vec<u8> {
        let text = header.to_string();
        [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
    }

    #[test]
    fn the_headers_of_an_index_give_the_floats_in_the_order_of_their_layers() {
        let folder = tempfile::tempdir().unwrap();
        let entry = |dtype| json!({"dtype": dtype, "shape": [2, 3]});
        let first = json!({"__metadata__": {"format": "pt"}, "h.10.w": entry("BF16"), "ids": entry("I64")});
        fs::write(folder.path().join("a.safetensors"), safetensors(&first)).unwrap();
        fs::write(folder.path().join("b.safetensors"), safetensors(&json!({"h.2.w": entry("F32")}))).unwrap();
        let names = || Vec::from_iter(read(folder.path(), &[]).unwrap().tensors.into_iter().map(|t| t.name));
        assert_eq!(names(), ["h.2.w", "h.10.w"]);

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
            ("short.safetensors", vec![9, 0, 0, 0, 0, 0, 0, 0, b'{'], "cannot read"),
            ("list.safetensors", safetensors(&json!([1])), "is not a safetensors file"),
            ("empty.safetensors", safetensors(&json!({})), "no floating-point tensors"),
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
