//! On the first pod: publishes each checkpoint once every rank has written its share.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use shardkeep_checkpoint::{Error, Manifest, Name, Result, Share, Store};
use shardkeep_core::{Rank, Serial};

use super::share::{ToPublisher, Written};
use crate::pod::Pod;

pub(crate) fn start(pod: &Arc<Pod>) -> mpsc::Sender<ToPublisher> {
    let (sender, messages) = mpsc::channel();
    pod.spawn("publisher", move |pod| {
        let mut open: BTreeMap<(u64, Serial), BTreeMap<Rank, Written>> = BTreeMap::new();
        let mut published = None;
        for message in messages {
            match message {
                ToPublisher::Ask(answer) => _ = answer.send(published.clone()),
                ToPublisher::Forget => (published, open) = (None, BTreeMap::new()),
                ToPublisher::Add(written) => {
                    let (key, uri, name) =
                        ((written.name.stamp, written.serial), written.uri.clone(), written.name.clone());
                    if let Err(error) = &written.share {
                        complain(pod, error);
                    }
                    let shares = open.entry(key).or_default();
                    shares.insert(written.rank, *written);
                    if !shares.keys().copied().eq(0..pod.config.grid.world_size()) {
                        continue;
                    }
                    let shares = std::mem::take(shares).into_values();
                    // Earlier ones have lost a share with its pod.
                    open.retain(|&other, _| other > key);
                    match shares.map(|written| written.share.ok().filter(|_| written.uri == uri)).collect() {
                        Some(shares) => {
                            match pod.stores.open(&uri).and_then(|store| publish(pod, &store, &name, shares))
                            {
                                Ok(()) => published = Some((uri, key.1)),
                                Err(error) => complain(pod, &error),
                            }
                        }
                        // The room may be what the store lacks.
                        None => _ = pod.stores.open(&uri).and_then(|store| store.delete(&name)),
                    }
                }
            }
        }
    });
    sender
}

/// Takes the share of each rank in turn.
pub(crate) fn publish(pod: &Pod, store: &Store, name: &Name, shares: Vec<Share>) -> Result<()> {
    store.publish(name, &Manifest::new(&pod.config.grid, shares))?;
    let (keep, earlier_error) = pod.change(|state| {
        state.note_checkpoint(name.to_string());
        (
            state.policy().checkpoint.as_ref().map(|checkpoint| checkpoint.keep),
            state.status.progress.checkpoint_error.take(),
        )
    });
    match earlier_error {
        Some(_) => pod.say(format!("wrote {}", store.locate(name))),
        None => tracing::info!("wrote {}", store.locate(name)),
    }
    if let Some(Err(error)) = keep.map(|keep| store.prune(name, keep as usize)) {
        pod.say(format!("old checkpoints could not be deleted: {error}"));
    }
    Ok(())
}

/// The log hears only of the first error of a run of them.
pub(crate) fn complain(pod: &Pod, error: &Error) {
    let earlier = pod.change(|state| state.status.progress.checkpoint_error.replace(error.to_string()));
    if earlier.is_none() {
        pod.say(format!("a checkpoint has failed: {error}"));
    }
}
