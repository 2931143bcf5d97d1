//! How a sidecar reaches the folder that `checkpoint.uri` names.

use std::path::Path;

use serde_json::{Value, json};
use shardkeep_crds::{Checkpoint, TrainingJob, append};

const VOLUME: &str = "shardkeep-checkpoints";

/// Fixed, since the uri's own first folder might hide the sidecar's files, and the uri may change.
const MOUNT_PATH: &str = "/checkpoints";

/// The uri as sidecars see it.
pub(super) fn uri(Checkpoint { uri, volume, .. }: &Checkpoint) -> String {
    let (_, within) = uri.trim_start_matches('/').split_once('/').unwrap_or_default();
    if volume.is_empty() { uri.clone() } else { format!("{MOUNT_PATH}/{within}") }
}

/// Mounts `checkpoint.volume` or, without one, the trainer's own volume that has the folder.
pub(super) fn mount(
    job: &TrainingJob,
    spec: &mut Value,
    trainer: &Value,
    sidecar: &mut Value,
) -> Result<(), String> {
    let Some(Checkpoint { uri, volume, .. }) =
        job.spec.checkpoint.as_ref().filter(|to| !to.uri.contains("://"))
    else {
        return Ok(());
    };
    let mount = if volume.is_empty() {
        let path = |mount: &Value| {
            mount["mountPath"].as_str().filter(|path| Path::new(uri).starts_with(path)).map(str::len)
        };
        let mounts = trainer["volumeMounts"].as_array().into_iter().flatten();
        mounts.filter(|mount| path(mount).is_some()).max_by_key(|mount| path(mount)).cloned()
    } else {
        let mut volume = json!(volume);
        volume["name"] = json!(VOLUME);
        append(&mut spec["volumes"], [volume]);
        Some(json!({"name": VOLUME, "mountPath": MOUNT_PATH}))
    };
    let goes_with_pod = |mount: &Value| {
        let mut named =
            spec["volumes"].as_array().into_iter().flatten().filter(|volume| volume["name"] == mount["name"]);
        named.any(|volume| ["emptyDir", "ephemeral"].iter().any(|source| volume[source].is_object()))
    };
    // A job that has trained goes on without, and its status says that checkpoints fail.
    if mount.as_ref().is_none_or(goes_with_pod)
        && job.status.as_ref().is_none_or(|status| status.roster.generation == 0)
    {
        return Err(format!(
            "{uri} is in no volume that outlives the pod, so checkpoints would go with it; set checkpoint.volume"
        ));
    }
    append(&mut sidecar["volumeMounts"], mount);
    Ok(())
}
