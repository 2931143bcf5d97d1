//! The arguments that name a TrainingJob.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use shardkeep_crds::{MAX_MANIFEST_BYTES, Settings, TrainingJob, TrainingJobSpec};

use crate::{Error, Result};

#[derive(clap::Args)]
pub struct JobArgs {
    /// The TrainingJob, as YAML or JSON; - reads stdin
    #[arg(short, long, value_name = "FILE")]
    filename: Option<PathBuf>,
    /// Set a field below spec, as in chunks.size=4Mi
    #[arg(long, value_name = "PATH=VALUE")]
    set: Vec<String>,
}

impl JobArgs {
    pub fn load(&self) -> Result<(TrainingJobSpec, Settings)> {
        let spec = self.read(&self.set)?.spec;
        let settings = spec.settings().map_err(Error::input)?;
        Ok((spec, settings))
    }

    /// With no file it has a trainer with an empty command, so that `--set` can add to the template.
    pub fn load_for_cluster(&self) -> Result<TrainingJob> {
        let trainer = self
            .filename
            .is_none()
            .then(|| "template.spec.containers=[{name: trainer, command: ['']}]".into());
        self.read(&Vec::from_iter(trainer.into_iter().chain(self.set.clone())))
    }

    fn read(&self, overrides: &[String]) -> Result<TrainingJob> {
        let manifest = self.filename.as_deref().map(read_manifest).transpose()?;
        shardkeep_crds::load(manifest.as_deref(), overrides).map_err(Error::input)
    }
}

fn read_manifest(path: &Path) -> Result<Vec<u8>> {
    let (mut bytes, limit) = (Vec::new(), MAX_MANIFEST_BYTES as u64 + 1);
    let read = match path.to_str() {
        Some("-") => io::stdin().take(limit).read_to_end(&mut bytes),
        _ => File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)),
    };
    read.map_err(|error| Error::Input(format!("cannot read {}: {error}", path.display())))?;
    Ok(bytes)
}
