//! Writes a checkpoint from the survivors' copies while pods are missing, since their replacements may never come.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::thread;

use shardkeep_checkpoint::{Error, File, Name, Result, Share, Store, Upload, write_loop_state};
use shardkeep_core::{Manager, Metadata, Origin, Placement, Plan, Rank, Report, Role};

use super::restore;
use super::source::Source;
use crate::attempt::{Backend, LocalRank};
use crate::checkpoint::{feed, publisher};
use crate::group::{Abort, Group};
use crate::pod::Pod;

/// One try. Says whether there is no use in another.
pub(super) fn run<D: Backend>(
    pod: &Pod,
    group: &Arc<Group>,
    ranks: &mut [LocalRank<D>],
    is_first: bool,
    job: String,
) -> std::result::Result<bool, Abort> {
    let (uri, has_unsaved, stamp) = {
        let state = pod.state();
        (state.checkpoint_uri(), state.has_unsaved, state.record.next_stamp(state.now))
    };
    let own = Vec::from_iter(pod.ranks.clone().zip(ranks.iter().map(|local| local.retained.report())));
    let all = group.all_gather(&(uri, has_unsaved, stamp, own))?;
    let mut known: BTreeMap<Rank, Report> = all.iter().flat_map(|(.., reports)| reports.clone()).collect();
    let reports = (0..pod.config.grid.world_size()).map(|rank| known.remove(&rank).unwrap_or_default());
    // With no copies to make, the plan says only who has what the missing ranks had.
    let placement = Arc::new(Placement::new(&pod.config.grid, &vec![(); pod.count()], 0));
    let plan = Plan::new(&placement, &Vec::from_iter(reports)).ok();
    let plan = plan.filter(|plan| plan.serial > 0 && all.iter().any(|(_, has_unsaved, ..)| *has_unsaved));
    let (Some(plan), Some((Some(uri), _, stamp, _))) = (plan, all.first()) else { return Ok(true) };
    let Source::Memory(plan, metadata) = restore::from_memory(pod, group, ranks, plan)? else {
        return Ok(true);
    };

    let (name, watching) = (Name { step: metadata[0].clock().step, stamp: *stamp, job }, group.clone());
    let store = pod.stores.open(uri).map(|store| store.only_while(move || !watching.is_closed()));
    let rescue = Rescue { pod, placement, plan, metadata, store, name };
    // A pod that is told to stop meanwhile waits for it.
    pod.change(|state| state.shares.1 += 1);
    let saved = rescue.save(group, ranks, is_first);
    pod.change(|state| state.shares.1 -= 1);
    let saved = saved?;
    match &saved {
        Ok(()) => pod.change(|state| state.has_unsaved = false),
        Err(Error::Cancelled) => {}
        Err(error) => publisher::complain(pod, error),
    }
    Ok(saved.is_ok())
}

struct Rescue<'a> {
    pod: &'a Pod,
    placement: Arc<Placement>,
    plan: Plan,
    /// That of each slice.
    metadata: Vec<Metadata>,
    store: Result<Store>,
    name: Name,
}

impl Rescue<'_> {
    fn save<D: Backend>(
        &self,
        group: &Group,
        ranks: &mut [LocalRank<D>],
        is_first: bool,
    ) -> std::result::Result<Result<()>, Abort> {
        // A rank's loop state and its part may be in different pods.
        let loops = group.all_gather(&self.write_loops(ranks))?;
        let loops: BTreeMap<_, _> = loops.into_iter().flatten().collect();
        let shares = group.all_gather(&self.write_parts(ranks, &loops))?;
        let mut shares: BTreeMap<_, _> = shares.into_iter().flatten().collect();
        let mut publish = || {
            let shares = self.world().map(|rank| shares.remove(&rank).unwrap_or_else(|| Err(lost(rank))));
            publisher::publish(self.pod, &self.store.clone()?, &self.name, shares.collect::<Result<_>>()?)
        };
        Ok(group.all_gather(&if is_first { publish() } else { Ok(()) })?.swap_remove(0))
    }

    fn write_loops<D: Backend>(&self, ranks: &[LocalRank<D>]) -> Vec<(Rank, Result<File>)> {
        let write = |rank| {
            let transfer = self.plan.loops.iter().find(|transfer| transfer.to == rank);
            let (holder, of) = transfer.map_or((rank, rank), |transfer| (transfer.from, transfer.of));
            let state = ranks.get(holder.checked_sub(self.pod.ranks.start)?)?.retained.loop_state(of)?;
            Some((
                rank,
                self.store.clone().and_then(|store| write_loop_state(&store, &self.name, rank, state)),
            ))
        };
        self.world().filter_map(write).collect()
    }

    fn write_parts<D: Backend>(
        &self,
        ranks: &mut [LocalRank<D>],
        loops: &BTreeMap<Rank, Result<File>>,
    ) -> Vec<(Rank, Result<Share>)> {
        let holder =
            |rank| self.plan.parts.iter().find(|part| part.to == rank).map_or(rank, |part| part.from);
        let (sender, shares) = mpsc::channel();
        thread::scope(|scope| {
            for (local, own) in ranks.iter_mut().zip(self.pod.ranks.clone()) {
                let sender = &sender;
                self.pod.spawn_in(scope, "writer", move || {
                    for rank in self.world().filter(|&rank| holder(rank) == own) {
                        let loop_file = loops.get(&rank).cloned().unwrap_or_else(|| Err(lost(rank)));
                        _ = sender
                            .send((rank, loop_file.and_then(|file| self.write_part(local, rank, file))));
                    }
                });
            }
        });
        shares.try_iter().collect()
    }

    fn write_part<D: Backend>(
        &self,
        holder: &mut LocalRank<D>,
        rank: Rank,
        loop_file: File,
    ) -> Result<Share> {
        let failed =
            |error: &dyn std::error::Error| Error::Failed(format!("cannot save rank {rank}: {error}"));
        // This manager only names the rank's pieces. Nothing that it asks for is done.
        let (metadata, none) =
            (&self.metadata[self.pod.config.grid.index(rank, Role::Model)], Plan::default());
        let origin = Origin::Memory(Box::default(), &none, metadata);
        let manager =
            Manager::resume(holder.config.clone(), rank, self.placement.clone(), origin, BTreeSet::new());
        let snapshot =
            manager.map_err(|error| failed(&error))?.snapshot(self.plan.serial, metadata, Default::default());
        let (upload, mut unread) = (Upload::new(snapshot, rank), None);
        let regions = Vec::from_iter(upload.regions().flat_map(feed::cut));
        let read = |region| holder.store.read(region).map_err(|error| unread = Some(error)).ok();
        let share =
            upload.run_beside(loop_file, &self.store.clone()?, &self.name, regions.iter().map_while(read));
        unread.map_or(share, |error| Err(failed(&error)))
    }

    fn world(&self) -> std::ops::Range<Rank> {
        0..self.pod.config.grid.world_size()
    }
}

fn lost(rank: Rank) -> Error {
    Error::Failed(format!("no pod has the state of rank {rank}"))
}
