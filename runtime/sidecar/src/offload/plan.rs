//! Cuts elementwise operations on the disk into loads that fit a slot. It does no IO.
//!
//! The unit is a *page* of [`PAGE_ELEMENTS`] elements. A *segment* is consecutive pages of one chunk or table, in
//! every field that is used. No page is in two segments, so loads can be read and written in any order.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;

use shardkeep_core::{Buffer, Dtype, Field, Region, Use};
use shardkeep_device::PAGE_ELEMENTS;

use super::disk::SECTOR_BYTES;
use super::pool::Load;
use super::ring::Run;

pub(super) const WIDEST_PAGE_BYTES: usize = page_bytes(Dtype::Fp32);

const _: () = assert!(page_bytes(Dtype::Bf16).is_multiple_of(SECTOR_BYTES));

/// The regions of one operation that rest on disk. They are the same elements of one chunk or table.
pub(crate) type Operands = Vec<(Region, Use)>;

#[derive(Debug)]
pub(super) struct Segment {
    elements: Range<usize>,
    arrays: Vec<Staging>,
    /// Operations, in order, and which of their own elements lie here.
    pub pieces: Vec<(usize, Range<usize>)>,
}

/// One field of a segment.
#[derive(Debug)]
struct Staging {
    buffer: Buffer,
    dtype: Dtype,
    /// Where it starts in the slot, in bytes.
    offset: usize,
    pages: Vec<Page>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Page {
    is_read: bool,
    is_written: bool,
}

/// The fields of a chunk or table that are used, and the pages.
#[derive(Default)]
struct Usage {
    fields: BTreeSet<(Dtype, Buffer)>,
    spans: Vec<Range<usize>>,
}

/// By chunk or table and first element; each with the number of its load.
type Segments = BTreeMap<(Buffer, usize), (usize, Segment)>;

pub(super) fn plan(
    operations: &[Operands],
    extents: &BTreeMap<Buffer, Range<u64>>,
    slot_bytes: usize,
) -> io::Result<Vec<Load<Vec<Segment>>>> {
    let mut segments = cut(usage(operations), slot_bytes);
    for (index, operands) in operations.iter().enumerate() {
        let Some((Region { buffer, range, .. }, _)) = operands.first() else { continue };
        let before_end = segments.range_mut((subject(*buffer), 0)..(subject(*buffer), range.end)).rev();
        for (_, (_, segment)) in before_end.take_while(|(_, (_, segment))| range.start < segment.elements.end)
        {
            segment.add(index, range, operands);
        }
    }
    let mut loads = Vec::new();
    for (load, segment) in segments.into_values() {
        loads.resize_with(load + 1, || Load { reads: Vec::new(), writes: Vec::new(), work: Vec::new() });
        let Load { reads, writes, work } = &mut loads[load];
        for array in &segment.arrays {
            let extent = extents.get(&array.buffer).cloned().unwrap_or_default();
            array.add_runs(reads, &extent, segment.elements.start, |page| page.is_read)?;
            array.add_runs(writes, &extent, segment.elements.start, |page| page.is_written)?;
        }
        work.push(segment);
    }
    Ok(loads)
}

const fn page_bytes(dtype: Dtype) -> usize {
    PAGE_ELEMENTS * dtype.bytes()
}

/// Whether they are the same elements of one chunk or table, as the operands of an operation must be.
pub(crate) fn are_aligned(one: &Region, other: &Region) -> bool {
    subject(one.buffer) == subject(other.buffer) && one.range == other.range
}

/// One name for all fields of a chunk.
fn subject(buffer: Buffer) -> Buffer {
    match buffer {
        Buffer::State(chunk, _, member) => Buffer::State(chunk, Field::Working, member),
        other => other,
    }
}

fn pages_of(elements: &Range<usize>) -> Range<usize> {
    elements.start / PAGE_ELEMENTS..elements.end.div_ceil(PAGE_ELEMENTS)
}

fn usage(operations: &[Operands]) -> BTreeMap<Buffer, Usage> {
    let mut usage = BTreeMap::<_, Usage>::new();
    for (region, _) in operations.iter().flatten().filter(|(region, _)| !region.range.is_empty()) {
        let Usage { fields, spans } = usage.entry(subject(region.buffer)).or_default();
        fields.insert((region.dtype, region.buffer));
        spans.push(pages_of(&region.range));
    }
    for Usage { spans, .. } in usage.values_mut() {
        spans.sort_unstable_by_key(|span| span.start);
        spans.dedup_by(|next, span| {
            let touches = next.start <= span.end;
            span.end = if touches { span.end.max(next.end) } else { span.end };
            touches
        });
    }
    usage
}

/// Fills one slot after another. Every array starts on a page of its own type, as it does on disk.
fn cut(usage: BTreeMap<Buffer, Usage>, slot_bytes: usize) -> Segments {
    let (mut segments, mut load, mut filled) = (Segments::new(), 0, 0usize);
    for (subject, Usage { fields, spans }) in usage {
        // Fp32 sorts first, so no field after the first needs padding.
        let alignment = fields.first().map_or(1, |&(dtype, _)| page_bytes(dtype));
        let bytes_per_page: usize = fields.iter().map(|&(dtype, _)| page_bytes(dtype)).sum();
        for mut span in spans {
            while !span.is_empty() {
                filled = filled.next_multiple_of(alignment);
                if filled + bytes_per_page > slot_bytes && filled > 0 {
                    (load, filled) = (load + 1, 0);
                }
                let pages = ((slot_bytes - filled) / bytes_per_page).clamp(1, span.len());
                let arrays = fields.iter().map(|&(dtype, buffer)| {
                    let offset = filled;
                    filled += pages * page_bytes(dtype);
                    Staging { buffer, dtype, offset, pages: vec![Page::default(); pages] }
                });
                let elements = span.start * PAGE_ELEMENTS..(span.start + pages) * PAGE_ELEMENTS;
                let segment = Segment { elements, arrays: arrays.collect(), pieces: Vec::new() };
                segments.insert((subject, segment.elements.start), (load, segment));
                span.start += pages;
            }
        }
    }
    segments
}

impl Segment {
    /// Where an element of `buffer` is in the slot, counted in its own type.
    pub fn staged(&self, buffer: Buffer, element: usize) -> Option<usize> {
        let array = self.arrays.iter().find(|array| array.buffer == buffer)?;
        Some(array.offset / array.dtype.bytes() + element - self.elements.start)
    }

    fn add(&mut self, operation: usize, range: &Range<usize>, operands: &Operands) {
        let shared = range.start.max(self.elements.start)..range.end.min(self.elements.end);
        if shared.is_empty() {
            return;
        }
        self.pieces.push((operation, shared.start - range.start..shared.end - range.start));
        let here = shared.start - self.elements.start..shared.end - self.elements.start;
        let whole_pages = here.start.div_ceil(PAGE_ELEMENTS)..here.end / PAGE_ELEMENTS;
        for (region, how) in operands {
            for array in self.arrays.iter_mut().filter(|array| array.buffer == region.buffer) {
                for index in pages_of(&here) {
                    let (page, is_replaced) =
                        (&mut array.pages[index], *how == Use::Overwrite && whole_pages.contains(&index));
                    page.is_read |= !page.is_written && !is_replaced;
                    page.is_written |= *how != Use::Read;
                }
            }
        }
    }
}

impl Staging {
    /// Adds the pages that are `wanted`. `start` is the segment's first element.
    fn add_runs(
        &self,
        runs: &mut Vec<Run>,
        extent: &Range<u64>,
        start: usize,
        wanted: fn(&Page) -> bool,
    ) -> io::Result<()> {
        let mut bytes = 0..0;
        for pages in self.pages.chunk_by(|a, b| wanted(a) == wanted(b)) {
            bytes = bytes.end..bytes.end + pages.len() * page_bytes(self.dtype);
            if wanted(&pages[0]) {
                let in_file = extent.start + (start * self.dtype.bytes() + bytes.start) as u64;
                if in_file + bytes.len() as u64 > extent.end {
                    return Err(io::Error::other(format!("{:?} is used past its end", self.buffer)));
                }
                runs.push(Run { in_file, in_buffer: self.offset + bytes.start..self.offset + bytes.end });
            }
        }
        Ok(())
    }
}
