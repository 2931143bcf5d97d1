//! The place that a `checkpoint.uri` names.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use crate::manifest::MANIFEST_FILE;
use crate::objects::{Objects, Place};
use crate::{Error, File, Health, Manifest, Name, Result, writer};

/// A folder of checkpoints.
#[derive(Clone, Debug)]
pub struct Store {
    pub(crate) objects: Objects,
}

impl Store {
    /// Opens a folder, which need not exist yet, or the URL of one in a bucket.
    pub fn open(uri: &str) -> Result<Self> {
        Self::watched(uri, Arc::default())
    }

    /// The same, with `health` told of how its requests fare.
    pub fn watched(uri: &str, health: Arc<Health>) -> Result<Self> {
        Objects::open(uri, health).map(|objects| Self { objects })
    }

    /// One whose reads wait this long for an outage to end.
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.objects.patience = patience;
        self
    }

    /// One whose calls end with [`Error::Cancelled`] once they are no longer wanted.
    pub fn only_while(mut self, is_wanted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.objects.is_wanted = Arc::new(is_wanted);
        self
    }

    /// Where a checkpoint is, for people.
    pub fn locate(&self, name: &Name) -> String {
        format!("{}/{name}", self.objects.uri)
    }

    /// Every checkpoint, finished or not.
    pub fn list(&self) -> Result<Vec<Name>> {
        let folders = self.objects.list("")?.common_prefixes;
        Ok(folders.iter().filter_map(|folder| Name::parse(folder.filename()?)).collect())
    }

    /// Whether its folder is known to hold nothing. Some servers go on listing one whose files are deleted.
    pub fn is_empty(&self, name: &Name) -> bool {
        // Some tools mark a folder with an empty object.
        self.objects.list(&name.to_string()).is_ok_and(|found| {
            found.common_prefixes.is_empty() && found.objects.iter().all(|file| file.size == 0)
        })
    }

    /// Writes a small file beside the checkpoints, to see that it can.
    pub fn put_probe(&self, file: &str) -> Result<()> {
        self.objects.put(file, "probe\n")
    }

    /// Looks for one that another pod has written.
    pub fn find_probe(&self, file: &str) -> Result<()> {
        self.objects.size(file)?.map(drop).ok_or_else(|| {
            Error::Failed(format!(
                "the first pod cannot see what another writes to {}; all pods must share one volume",
                self.objects.uri
            ))
        })
    }

    /// A store that allows no deleting can still take checkpoints.
    pub fn delete_probe(&self, file: &str) {
        _ = self.objects.delete([file]);
    }

    /// Finishes a checkpoint, in one atomic write.
    pub fn publish(&self, name: &Name, manifest: &Manifest) -> Result<()> {
        let is_on_volume = matches!(self.objects.place, Place::Volume(_));
        for File { name: file, .. } in manifest.files.iter().filter(|_| is_on_volume) {
            self.objects.size(&format!("{name}/{file}"))?.ok_or_else(|| {
                Error::Failed(format!(
                    "the first pod cannot see {}/{file}; all pods must share one volume",
                    self.locate(name)
                ))
            })?;
        }
        let json = manifest.to_json().map_err(|error| self.objects.failed("write to", &error))?;
        self.objects.put(&format!("{name}/{MANIFEST_FILE}"), json)
    }

    /// Deletes what `newest` outdates.
    pub fn prune(&self, newest: &Name, keep: usize) -> Result<()> {
        // In doubt, one more is kept.
        let is_finished =
            |name: &Name| matches!(self.objects.size(&format!("{name}/{MANIFEST_FILE}")), Ok(Some(_)));
        newest.outdates(self.list()?, keep, is_finished).iter().try_for_each(|name| self.delete(name))
    }

    /// The manifest goes first, so that no half of a checkpoint passes for a damaged one.
    pub fn delete(&self, name: &Name) -> Result<()> {
        self.objects.delete([format!("{name}/{MANIFEST_FILE}")])?;
        // A listing hides the files that a killed writer has left.
        if let Place::Volume(folder) = &self.objects.place {
            return match fs::remove_dir_all(folder.join(name.to_string())) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    Err(self.objects.failed("delete from", &error))
                }
                _ => Ok(()),
            };
        }
        // The right to abort uploads may be missing, which is no reason to keep the files.
        let aborted = writer::abort_uploads(&self.objects, &format!("{name}/"));
        let files = self.objects.list(&name.to_string())?.objects;
        self.objects
            .delete(files.iter().filter_map(|file| Some(format!("{name}/{}", file.location.filename()?))))
            .and(aborted)
    }
}
