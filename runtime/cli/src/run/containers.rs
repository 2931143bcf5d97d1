//! What a local run takes from a job's trainer and sidecar containers.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use serde_json::Value;
use shardkeep_crds::{EnvVar, TrainingJobSpec};

use crate::{Error, Result};

/// Linux starts no program with a longer argument or variable.
const MAX_WORD_BYTES: usize = 128 << 10;

type Variables = BTreeMap<String, String>;

pub struct Containers {
    pub command: Vec<OsString>,
    pub env: Variables,
    pub folder: Option<PathBuf>,
    pub sidecar_env: Variables,
    pub offload_path: Option<String>,
}

impl Containers {
    /// A `typed` command replaces the template's, and runs in the folder where it was typed.
    pub fn new(spec: &TrainingJobSpec, typed: Vec<OsString>) -> Result<Self> {
        let trainer = spec.trainer().cloned().unwrap_or_default();
        let (env, sidecar_env) = (variables(&trainer.env, local)?, variables(&spec.runtime.env, local)?);
        let offload_path = spec.offload.path.clone();
        let uri = spec.checkpoint.as_ref().map(|checkpoint| &checkpoint.uri);
        if let Some(path) = offload_path.iter().chain(uri).find(|path| path.starts_with('~')) {
            return Err(Error::Input(format!("{path}: only a shell expands ~; write the whole path")));
        }
        if !typed.is_empty() {
            return Ok(Self { command: typed, env, folder: None, sidecar_env, offload_path });
        }
        if trainer.command.is_empty() {
            let advice =
                "give a command after --, as in `shardkeep run -- python train.py`, or a job with -f";
            return Err(Error::Input(format!("there is nothing to run: {advice}")));
        }
        let folder = trainer.working_dir.filter(|folder| !folder.is_empty()).map(PathBuf::from);
        if let Some(folder) = folder.as_ref().filter(|folder| !folder.is_dir()) {
            return Err(Error::Input(format!(
                "the trainer's workingDir, {}, is not a folder on this machine: give a command after --",
                folder.display()
            )));
        }
        let words = trainer.command.iter().chain(&trainer.args);
        let command = words.map(|word| Ok(expand(word, &env)?.into())).collect::<Result<_>>()?;
        Ok(Self { command, env, folder, sidecar_env, offload_path })
    }
}

/// There is no cluster to ask for a `valueFrom`, so it is taken from the caller's environment.
fn local(name: &str, source: &Value) -> Result<Option<String>> {
    let is_optional =
        source.as_object().is_some_and(|kinds| kinds.values().any(|kind| kind["optional"] == true));
    match env::var(name) {
        Err(_) if !is_optional => Err(Error::Input(format!(
            "{name} has a valueFrom, which needs a cluster; export {name} to give it a value"
        ))),
        value => Ok(value.ok()),
    }
}

fn variables(
    list: &[EnvVar],
    value_from: impl Fn(&str, &Value) -> Result<Option<String>>,
) -> Result<Variables> {
    let mut known = Variables::new();
    for EnvVar { name, value, rest } in list {
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(Error::Input(format!("env: {name:?} is not the name of a variable")));
        }
        let value = match rest.get("valueFrom") {
            Some(source) => value_from(name, source)?,
            None => Some(expand(value.as_deref().unwrap_or_default(), &known)?),
        };
        known.extend(value.map(|value| (name.clone(), value)));
    }
    Ok(known)
}

/// As kubelet does: `$(NAME)` becomes its value if it has one, and `$$` becomes `$`.
fn expand(mut text: &str, known: &Variables) -> Result<String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once('$') {
        expanded += before;
        text = match after.strip_prefix('(').and_then(|inside| inside.split_once(')')) {
            Some((name, rest)) => {
                expanded += &known.get(name).cloned().unwrap_or_else(|| format!("$({name})"));
                if expanded.len() > MAX_WORD_BYTES {
                    return Err(Error::Input(format!(
                        "$({name}) makes a value of over 128 KiB; put it in a file"
                    )));
                }
                rest
            }
            None => {
                expanded.push('$');
                after.strip_prefix('$').unwrap_or(after)
            }
        };
    }
    Ok(expanded + text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn references_expand_as_in_a_pod() {
        let known = Variables::from([("A".to_owned(), "$(A)1".to_owned())]);
        assert_eq!(expand("$(A) $$(A) $(B) $A $( $", &known).unwrap(), "$(A)1 $(A) $(B) $A $( $");
        assert!(expand(&"$(A)".repeat(30_000), &known).is_err());
    }

    #[test]
    fn a_variable_sees_only_those_before_it() {
        let list: Vec<EnvVar> = serde_json::from_value(json!([
            {"name": "TOKEN", "valueFrom": {}},
            {"name": "BOTH", "value": "$(TOKEN) $(LATER)"},
            {"name": "LATER"},
        ]))
        .unwrap();
        let known = variables(&list, |_, _| Ok(Some("local".to_owned()))).unwrap();
        assert_eq!(json!(known), json!({"TOKEN": "local", "BOTH": "local $(LATER)", "LATER": ""}));
    }
}
