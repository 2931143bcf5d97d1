//! Gets weights into the cache: on demand, ahead of time, and for other members.

use std::time::Duration;

use super::{Manager, Then, Wait, turns};
use crate::memory::cache::{Block, State};
use crate::memory::pools::Pool;
use crate::order::Kind;
use crate::{Answer, ChunkId, Error, Exchange, Field, IdSet, Pattern, Pins, Place, Region, Work};

/// How many uses ahead chunks are fetched, room permitting.
const LOOKAHEAD: usize = 16;

/// How long a blocked trainer waits for a group that is in step, per other member and at most once per step.
/// Going on alone costs every member an order for each gather of each member, so a larger group waits longer.
const GRACE_PER_MEMBER: Duration = Duration::from_millis(25);
const MAX_GRACE: Duration = Duration::from_secs(2);

impl Manager {
    pub(super) fn note_use(&mut self, chunks: &[ChunkId]) -> Result<(), Error> {
        if chunks.iter().any(|&chunk| chunk >= self.packing.chunks.len()) {
            return Err(Error::BadRequest("no such chunk"));
        }
        chunks.iter().for_each(|&chunk| self.forecast.observe(chunk));
        self.in_step &= self.forecast.is_on_track();
        self.loading = false;
        self.cache.current = chunks.to_vec();
        self.cache.current.sort_unstable();
        Ok(())
    }

    pub(super) fn need(&mut self, chunks: Vec<ChunkId>) -> Result<(), Error> {
        self.note_use(&chunks)?;
        self.wait = Some(Wait::Chunks(chunks));
        Ok(())
    }

    /// Fetches what the trainer waits for, and then what it is expected to use next.
    pub(super) fn serve_chunks(&mut self, pins: Pins<'_>) -> Result<(), Error> {
        let needed = match &self.wait {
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
            if needed.iter().all(|&chunk| self.cache.state(chunk) == Some(State::Ready)) {
                self.answer(Answer::Lent(needed.iter().filter_map(|&chunk| pins.pin(chunk)).collect()));
            }
        }
        if self.loading { Ok(()) } else { self.prefetch(pins) }
    }

    /// Runs the clock only while other members hold the trainer up. A gather that is ordered may be slow, or behind
    /// the optimizer's update, and going on alone would not speed it.
    fn time_grace(&mut self, needed: &[ChunkId]) {
        let awaits_members = needed.iter().any(|&chunk| match self.cache.state(chunk) {
            Some(state) => state == State::Wanted,
            None => self.cache.blocks.values().any(|block| block.state == State::Wanted),
        });
        let grace = (GRACE_PER_MEMBER * (self.group.len() as u32 - 1)).min(MAX_GRACE);
        self.alarm = (self.in_step && awaits_members).then(|| self.alarm.unwrap_or(self.now + grace));
    }

    /// Asks for a chunk that the trainer is blocked on, and says whether it has a block yet.
    fn fetch(&mut self, chunk: ChunkId, pins: Pins<'_>) -> Result<bool, Error> {
        if self.cache.state(chunk).is_none() {
            let Some((pool, place)) = self.find_block(chunk, pins)? else { return Ok(false) };
            self.want(chunk, pool, place)?;
        }
        self.urge(chunk)?;
        Ok(true)
    }

    /// A block for `chunk` by any means, or `None` if one will come free.
    fn find_block(&mut self, chunk: ChunkId, pins: Pins<'_>) -> Result<Option<(Pool, Place)>, Error> {
        let (home, bytes) = (self.packing.chunks[chunk].pool(), self.packing.chunks[chunk].block_bytes);
        for pool in [home, Pool::Overflow] {
            let mut on_their_way = Vec::new();
            let mut victims = self.cache.victims(pool, &self.forecast);
            loop {
                if let Some(place) = self.pools.insert(pool, bytes) {
                    return Ok(Some((pool, place)));
                }
                match victims.next() {
                    Some(victim) if self.cache.state(victim) != Some(State::Ready) => {
                        on_their_way.push(victim)
                    }
                    Some(victim) => _ = self.evict(victim, pins),
                    None => break,
                }
            }
            // A want cannot be taken back, since its order may be on the way. It can only be seen through.
            if let Some(&victim) = on_their_way.first() {
                self.urge(victim)?;
                return Ok(None);
            }
        }
        self.extend(Pool::Overflow, bytes)?;
        Ok(self.pools.insert(Pool::Overflow, bytes).map(|place| (Pool::Overflow, place)))
    }

    fn prefetch(&mut self, pins: Pins<'_>) -> Result<(), Error> {
        let upcoming: Vec<_> = self.forecast.upcoming().iter().take(LOOKAHEAD).copied().collect();
        let mut full = Vec::new();
        for (distance, &chunk) in upcoming.iter().enumerate() {
            let pool = self.packing.chunks[chunk].pool();
            if self.cache.state(chunk).is_none() && !full.contains(&pool) {
                match self.spare_block(chunk, distance, pins) {
                    Some(place) => self.want(chunk, pool, place)?,
                    None => full.push(pool),
                }
            }
        }
        upcoming.first().map_or(Ok(()), |&next| self.urge(next))
    }

    /// A block for a chunk that is due in `distance` uses, at the expense only of chunks that are due later.
    ///
    /// It waits for the farthest rather than take the next best, so that members choose alike whatever their timing.
    fn spare_block(&mut self, chunk: ChunkId, distance: usize, pins: Pins<'_>) -> Option<Place> {
        let (pool, bytes) = (self.packing.chunks[chunk].pool(), self.packing.chunks[chunk].block_bytes);
        loop {
            if let Some(place) = self.pools.insert(pool, bytes) {
                return Some(place);
            }
            let victim = self.cache.victims(pool, &self.forecast).next()?;
            if self.forecast.distance(victim) <= distance || !self.evict(victim, pins) {
                return None;
            }
        }
    }

    fn want(&mut self, chunk: ChunkId, pool: Pool, place: Place) -> Result<(), Error> {
        self.cache.blocks.insert(chunk, Block { pool, place, state: State::Wanted });
        if self.pending_step().is_some() {
            self.commits.outdated.push(chunk);
            return Ok(());
        }
        self.ask_for(chunk)
    }

    pub(super) fn ask_for(&mut self, chunk: ChunkId) -> Result<(), Error> {
        self.submit(Kind::Want { chunk, members: [self.member].into_iter().collect(), urgent: false })
    }

    /// Stops waiting for other members to want `chunk`, unless the group is in step.
    fn urge(&mut self, chunk: ChunkId) -> Result<(), Error> {
        match self.cache.blocks.get_mut(&chunk) {
            Some(block) if block.state == State::Wanted && !self.in_step => {
                block.state = State::Urged;
                self.submit(Kind::Want { chunk, members: IdSet::default(), urgent: true })
            }
            _ => Ok(()),
        }
    }

    fn evict(&mut self, chunk: ChunkId, pins: Pins<'_>) -> bool {
        let evicted = self.drop_block(chunk, pins);
        self.stats.evictions += u64::from(evicted);
        evicted
    }

    /// Frees the block of `chunk`, if it is ready and no operator is using it.
    fn drop_block(&mut self, chunk: ChunkId, pins: Pins<'_>) -> bool {
        let idle = self.cache.state(chunk) == Some(State::Ready) && pins.revoke(chunk);
        if idle && let Some(block) = self.cache.blocks.remove(&chunk) {
            self.pools.erase(block.pool, block.place);
        }
        idle
    }

    /// Forgets the gathered copy of a chunk whose weights have changed.
    pub(super) fn outdate(&mut self, chunk: ChunkId, pins: Pins<'_>) -> Result<(), Error> {
        self.drop_block(chunk, pins);
        match self.cache.blocks.get(&chunk) {
            // Another thread of the trainer is reading it. As in plain PyTorch, it will see the weights change.
            Some(&Block { pool, place, state: State::Ready }) => {
                pins.hide(chunk);
                self.want(chunk, pool, place)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn gather(&mut self, chunk: ChunkId, receivers: &IdSet) -> Result<(), Error> {
        let dtype = self.packing.chunks.get(chunk).ok_or(Error::BadMessage("a gather of no chunk"))?.dtype;
        let for_all = receivers.len() == self.group.len();
        self.in_step &= for_all;
        let place = match self.cache.blocks.get_mut(&chunk) {
            _ if !receivers.contains(self.member) => None,
            Some(block) if matches!(block.state, State::Wanted | State::Urged) => {
                block.state = State::Loading;
                *(if for_all {
                    &mut self.stats.collective_gathers
                } else {
                    &mut self.stats.partial_gathers
                }) += 1;
                Some(block.place)
            }
            _ => return Err(Error::BadMessage("a gather that was not asked for")),
        };
        let own = self.kept(chunk, Field::Working, &self.own_part(chunk));
        if let Some(place) = place.filter(|_| for_all && self.has_nccl()) {
            own.into_iter().for_each(|own| self.copy(Region::at(place, dtype, self.own_part(chunk)), own));
            self.run(self.collective(Pattern::Gather, chunk, place, dtype), Then::Publish(chunk));
            return Ok(());
        }
        let mut exchange = Exchange::default();
        for (to, from) in turns(self.member, self.group.len()) {
            if let Some(own) = own.clone().filter(|_| receivers.contains(to)) {
                exchange.send(self.group[to], own);
            }
            if let Some(place) = place {
                exchange.receive(
                    self.group[from],
                    dtype,
                    Region::at(place, dtype, self.packing.part(chunk, from)),
                    0.0,
                );
            }
        }
        self.run(Work::Exchange(exchange), place.map_or(Then::Nothing, |_| Then::Publish(chunk)));
        Ok(())
    }

    pub(super) fn publish(&mut self, chunk: ChunkId, pins: Pins<'_>) {
        if let Some(block) = self.cache.blocks.get_mut(&chunk) {
            block.state = State::Ready;
            pins.publish(chunk, block.place);
        }
    }
}
