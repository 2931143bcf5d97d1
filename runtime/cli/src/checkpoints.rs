//! `shardkeep inspect` and `shardkeep export`.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::path::PathBuf;

use shardkeep_checkpoint::{self as checkpoint, Checkpoint, Name, Store};

use crate::{Error, Result, say};

#[derive(clap::Args)]
pub struct InspectArgs {
    /// A checkpoint, or a job's checkpoint.uri for all of its checkpoints
    uri: String,
}

#[derive(clap::Args)]
pub struct ExportArgs {
    /// A checkpoint, or a job's checkpoint.uri for the newest that is sound
    uri: String,
    /// Where to write the model
    folder: PathBuf,
    /// Which model, counted from 0 in the order of shard() [default: the first that was trained]
    #[arg(long, value_name = "N")]
    model: Option<usize>,
}

/// Exits 1 if any checkpoint is damaged, or none is sound.
pub fn inspect(args: InspectArgs) -> Result<u8> {
    let (store, names) = find(&args.uri)?;
    let (mut sound, mut damaged) = (0, 0);
    for name in names {
        let text = match verified(&store, &name) {
            Ok(checkpoint) => {
                sound += 1;
                describe(&checkpoint)
            }
            Err(error) => {
                damaged += usize::from(!matches!(error, checkpoint::Error::Unfinished(_)));
                format!("{error}\n")
            }
        };
        _ = io::stdout().write_all(text.as_bytes());
    }
    Ok((sound == 0 || damaged > 0).into())
}

pub fn export(args: ExportArgs) -> Result<u8> {
    let out = checkpoint::folder::local(&args.folder).map_err(Error::input)?;
    let (store, names) = find(&args.uri)?;
    for name in names {
        let checkpoint = match verified(&store, &name) {
            Err(error @ checkpoint::Error::Failed(_)) => return Err(error.into()),
            Err(error) => {
                say(error);
                continue;
            }
            Ok(checkpoint) => checkpoint,
        };
        let slices = checkpoint.manifest.slices.len();
        for slice in 0..slices {
            let folder = if slices == 1 { out.clone() } else { out.join(format!("slice-{slice}")) };
            checkpoint.export(slice, args.model, &folder)?;
        }
        say(format_args!("wrote step {} of {} to {}", name.step, checkpoint.location(), out.display()));
        return Ok(0);
    }
    Err(checkpoint::Error::Failed(format!("{} has no sound checkpoint", args.uri)).into())
}

/// What `uri` names, newest first.
fn find(uri: &str) -> Result<(Store, Vec<Name>)> {
    let trimmed = uri.trim_end_matches("/manifest.json").trim_end_matches('/');
    let (parent, last) = trimmed.rsplit_once('/').unwrap_or((".", trimmed));
    let named = Name::parse(last);
    let store = Store::open(if named.is_none() {
        uri
    } else if parent.is_empty() {
        "/"
    } else {
        parent
    })?;
    let mut names = store.list()?;
    names.retain(|name| named.as_ref().is_none_or(|named| named == name) && !store.is_empty(name));
    names.sort_by(|a, b| b.cmp(a));
    if names.is_empty() {
        return Err(Error::Input(format!(
            "{uri} has no checkpoint; give a job's checkpoint.uri, or a step-... folder in it"
        )));
    }
    Ok((store, names))
}

fn verified(store: &Store, name: &Name) -> checkpoint::Result<Checkpoint> {
    let checkpoint = Checkpoint::open(store, name)?;
    checkpoint.verify(0, 1).map(|()| checkpoint)
}

fn describe(checkpoint: &Checkpoint) -> String {
    let checkpoint::Manifest { files, slices } = &checkpoint.manifest;
    let bytes: u64 = files.iter().map(|file| file.bytes).sum();
    let ranks: usize = slices.iter().map(|slice| slice.loops.len()).sum();
    let mut text = format!(
        "{} is sound\n  step {}, written by {ranks} ranks: {bytes} bytes in {} files, all matching their checksums\n",
        checkpoint.location(),
        checkpoint.name.step,
        files.len()
    );
    for (number, slice) in slices.iter().enumerate() {
        let indent = if slices.len() > 1 { format!("  slice {number}, ") } else { "  ".into() };
        for (call, model) in
            slice.contents.models.iter().enumerate().filter(|(_, model)| model.deleted.is_none())
        {
            let sizes = model
                .tensors
                .iter()
                .map(|tensor| tensor.shape.iter().copied().fold(1, usize::saturating_mul));
            let (tensors, parameters) = (model.tensors.len(), sizes.fold(0, usize::saturating_add));
            let trained = model.tensors.iter().filter(|tensor| !tensor.optimizers.is_empty()).count();
            _ = writeln!(
                text,
                "{indent}shard() {call}: {parameters} parameters in {tensors} tensors, {trained} with optimizer state"
            );
        }
        slice.contents.tables.iter().for_each(|table| _ = writeln!(text, "{indent}{}", table.description));
    }
    text
}
