//! The objects that carry a project to a job's pods.

use std::path::{Path, PathBuf};

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use shardkeep_crds::{Container, EnvVar, TrainingJob, append, literal};

use crate::launch::project::{Delivery, PARTS_VOLUME, VARIABLE};

/// Where the trainers find the project.
pub const FOLDER: &str = "/project";

/// Where the launcher can write to a folder that is read-only for the trainers.
const WRITABLE_FOLDER: &str = "/var/lib/shardkeep-project";

const PARTS_FOLDER: &str = "/etc/shardkeep/project";
const VOLUME: &str = "shardkeep-project";
const PART_KEY: &str = "part";

/// A Secret holds 1 MiB.
const PART_BYTES: usize = 1_000_000;

pub struct Parcel<'a> {
    pub job_name: &'a str,
    /// Tells this submission's objects from those of a deleted job of the same name, which may linger.
    pub id: &'a str,
    pub packed: &'a [u8],
    /// The PersistentVolumeClaim that is to hold the working folder.
    pub claim: Option<&'a str>,
}

impl Parcel<'_> {
    /// Has the job's launchers unpack the project, and start their trainers in it.
    pub fn attach(&self, job: &mut TrainingJob) -> Result<(), String> {
        let Some(pod) = job.spec.template.as_mut().map(|template| &mut template.spec) else { return Ok(()) };
        let index = pod.trainer_index();
        let trainer = &mut pod.containers[index];
        let mounted = trainer.rest.get("volumeMounts").and_then(Value::as_array).into_iter().flatten();
        if let Some(path) = mounted
            .filter_map(|mount| mount["mountPath"].as_str())
            .find(|path| Path::new(path).starts_with(FOLDER))
        {
            return Err(format!(
                "the template mounts a volume at {path}, where the project goes; mount it elsewhere, or use --volume"
            ));
        }
        let (source, mounts) = match self.claim {
            Some(claim) => (
                json!({"name": VOLUME, "persistentVolumeClaim": {"claimName": claim}}),
                vec![json!({"name": VOLUME, "mountPath": FOLDER})],
            ),
            None => (
                json!({"name": VOLUME, "emptyDir": {}}),
                vec![
                    json!({"name": VOLUME, "mountPath": FOLDER, "readOnly": true}),
                    json!({"name": VOLUME, "mountPath": WRITABLE_FOLDER}),
                ],
            ),
        };
        let parts = json!({"name": PARTS_VOLUME, "mountPath": PARTS_FOLDER, "readOnly": true});
        append(trainer.rest.entry("volumeMounts").or_insert(json!([])), mounts.into_iter().chain([parts]));
        let value = Some(literal(&json!(self.delivery(trainer)).to_string()));
        trainer.env.push(EnvVar { name: VARIABLE.to_owned(), value, ..EnvVar::default() });

        let part = |index| json!({"secret": {"name": self.name(index), "items": [{"key": PART_KEY, "path": index.to_string()}]}});
        let parts =
            json!({"name": PARTS_VOLUME, "projected": {"sources": Vec::from_iter(self.indices().map(part))}});
        append(pod.rest.entry("volumes").or_insert(json!([])), [source, parts]);
        Ok(())
    }

    /// The Secrets, which go when the `created` job does.
    pub fn secrets(&self, created: &Value) -> Value {
        let owner = json!({
            "apiVersion": created["apiVersion"], "kind": created["kind"], "name": self.job_name, "uid": created["metadata"]["uid"],
        });
        let secret = |(index, part): (usize, &[u8])| {
            json!({
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": self.name(index), "ownerReferences": [owner]},
                "immutable": true,
                "data": {PART_KEY: ByteString(part.to_vec())},
            })
        };
        json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(self.packed.chunks(PART_BYTES).enumerate().map(secret))})
    }

    /// Takes the trainer's `workingDir`, which may be within the project and so not exist when the container starts.
    fn delivery(&self, trainer: &mut Container) -> Delivery {
        let (into, seen) = match self.claim {
            Some(_) => (Path::new(FOLDER).join(self.job_name), Path::new(FOLDER).join(self.job_name)),
            None => (WRITABLE_FOLDER.into(), PathBuf::from(FOLDER)),
        };
        let start = trainer.working_dir.take().map_or(seen.clone(), |folder| seen.join(folder));
        Delivery {
            id: self.id.to_owned(),
            parts: self.indices().map(|index| Path::new(PARTS_FOLDER).join(index.to_string())).collect(),
            into,
            is_read_only: self.claim.is_none() && start.starts_with(FOLDER),
            start,
        }
    }

    fn indices(&self) -> std::ops::Range<usize> {
        0..self.packed.len().div_ceil(PART_BYTES)
    }

    fn name(&self, index: usize) -> String {
        format!("{}-project-{}-{index}", self.job_name, self.id)
    }
}
