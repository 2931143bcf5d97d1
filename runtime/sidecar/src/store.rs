//! A rank's buffers, in memory or on disk, and the kernels that run on them wherever they are.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use shardkeep_core::{Buffer, Combine, Dtype, INDEX_BYTES, Region, Rows, Update, Use, Work};
use shardkeep_device::{Array, Device, Download, cpu};

use crate::offload::{self, Offloaded, Operands};

/// Host memory through which bytes pass, as to and from a checkpoint. No manager has so many slabs.
const TRANSIT: Buffer = Buffer::Slab(usize::MAX);
const TRANSIT_ELEMENTS: usize = 1 << 20;

/// A kernel that treats each element alone, and so can run piece by piece.
pub(crate) enum Operation {
    Combine(Combine),
    Scale(Region, f32),
    Measure(Region),
    Update(Update),
}

pub(crate) struct Store<D: Device> {
    device: D,
    memory: BTreeMap<Buffer, Arc<D::Memory>>,
    offloaded: Option<Offloaded<D>>,
}

impl<D: Device> Store<D> {
    pub fn new(device: D, offloaded: Option<Offloaded<D>>) -> Self {
        Self { device, memory: BTreeMap::new(), offloaded }
    }

    pub fn adopt(&mut self, buffer: Buffer, memory: Arc<D::Memory>) {
        self.memory.insert(buffer, memory);
    }

    pub fn allocate_on_disk(&mut self, buffer: Buffer, bytes: usize) -> io::Result<()> {
        self.offloaded.as_mut().ok_or_else(|| io::Error::other("there is no disk"))?.allocate(buffer, bytes)
    }

    pub fn free(&mut self, buffer: Buffer) {
        self.memory.remove(&buffer);
        self.offloaded.iter_mut().for_each(|offloaded| offloaded.free(buffer));
    }

    pub fn in_memory(&self) -> &BTreeMap<Buffer, Arc<D::Memory>> {
        &self.memory
    }

    pub fn buffers(&self) -> BTreeSet<Buffer> {
        self.memory.keys().copied().chain(self.offloaded.iter().flat_map(Offloaded::buffers)).collect()
    }

    /// Does work that needs nothing but this rank's buffers, and returns what it measured.
    pub fn run(&mut self, work: Work) -> io::Result<Vec<f64>> {
        match work {
            Work::Measure(regions) => return self.measure(regions),
            Work::Take(rows) => self.take(&rows)?,
            Work::Put(rows) => self.put(&rows)?,
            Work::Combine(combines) => self.combine(combines)?,
            Work::Update(updates) => _ = self.apply(updates.into_iter().map(Operation::Update))?,
            Work::Scale(regions) => {
                self.apply(regions.into_iter().map(|(region, factor)| Operation::Scale(region, factor)))?;
            }
            Work::Exchange(_) | Work::Launch(_) | Work::Load(_) => {
                return Err(io::Error::other("the work is not local"));
            }
        }
        Ok(Vec::new())
    }

    /// The bytes of a region, wherever it is.
    pub fn read(&mut self, region: &Region) -> io::Result<Vec<u8>> {
        if let Ok(array) = self.resolve_on_host(region) {
            return Ok(array.read()?.to_vec());
        }
        let transit = self.transit(region.dtype, region.range.len())?;
        self.run(Work::Combine(vec![Combine {
            target: transit.clone(),
            source: region.clone(),
            keep: 0.0,
        }]))?;
        Ok(self.resolve_on_host(&transit)?.read()?.to_vec())
    }

    pub fn is_on_gpu(&self, region: &Region) -> bool {
        self.resolve(region).is_ok_and(|array| self.device.on_host(&array).is_none())
    }

    /// Something with which any thread can start copying regions of the GPU into a buffer.
    pub fn downloader(
        &self,
        regions: &[Region],
    ) -> io::Result<impl FnOnce(Arc<cpu::Memory>) -> io::Result<Download> + Send + use<D>> {
        let sources = regions.iter().map(|region| self.resolve(region)).collect::<io::Result<Vec<_>>>()?;
        let device = self.device.clone();
        Ok(move |buffer| device.download(&sources, buffer))
    }

    /// Sets a region from as many elements of any type.
    pub fn write(&mut self, region: &Region, dtype: Dtype, bytes: &[u8]) -> io::Result<()> {
        let transit = self.transit(dtype, region.range.len())?;
        self.resolve_on_host(&transit)?.write()?.copy_from_slice(bytes);
        self.run(Work::Combine(vec![Combine { target: region.clone(), source: transit, keep: 0.0 }]))
            .map(drop)
    }

    fn transit(&mut self, dtype: Dtype, elements: usize) -> io::Result<Region> {
        let region = Region { buffer: TRANSIT, dtype, range: 0..elements };
        if !self.resolve_on_host(&region).is_ok_and(|array| array.read().is_ok()) {
            self.adopt(TRANSIT, self.device.adopt(Arc::new(cpu::Memory::private(region.bytes().len())?)));
        }
        Ok(region)
    }

    /// A region that is in memory.
    pub fn resolve(&self, Region { buffer, dtype, range }: &Region) -> io::Result<Array<D::Memory>> {
        let memory = self
            .memory
            .get(buffer)
            .ok_or_else(|| io::Error::other(format!("{buffer:?} is not in memory")))?;
        Ok(Array { memory: memory.clone(), dtype: *dtype, range: range.clone() })
    }

    pub fn resolve_on_host(&self, region: &Region) -> io::Result<Array<cpu::Memory>> {
        let elsewhere = || io::Error::other(format!("{:?} is not on the host", region.buffer));
        self.device.on_host(&self.resolve(region)?).ok_or_else(elsewhere)
    }

    /// Returns what each has measured, once all have taken effect. One that touches the disk must not share a target with one that does not.
    pub fn apply(&self, operations: impl IntoIterator<Item = Operation>) -> io::Result<Vec<f64>> {
        let operations: Vec<_> = operations.into_iter().collect();
        let (mut measured, mut on_disk) = (vec![0.0; operations.len()], Vec::new());
        for (operation, measured) in operations.iter().zip(&mut measured) {
            let operands = operation.operands().into_iter().filter(|(region, _)| self.is_on_disk(region));
            let operands: Operands = operands.map(|(region, how)| (region.clone(), how)).collect();
            if operands.is_empty() {
                operation.run(&self.device, measured, |region| self.resolve(region))?;
            }
            on_disk.push(operands);
        }
        if let Some(offloaded) = &self.offloaded {
            offloaded.stream(&on_disk, |index, piece, staged| {
                operations[index].run(&self.device, &mut measured[index], |region| match staged(region) {
                    Some(array) => Ok(array),
                    None => Ok(self.resolve(region)?.slice(piece.clone())),
                })
            })?;
        }
        self.device.finish()?;
        Ok(measured)
    }

    /// The disk streams the same elements of one chunk together. Any other two of its regions meet in memory.
    fn combine(&mut self, combines: Vec<Combine>) -> io::Result<()> {
        let (apart, together): (Vec<_>, Vec<_>) =
            combines.into_iter().partition(|Combine { target, source, .. }| {
                self.is_on_disk(target) && self.is_on_disk(source) && !offload::are_aligned(target, source)
            });
        self.apply(together.into_iter().map(Operation::Combine))?;
        for Combine { target, source, keep } in apart {
            for start in (0..source.range.len()).step_by(TRANSIT_ELEMENTS) {
                let piece = start..source.range.len().min(start + TRANSIT_ELEMENTS);
                let transit = self.transit(source.dtype, piece.len())?;
                let read =
                    Combine { target: transit.clone(), source: source.slice(piece.clone()), keep: 0.0 };
                self.apply([Operation::Combine(read)])?;
                self.apply([Operation::Combine(Combine {
                    target: target.slice(piece),
                    source: transit,
                    keep,
                })])?;
            }
        }
        Ok(())
    }

    fn measure(&self, regions: Vec<Region>) -> io::Result<Vec<f64>> {
        if regions.iter().any(|region| self.is_on_disk(region)) {
            return self.apply(regions.into_iter().map(Operation::Measure));
        }
        self.device.squared_norms(
            &regions.iter().map(|region| self.resolve(region)).collect::<io::Result<Vec<_>>>()?,
        )
    }

    fn take(&self, rows: &Rows) -> io::Result<()> {
        match self.is_on_disk(&rows.table) {
            true => self.copy_each(rows, |row, value| Combine { target: value, source: row, keep: 0.0 }),
            false => cpu::take(&self.resolve_rows(rows)?),
        }
    }

    fn put(&self, rows: &Rows) -> io::Result<()> {
        match self.is_on_disk(&rows.table) {
            true => self.copy_each(rows, |row, value| Combine { target: row, source: value, keep: 0.0 }),
            false => cpu::put(&self.resolve_rows(rows)?),
        }
    }

    fn is_on_disk(&self, region: &Region) -> bool {
        self.offloaded.as_ref().is_some_and(|offloaded| offloaded.holds(region.buffer))
    }

    fn resolve_rows(
        &self,
        Rows { table, row_len, index, values }: &Rows,
    ) -> io::Result<Rows<Array<cpu::Memory>>> {
        let (table, index, values) =
            (self.resolve_on_host(table)?, self.resolve_on_host(index)?, self.resolve_on_host(values)?);
        Ok(Rows { table, row_len: *row_len, index, values })
    }

    fn copy_each(&self, rows: &Rows, copy: fn(Region, Region) -> Combine) -> io::Result<()> {
        let row_of = |region: &Region, row: usize| {
            let start = region.range.start + row * rows.row_len;
            (row < region.range.len() / rows.row_len)
                .then(|| Region { range: start..start + rows.row_len, ..*region })
        };
        let index = self.resolve_on_host(&rows.index)?.read()?.to_vec();
        let copies = index.as_chunks::<INDEX_BYTES>().0.iter().enumerate().map(|(at, row)| {
            let row =
                usize::try_from(u64::from_ne_bytes(*row)).ok().filter(|&row| row < rows.table.range.len())?;
            Some(Operation::Combine(copy(row_of(&rows.table, row)?, row_of(&rows.values, at)?)))
        });
        let copies: Option<Vec<_>> = copies.collect();
        self.apply(copies.ok_or_else(|| io::Error::other("a row is out of its table's range"))?).map(drop)
    }
}

impl Operation {
    /// Those that are read come first.
    fn operands(&self) -> Vec<(&Region, Use)> {
        match self {
            Self::Combine(combine) => combine.operands().into(),
            Self::Scale(region, factor) => vec![(region, Use::of_target(*factor))],
            Self::Measure(region) => vec![(region, Use::Read)],
            Self::Update(update) => update.operands(),
        }
    }

    fn run<D: Device>(
        &self,
        device: &D,
        measured: &mut f64,
        resolve: impl Fn(&Region) -> io::Result<Array<D::Memory>>,
    ) -> io::Result<()> {
        match self {
            Self::Combine(Combine { target, source, keep }) => {
                device.combine(&resolve(target)?, &resolve(source)?, *keep)
            }
            Self::Scale(region, factor) => device.scale(&resolve(region)?, *factor),
            Self::Measure(region) => {
                device.squared_norm(&resolve(region)?, *measured).map(|sum| *measured = sum)
            }
            Self::Update(update) => device.update(&update.try_map(resolve)?),
        }
    }
}
