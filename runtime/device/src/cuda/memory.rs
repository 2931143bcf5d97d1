//! The GPU's memory, and how a trainer comes to map it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use super::arenas::Part;
use super::driver::{Context, call};
use super::pages::Pages;
use super::stream::Stream;
use crate::{Array, Rights, cpu};

/// An allocation that a GPU's rank works on.
#[derive(Debug)]
pub enum Memory {
    /// It is on the GPU.
    Gpu(Vram),
    /// It is on the host.
    Host(Arc<cpu::Memory>),
}

/// Memory of a GPU, which the host cannot touch.
#[derive(Debug)]
pub struct Vram {
    address: u64,
    bytes: usize,
    /// The stream whose work may use it, and must end before it goes.
    user: Option<Arc<Stream>>,
    origin: Origin,
}

#[derive(Debug)]
enum Origin {
    Private(Context),
    Shared(Pages),
    Arena(Part),
    Imported { _pages: Arc<Pages>, rights: Rights },
}

/// What goes with a descriptor: where in its pages a buffer is, and what a trainer may do with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    id: u64,
    mapped_bytes: usize,
    offset: usize,
    bytes: usize,
    rights: Rights,
}

/// Maps what one sidecar exports. Buffers with the same pages and rights share a mapping.
#[derive(Debug)]
pub struct Importer {
    context: Context,
    mapped: BTreeMap<(u64, bool), Weak<Pages>>,
}

impl Importer {
    /// For the kernels of `context`.
    pub fn new(context: Context) -> Self {
        Self { context, mapped: BTreeMap::new() }
    }

    /// No work may be using the buffer when it is dropped.
    pub fn open(&mut self, fd: OwnedFd, export: Export) -> io::Result<Vram> {
        let Export { id, mapped_bytes, offset, bytes, rights } = export;
        let known = self.mapped.entry((id, rights == Rights::Write)).or_default();
        let pages = match known.upgrade() {
            Some(pages) => pages,
            None => Arc::new(Pages::open(self.context, &fd, mapped_bytes, rights)?),
        };
        *known = Arc::downgrade(&pages);
        if offset.checked_add(bytes).is_none_or(|end| end > pages.bytes) {
            return Err(io::Error::other(format!("{export:?} is out of range")));
        }
        Ok(Vram {
            address: pages.address + offset as u64,
            bytes,
            user: None,
            origin: Origin::Imported { _pages: pages, rights },
        })
    }
}

impl Vram {
    pub(super) fn private(stream: &Arc<Stream>, bytes: usize) -> io::Result<Self> {
        let (context, mut address) = (stream.context, 0);
        // SAFETY: it writes to a local.
        unsafe { call!(context, cuMemAlloc_v2(&mut address, bytes.max(1))) }?;
        Self::cleared(stream, address, bytes, Origin::Private(context))
    }

    pub(super) fn shared(stream: &Arc<Stream>, bytes: usize) -> io::Result<Self> {
        let pages = Pages::new(stream.context, bytes)?;
        Ok(Self { address: pages.address, bytes, user: Some(stream.clone()), origin: Origin::Shared(pages) })
    }

    pub(super) fn in_arena(stream: &Arc<Stream>, part: Part, bytes: usize) -> io::Result<Self> {
        Self::cleared(stream, part.arena.pages.address + part.offset as u64, bytes, Origin::Arena(part))
    }

    fn cleared(stream: &Arc<Stream>, address: u64, bytes: usize, origin: Origin) -> io::Result<Self> {
        let memory = Self { address, bytes, user: Some(stream.clone()), origin };
        // SAFETY: it stays allocated until the stream has finished.
        unsafe { call!(stream.context, cuMemsetD8Async(address, 0, bytes, stream.handle().raw())) }?;
        Ok(memory)
    }

    /// Maps the whole of what a sidecar [shares](crate::Device::share). No work may be using it when it is dropped.
    pub fn open(context: Context, fd: OwnedFd, bytes: usize) -> io::Result<Self> {
        Importer::new(context)
            .open(fd, Export { id: 0, mapped_bytes: bytes, offset: 0, bytes, rights: Rights::Write })
    }

    /// What an [`Importer`] needs. This waits for its stream, of which the trainer's streams know nothing.
    pub fn export(&self) -> io::Result<(OwnedFd, Export)> {
        let (pages, offset, rights) = match &self.origin {
            Origin::Shared(pages) => (pages, 0, Rights::Write),
            Origin::Arena(part) => (&part.arena.pages, part.offset, part.arena.rights),
            Origin::Private(_) | Origin::Imported { .. } => {
                return Err(io::Error::other("this memory cannot be shared"));
            }
        };
        self.user.iter().try_for_each(|stream| stream.finish())?;
        Ok((
            pages.export()?,
            Export { id: pages.id, mapped_bytes: pages.bytes, offset, bytes: self.bytes, rights },
        ))
    }

    /// Its addresses, in this process.
    pub fn addresses(&self) -> Range<usize> {
        self.address as usize..self.address as usize + self.bytes
    }

    /// The address of `bytes` within it.
    pub fn address_of(&self, bytes: Range<usize>) -> io::Result<u64> {
        match bytes.start <= bytes.end && bytes.end <= self.bytes {
            true => Ok(self.address + bytes.start as u64),
            false => Err(io::Error::other(format!("bytes {bytes:?} of {} are out of range", self.bytes))),
        }
    }
}

impl Drop for Vram {
    fn drop(&mut self) {
        self.user.iter().for_each(|stream| _ = stream.finish());
        if let Origin::Private(context) = self.origin {
            // SAFETY: no work uses it any more.
            _ = unsafe { call!(context, cuMemFree_v2(self.address)) };
        }
    }
}

impl Array<Memory> {
    /// Its allocation, if that is on the GPU.
    pub fn vram(&self) -> Option<&Vram> {
        match &*self.memory {
            Memory::Gpu(vram) => Some(vram),
            Memory::Host(_) => None,
        }
    }

    /// Where it starts on the GPU, for work that needs these rights.
    pub fn address(&self, rights: Rights) -> io::Result<u64> {
        let vram = self.vram().ok_or_else(|| io::Error::other("a kernel was given memory of the host"))?;
        if let (Origin::Imported { rights: Rights::Read, .. }, Rights::Write) = (&vram.origin, rights) {
            return Err(io::Error::other("a kernel was given read-only memory to write to"));
        }
        vram.address_of(self.bytes())
    }

    pub(super) fn on_host(&self) -> Option<Array<cpu::Memory>> {
        match &*self.memory {
            Memory::Gpu(_) => None,
            Memory::Host(memory) => Some(self.within(memory.clone())),
        }
    }
}
