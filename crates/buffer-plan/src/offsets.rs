//! Packs the temporary buffers into one block, reusing the memory of those that are no longer needed.

use std::collections::{BTreeMap, BTreeSet};

use crate::assign::{BufferId, Buffers};
use crate::{Dataflow, Home, Location, Placement, PlanError, Region, Reuse, SMALL_VALUE_BYTES, StepKind, ValueId};

/// A cache line, and the widest vector.
const ALIGNMENT_BYTES: usize = 64;
const SMALL_ALIGNMENT_BYTES: usize = 16;

pub(crate) fn place<T>(
    dataflow: &Dataflow,
    main: &Region<T>,
    buffers: &Buffers,
    reuse: Reuse,
) -> Result<Placement, PlanError> {
    let mut timeline = Timeline { dataflow, buffers, now: 0, spans: vec![None; buffers.homes.len()] };
    timeline.touch(dataflow.inputs.iter().map(|input| input.0));
    timeline.region(main);
    let spans = timeline.spans.iter().enumerate().filter(|(buffer, _)| buffers.homes[*buffer] == Home::Temp);
    let (small, mut large): (Vec<_>, Vec<_>) = spans
        .filter_map(|(buffer, span)| Some((buffer, (*span)?)))
        .partition(|(_, span)| span.size_bytes <= SMALL_VALUE_BYTES);
    // Below this bound none of the sums that follow can overflow.
    let total = large.iter().try_fold(0usize, |total, (_, span)| total.checked_add(span.size_bytes));
    total.filter(|&total| total < isize::MAX as usize / 2).ok_or(PlanError::TooLarge)?;

    let (mut offsets, mut heap) = (vec![0; buffers.homes.len()], Heap::default());
    for (buffer, span) in small {
        offsets[buffer] = heap.allocate(span.size_bytes.next_multiple_of(SMALL_ALIGNMENT_BYTES));
    }
    heap.end = heap.end.next_multiple_of(ALIGNMENT_BYTES);
    large.sort_by_key(|(_, span)| (span.first, usize::MAX - span.size_bytes));
    let mut live: BTreeSet<(usize, BufferId, usize)> = BTreeSet::new();
    for (buffer, span) in large {
        while let Some(&(_, dead, size_bytes)) =
            live.first().filter(|oldest| oldest.0 < span.first && reuse == Reuse::Memory)
        {
            live.pop_first();
            heap.free(offsets[dead], size_bytes);
        }
        let size_bytes = span.size_bytes.next_multiple_of(ALIGNMENT_BYTES);
        offsets[buffer] = heap.allocate(size_bytes);
        live.insert((span.last, buffer, size_bytes));
    }
    let location = |(&buffer, &size_bytes): (&BufferId, &usize)| match buffers.homes.get(buffer) {
        Some(&home) => Location { home, offset_bytes: offsets[buffer], size_bytes },
        // No step touches this value.
        None => Location { home: Home::Temp, offset_bytes: 0, size_bytes: 0 },
    };
    Ok(Placement {
        buffer_numbers: buffers.of_value.clone(),
        locations: buffers.of_value.iter().zip(&dataflow.sizes_bytes).map(location).collect(),
        buffers: timeline.spans.iter().flatten().map(|span| (span.value, [span.first, span.last])).collect(),
        temp_bytes: heap.end,
    })
}

/// The times between which a buffer is needed, inclusive.
#[derive(Clone, Copy)]
struct Span {
    /// The first that a temporary buffer holds, and the last of any other.
    value: ValueId,
    first: usize,
    last: usize,
    size_bytes: usize,
}

struct Timeline<'p> {
    dataflow: &'p Dataflow,
    buffers: &'p Buffers,
    now: usize,
    spans: Vec<Option<Span>>,
}

impl Timeline<'_> {
    fn touch(&mut self, values: impl Iterator<Item = ValueId>) {
        for value in values {
            let buffer = self.buffers.of_value[value.index()];
            let new = Span { value, first: self.now, last: self.now, size_bytes: self.dataflow.size_bytes(value) };
            let span = self.spans[buffer].get_or_insert(new);
            span.last = self.now;
            if self.buffers.homes[buffer] != Home::Temp {
                span.value = value;
            }
        }
    }

    fn region<T>(&mut self, region: &Region<T>) {
        for step in &region.steps {
            self.now += 1;
            self.touch(step.uses().chain(step.written()));
            step.regions().into_iter().for_each(|inner| self.region(inner));
            // Each iteration needs what the first one did.
            if let StepKind::Loop { .. } = step.kind {
                self.touch(step.uses());
            }
        }
        self.now += 1;
        self.touch(region.results.iter().copied());
    }
}

/// A best-fit allocator.
#[derive(Default)]
struct Heap {
    end: usize,
    gap_at: BTreeMap<usize, usize>,
    gaps_by_size: BTreeSet<(usize, usize)>,
}

impl Heap {
    fn take_gap(&mut self, offset: usize) -> usize {
        let size = self.gap_at.remove(&offset).unwrap_or(0);
        self.gaps_by_size.remove(&(size, offset));
        size
    }

    fn take_gap_ending_at(&mut self, end: usize) -> usize {
        let before = self.gap_at.range(..end).next_back().filter(|(offset, size)| *offset + *size == end);
        before.map(|(&offset, _)| offset).map_or(0, |offset| self.take_gap(offset))
    }

    fn allocate(&mut self, size: usize) -> usize {
        if let Some(&(gap, offset)) = self.gaps_by_size.range((size, 0)..).next() {
            self.take_gap(offset);
            self.free(offset + size, gap - size);
            return offset;
        }
        let offset = self.end - self.take_gap_ending_at(self.end);
        self.end = offset + size;
        offset
    }

    fn free(&mut self, offset: usize, size: usize) {
        if size > 0 {
            let (before, after) = (self.take_gap_ending_at(offset), self.take_gap(offset + size));
            self.gap_at.insert(offset - before, before + size + after);
            self.gaps_by_size.insert((before + size + after, offset - before));
        }
    }
}
