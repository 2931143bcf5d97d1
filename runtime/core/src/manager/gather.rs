//! Gets weights into the cache: on demand, ahead of time, and for other members.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Manager, Then, Wait};
use crate::memory::cache::{Block, State};
use crate::memory::pools::Pool;
use crate::work::exchange::turns;
use crate::{Answer, Buffer, ChunkId, Error, Exchange, Field, IdSet, Pins, Place, Region, Work};

/// How many uses ahead chunks are fetched, room permitting.
const LOOKAHEAD: usize = 16;

/// How long a blocked trainer waits for a group that is in step, per other member and at most once per step.
/// Going on alone costs every member an order for each gather of each member, so a larger group waits longer.
const GRACE_PER_MEMBER: Duration = Duration::from_millis(25);
const MAX_GRACE: Duration = Duration::from_secs(2);

impl Manager {
    pub(super) fn note_use(&mut self, chunks: &[ChunkId]) -> Result<(), Error> {
        if !chunks.iter().all(|&chunk| self.shards.packing.is_live(chunk)) {
            return Err(Error::BadRequest("no such chunk"));
        }
        chunks.iter().for_each(|&chunk| self.weights.forecast.observe(chunk));
        // All ranks stray alike from a guess. On GPUs each gather that one of them urges alone would cost them all.
        let is_guess = self.shards.config.has_gpu && !self.weights.forecast.is_informed();
        self.weights.in_step &= is_guess || self.weights.forecast.is_on_track();
        self.weights.loading = false;
        self.weights.cache.current = chunks.to_vec();
        self.weights.cache.current.sort_unstable();
        Ok(())
    }

    pub(super) fn need(&mut self, chunks: Vec<ChunkId>) -> Result<(), Error> {
        self.note_use(&chunks)?;
        self.trainer.wait = Some(Wait::Chunks(chunks));
        Ok(())
    }

    /// Fetches what the trainer waits for, and then what it is expected to use next.
    pub(super) fn serve_chunks(&mut self, pins: Pins<'_>) -> Result<(), Error> {
        let needed = match &self.trainer.wait {
            Some(Wait::Chunks(chunks)) => Some(chunks.clone()),
            // The weights may be about to change.
            Some(Wait::Meeting(_)) => return Ok(()),
            _ => None,
        };
        if let Some(needed) = needed {
            let all_have_blocks =
                needed.iter().try_fold(true, |so_far, &chunk| Ok(so_far && self.fetch(chunk, pins)?))?;
            self.time_grace(&needed);
            if !all_have_blocks {
                return Ok(());
            }
            if needed.iter().all(|&chunk| self.weights.cache.state(chunk) == Some(State::Ready)) {
                self.answer(Answer::Lent(needed.iter().filter_map(|&chunk| pins.pin(chunk)).collect()));
            }
        }
        if !self.weights.loading {
            self.prefetch(pins);
        }
        Ok(())
    }

    /// Runs the clock only while other members hold the trainer up. A gather that is ordered may be slow, or behind
    /// the optimizer's update, and going on alone would not speed it.
    fn time_grace(&mut self, needed: &[ChunkId]) {
        let awaits_members = needed.iter().any(|&chunk| match self.weights.cache.state(chunk) {
            Some(state) => state == State::Wanted,
            None => self.weights.cache.has_any(State::Wanted),
        });
        let grace = (GRACE_PER_MEMBER * (self.shards.group.len() as u32 - 1)).min(MAX_GRACE);
        self.trainer.alarm = (self.weights.in_step && awaits_members)
            .then(|| self.trainer.alarm.unwrap_or(self.trainer.now + grace));
    }

    /// Asks for a chunk that the trainer is blocked on, and says whether it has a block yet.
    fn fetch(&mut self, chunk: ChunkId, pins: Pins<'_>) -> Result<bool, Error> {
        if self.weights.cache.state(chunk).is_none() {
            let Some((pool, place)) = self.find_block(chunk, pins)? else { return Ok(false) };
            self.want(chunk, pool, place);
        }
        self.urge(chunk);
        Ok(true)
    }

    /// A block for `chunk` by any means, or `None` if one will come free.
    fn find_block(&mut self, chunk: ChunkId, pins: Pins<'_>) -> Result<Option<(Pool, Place)>, Error> {
        let (home, bytes) =
            (self.shards.packing.chunks[chunk].pool(), self.shards.packing.chunks[chunk].block_bytes);
        for pool in [home, Pool::Overflow] {
            let (mut on_their_way, mut last) = (Vec::new(), None);
            loop {
                if let Some(place) = self.memory.pools.insert(pool, bytes) {
                    return Ok(Some((pool, place)));
                }
                last = self.weights.cache.victim(pool, &self.weights.forecast, last);
                match last.map(|(_, Reverse(victim))| victim) {
                    Some(victim) if self.weights.cache.state(victim) != Some(State::Ready) => {
                        on_their_way.push(victim)
                    }
                    Some(victim) => _ = self.evict(victim, pins),
                    None => break,
                }
            }
            // A want cannot be taken back, since its order may be on the way. It can only be seen through.
            if let Some(&victim) = on_their_way.first() {
                self.urge(victim);
                return Ok(None);
            }
        }
        self.memory.extend(Pool::Overflow, bytes, &mut self.queue)?;
        Ok(self.memory.pools.insert(Pool::Overflow, bytes).map(|place| (Pool::Overflow, place)))
    }

    fn prefetch(&mut self, pins: Pins<'_>) {
        let upcoming: Vec<_> = self.weights.forecast.upcoming().iter().take(LOOKAHEAD).copied().collect();
        let mut full = Vec::new();
        for (distance, &chunk) in upcoming.iter().enumerate() {
            let pool = self.shards.packing.chunks[chunk].pool();
            if self.weights.cache.state(chunk).is_none() && !full.contains(&pool) {
                match self.spare_block(chunk, distance, pins) {
                    Some(place) => self.want(chunk, pool, place),
                    None => full.push(pool),
                }
            }
        }
        self.prefetch_all();
        if let Some(&next) = upcoming.first() {
            self.urge(next);
        }
    }

    /// On GPUs, fills a cache that holds every chunk. Ranks then gather together, whatever paths they take.
    fn prefetch_all(&mut self) {
        let chunks = &self.shards.packing.chunks;
        if !self.queue.trainers_launch()
            || std::mem::replace(&mut self.weights.has_asked_for_all, true)
            || !self.memory.pools.growth_for_all(chunks).is_empty()
        {
            return;
        }
        for chunk in Vec::from_iter(self.weights.forecast.upcoming().iter().copied().chain(0..chunks.len())) {
            if let Some((pool, place)) = self.free_block(chunk) {
                self.want(chunk, pool, place);
            }
        }
    }

    /// A block that no chunk has, unless `chunk` has one already.
    fn free_block(&mut self, chunk: ChunkId) -> Option<(Pool, Place)> {
        let is_missing = self.shards.packing.is_live(chunk) && self.weights.cache.state(chunk).is_none();
        let packed = self.shards.packing.chunks.get(chunk).filter(|_| is_missing)?;
        Some((packed.pool(), self.memory.pools.insert(packed.pool(), packed.block_bytes)?))
    }

    /// Has an `auto` cache hold every weight, if that leaves half of the `room` for batches that need more.
    pub(super) fn grow_cache(&mut self, room_bytes: Option<usize>) -> Result<(), Error> {
        let (config, growth) =
            (&self.shards.config, self.memory.pools.growth_for_all(&self.shards.packing.chunks));
        let fits =
            room_bytes.is_some_and(|room| growth.iter().map(|(_, bytes)| bytes).sum::<usize>() <= room / 2);
        if fits
            && !growth.is_empty()
            && config.cache_bytes.is_none()
            && config.is_mapped(Buffer::State(0, Field::Working, 0))
        {
            for (pool, bytes) in growth {
                self.memory.extend(pool, bytes, &mut self.queue)?;
            }
            self.weights.has_grown = true;
            self.prepare_launches();
        }
        Ok(())
    }

    /// A block for a chunk that is due in `distance` uses, at the expense only of chunks that are due later.
    ///
    /// It waits for the farthest rather than take the next best, so that members choose alike whatever their timing.
    fn spare_block(&mut self, chunk: ChunkId, distance: usize, pins: Pins<'_>) -> Option<Place> {
        let (pool, bytes) =
            (self.shards.packing.chunks[chunk].pool(), self.shards.packing.chunks[chunk].block_bytes);
        loop {
            if let Some(place) = self.memory.pools.insert(pool, bytes) {
                return Some(place);
            }
            let (_, Reverse(victim)) = self.weights.cache.victim(pool, &self.weights.forecast, None)?;
            if self.weights.forecast.distance(victim) <= distance || !self.evict(victim, pins) {
                return None;
            }
        }
    }

    fn want(&mut self, chunk: ChunkId, pool: Pool, place: Place) {
        self.weights.cache.insert(chunk, Block { pool, place, state: State::Wanted }, &self.weights.forecast);
        if self.pending_step().is_some() {
            self.commits.outdated.push(chunk);
        } else {
            self.ask_for(chunk);
        }
    }

    pub(super) fn ask_for(&mut self, chunk: ChunkId) {
        self.sequencer.want(chunk, &IdSet::from_iter([self.shards.member]), false);
    }

    /// Stops waiting for other members to want `chunk`, unless the group is in step.
    fn urge(&mut self, chunk: ChunkId) {
        if let Some(block) = self.weights.cache.block(chunk)
            && block.state == State::Wanted
            && !self.weights.in_step
        {
            block.state = State::Urged;
            self.sequencer.want(chunk, &IdSet::default(), true);
        }
    }

    fn evict(&mut self, chunk: ChunkId, pins: Pins<'_>) -> bool {
        let evicted = self.drop_block(chunk, pins);
        self.stats.evictions += u64::from(evicted);
        evicted
    }

    /// Frees the block of `chunk`, if it is ready and no operator is using it.
    fn drop_block(&mut self, chunk: ChunkId, pins: Pins<'_>) -> bool {
        let idle = self.weights.cache.state(chunk) == Some(State::Ready) && pins.revoke(chunk);
        if idle && let Some(block) = self.weights.cache.remove(chunk) {
            self.memory.pools.erase(block.pool, block.place);
        }
        idle
    }

    /// Forgets the gathered copy of a chunk whose weights have changed.
    pub(super) fn outdate(&mut self, chunk: ChunkId, pins: Pins<'_>) {
        self.weights.has_asked_for_all = false;
        self.drop_block(chunk, pins);
        // The trainer still holds it, as in another thread. As in plain PyTorch, it will see the weights change.
        if let Some(&mut Block { pool, place, state: State::Ready }) = self.weights.cache.block(chunk) {
            pins.hide(chunk);
            self.want(chunk, pool, place);
        }
    }

    pub(super) fn gather(&mut self, chunk: ChunkId, receivers: &IdSet) -> Result<(), Error> {
        let dtype =
            self.shards.packing.chunks.get(chunk).ok_or(Error::BadMessage("a gather of no chunk"))?.dtype;
        let for_all = receivers.len() == self.shards.group.len();
        self.weights.in_step &= for_all;
        let (has_asked, reaches_all) = (receivers.contains(self.shards.member), self.queue.trainers_launch());
        if reaches_all && let Some((pool, place)) = self.free_block(chunk) {
            self.weights.cache.insert(
                chunk,
                Block { pool, place, state: State::Wanted },
                &self.weights.forecast,
            );
        }
        let (place, then) = match self.weights.cache.block(chunk) {
            _ if !has_asked && !reaches_all => (None, Then::Nothing),
            Some(block) if matches!(block.state, State::Wanted | State::Urged) => {
                block.state = State::Loading;
                *(if for_all {
                    &mut self.stats.collective_gathers
                } else {
                    &mut self.stats.partial_gathers
                }) += 1;
                (Some(block.place), Then::Publish(chunk))
            }
            _ if self.shards.config.has_gpu => (Some(self.spare_place(chunk, dtype)?), Then::Nothing),
            _ => return Err(Error::BadMessage("a gather that was not asked for")),
        };
        // It was wanted before its model was deleted. Nothing will read the block.
        if self.shards.packing.chunks[chunk].is_deleted {
            self.queue.then(then);
            return Ok(());
        }
        if let Some(place) = place.filter(|_| reaches_all) {
            self.launch_gather(chunk, place);
            self.queue.then(then);
            return Ok(());
        }
        let own = self.shards.kept(chunk, Field::Working, &self.shards.own_part(chunk));
        let mut exchange = Exchange::default();
        for (to, from) in turns(self.shards.member, self.shards.group.len()) {
            if let Some(own) = own.clone().filter(|_| receivers.contains(to)) {
                exchange.send(self.shards.group[to], own);
            }
            if let Some(place) = place {
                exchange.receive(
                    self.shards.group[from],
                    dtype,
                    Region::at(place, dtype, self.shards.packing.part(chunk, from)),
                    0.0,
                );
            }
        }
        self.queue.run(Work::Exchange(exchange), then);
        Ok(())
    }

    pub(super) fn publish(&mut self, chunk: ChunkId, pins: Pins<'_>) {
        if let Some(block) = self.weights.cache.block(chunk) {
            block.state = State::Ready;
            pins.publish(chunk, block.place);
        }
    }
}
