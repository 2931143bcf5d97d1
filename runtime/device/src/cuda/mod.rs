//! An NVIDIA GPU as a device. Kernels run on it if all their arrays are there, and otherwise on the host.

mod arenas;
mod copies;
mod driver;
mod kernels;
mod memory;
mod norms;
mod pages;
mod staging;
mod stream;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use driver::{Context, Uuid, find, uuid};
pub use memory::{Export, Importer, Memory, Vram};
pub use pages::Addresses;
use shardkeep_core::{IoPool, Update, Use};
pub use stream::{Event, Stream, StreamHandle};

use self::arenas::Arenas;
use self::kernels::Kernels;
use self::norms::Norms;
use self::staging::Staging;
use crate::cpu::{self, Cpu};
use crate::{Array, Device, Download, Rights};

/// One GPU, and one stream on it.
#[derive(Clone, Debug)]
pub struct Cuda {
    cpu: Cpu,
    stream: Arc<Stream>,
    kernels: Arc<Kernels>,
    staging: Arc<Mutex<Staging>>,
    norms: Arc<Mutex<Norms>>,
    arenas: Arc<Mutex<Arenas>>,
}

impl Cuda {
    /// The GPU with this number among the visible ones.
    pub fn open(ordinal: usize, pool: IoPool) -> io::Result<Self> {
        let stream = Arc::new(Stream::new(Context::open(ordinal)?)?);
        let (kernels, staging) = (Kernels::load(stream.clone())?, Staging::new(stream.clone(), pool)?);
        Ok(Self {
            cpu: Cpu::default(),
            norms: Arc::new(Mutex::new(Norms::new(stream.clone())?)),
            arenas: Arc::default(),
            stream,
            kernels: Arc::new(kernels),
            staging: Arc::new(Mutex::new(staging)),
        })
    }

    /// Its context.
    pub fn context(&self) -> Context {
        self.stream.context
    }

    /// The stream on which its calls take effect.
    pub fn stream(&self) -> StreamHandle {
        self.stream.handle()
    }

    /// Whether every call so far has taken effect. It does not wait.
    pub fn is_done(&self) -> io::Result<bool> {
        self.stream.is_done()
    }

    fn run_on_host(
        &self,
        operands: &[(&Array<Memory>, Use)],
        compute: impl FnMut(&[Array<cpu::Memory>]) -> io::Result<()>,
    ) -> io::Result<()> {
        lock(&self.staging).run(operands, compute)
    }
}

impl Device for Cuda {
    type Memory = Memory;

    fn allocate(&self, bytes: usize) -> io::Result<Memory> {
        Vram::private(&self.stream, bytes).map(Memory::Gpu)
    }

    fn share(&self, bytes: usize) -> io::Result<(Memory, OwnedFd)> {
        let vram = Vram::shared(&self.stream, bytes)?;
        let (fd, _) = vram.export()?;
        Ok((Memory::Gpu(vram), fd))
    }

    fn allocate_mappable(&self, bytes: usize, rights: Rights) -> io::Result<Memory> {
        let part = lock(&self.arenas).take(self.context(), bytes, rights)?;
        Vram::in_arena(&self.stream, part, bytes).map(Memory::Gpu)
    }

    fn adopt(&self, host: Arc<cpu::Memory>) -> Arc<Memory> {
        Arc::new(Memory::Host(host))
    }

    fn on_host(&self, array: &Array<Memory>) -> Option<Array<cpu::Memory>> {
        array.on_host()
    }

    fn download(&self, sources: &[Array<Memory>], buffer: Arc<cpu::Memory>) -> io::Result<Download> {
        self.context().page_lock(&buffer)?;
        let (mut download, targets) = Download::lay_out(buffer, sources);
        let arrival = download.arrival.insert(Event::blocking(self.context())?);
        let queued =
            targets.iter().zip(sources).try_for_each(|(to, from)| copies::download(&self.stream, to, from));
        // Also after an error, so that the buffer is kept for the copies before it.
        arrival.record(self.stream())?;
        queued.map(|()| download)
    }

    fn finish(&self) -> io::Result<()> {
        self.stream.finish()
    }

    fn combine(&self, target: &Array<Memory>, source: &Array<Memory>, keep: f32) -> io::Result<()> {
        let is_copy = keep == 0.0 && target.dtype == source.dtype;
        match (target.on_host(), source.on_host()) {
            (None, None) if is_copy => return copies::within(&self.stream, target, source),
            (None, None) => return self.kernels.combine(target, source, keep),
            (Some(host), None) if is_copy && host.memory.page_lock.get().is_some() => {
                return copies::download(&self.stream, &host, source).and_then(|()| self.finish());
            }
            (None, Some(host)) if is_copy && host.memory.page_lock.get().is_some() => {
                return copies::upload(&self.stream, target, &host).and_then(|()| self.finish());
            }
            _ => {}
        }
        self.run_on_host(&[(target, Use::of_target(keep)), (source, Use::Read)], |arrays| {
            self.cpu.combine(&arrays[0], &arrays[1], keep)
        })
    }

    fn scale(&self, array: &Array<Memory>, factor: f32) -> io::Result<()> {
        array
            .on_host()
            .map_or_else(|| self.kernels.scale(array, factor), |array| self.cpu.scale(&array, factor))
    }

    fn squared_norm(&self, array: &Array<Memory>, so_far: f64) -> io::Result<f64> {
        match array.on_host() {
            Some(array) => self.cpu.squared_norm(&array, so_far),
            None => Ok(so_far + self.squared_norms(std::slice::from_ref(array))?.iter().sum::<f64>()),
        }
    }

    fn squared_norms(&self, arrays: &[Array<Memory>]) -> io::Result<Vec<f64>> {
        let mut sums = lock(&self.norms).measure(&self.kernels, arrays)?;
        for (array, sum) in arrays.iter().zip(&mut sums) {
            if let Some(array) = array.on_host() {
                *sum = self.cpu.squared_norm(&array, 0.0)?;
            }
        }
        Ok(sums)
    }

    fn update(&self, update: &Update<Array<Memory>>) -> io::Result<()> {
        let operands = update.operands();
        if operands.iter().all(|(array, _)| array.vram().is_some()) {
            return self.kernels.update(update);
        }
        self.run_on_host(&operands, |arrays| {
            let mut arrays = arrays.iter().cloned();
            self.cpu.update(&update.try_map(|_| arrays.next().ok_or(io::ErrorKind::InvalidInput))?)
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
