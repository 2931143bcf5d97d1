//! From a file's bytes to a checked job.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::{Error, TrainingJob, check, overrides};

/// The largest manifest: the API server's own limit on a request.
pub const MAX_MANIFEST_BYTES: usize = 3 << 20;

/// The name of a job whose manifest gives none.
pub const UNNAMED: &str = "unnamed";

/// Reads the one `TrainingJob` in `manifest`, or starts from an empty one, applies each `path=value` of
/// `overrides` below `spec`, and checks the result. Unlike the API server, it needs no template or name.
pub fn load(manifest: Option<&[u8]>, overrides: &[String]) -> Result<TrainingJob, Error> {
    let mut job = match manifest {
        Some(bytes) => find_job(bytes).map_err(Error::Manifest)?,
        None => json!({"apiVersion": TrainingJob::api_resource().api_version, "kind": "TrainingJob"}),
    };
    for argument in overrides {
        overrides::apply(&mut job["spec"], argument)
            .map_err(|reason| Error::Override { argument: argument.clone(), reason })?;
    }
    normalise(&mut job);
    for field in ["metadata", "spec"] {
        if job[field].is_null() {
            job[field] = json!({});
        }
    }
    if let Some(metadata) = job["metadata"].as_object_mut() {
        metadata.entry("name").or_insert(json!(UNNAMED));
    }

    let problems = check::problems(&job);
    if !problems.is_empty() {
        return Err(Error::Invalid(problems));
    }
    let job: TrainingJob = serde_json::from_value(job)
        .map_err(|error| Error::Manifest(format!("the TrainingJob is invalid: {error}")))?;
    job.spec.settings()?;
    Ok(job)
}

/// Always an object.
fn find_job(bytes: &[u8]) -> Result<Value, String> {
    if bytes.len() > MAX_MANIFEST_BYTES {
        return Err(format!("the manifest is over {} MiB: is it the right file?", MAX_MANIFEST_BYTES >> 20));
    }
    // It heeds a byte order mark, as that of the UTF-16 which Windows PowerShell's `>` writes.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err("the manifest is not text: save it as UTF-8".to_owned());
    }
    // JSON is tried first because it may hold tabs and follow itself with no `---`, as YAML may not.
    let documents: Vec<Value> =
        (serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<_, _>>())
            .or_else(|_| serde_saphyr::from_str_multiple(&text))
            .map_err(|error| format!("the manifest is neither YAML nor JSON: {error}"))
            // The parser's advice is for programmers.
            .map_err(|text| text.replace("set DuplicateKeyPolicy in Options if acceptable", "remove one"))?;
    let (jobs, others): (Vec<_>, Vec<_>) =
        documents.into_iter().partition(|document| document["kind"] == "TrainingJob");
    <[Value; 1]>::try_from(jobs).map(|[job]| job).map_err(|jobs| {
        let kinds: Vec<_> = others.iter().filter_map(|document| document["kind"].as_str()).collect();
        let seen = if kinds.is_empty() { String::new() } else { format!("; its other kinds are {kinds:?}") };
        let count = jobs.len();
        format!("the manifest must hold exactly one document with kind: TrainingJob, and holds {count}{seen}")
    })
}

/// As on the way to the API server, a null field is an absent one, and `1e6` is a whole number.
fn normalise(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(normalise);
        }
        Value::Array(items) => items.iter_mut().for_each(normalise),
        _ => {
            if let Some(whole) = value.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < 2f64.powi(53)) {
                *value = json!(whole as i64);
            }
        }
    }
}
