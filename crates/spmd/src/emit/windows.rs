//! Ops along whose divided dimension a device needs elements that its neighbours have.
//!
//! All of them come down to one *fetch*: device `i` needs a range that begins at `first + i * step`. Relative to its own
//! part, that range lies between the same two bounds for every device. So each device is sent the same slices of the
//! same neighbours, its *halos*, joins them to its part, and cuts its range out of that. For a window of 3 over parts of
//! 8, the bounds are -1 and 9: one element from either side.

use std::ops::Range;

use hlo_ir::{
    ArrayShape, CollectiveKind, ComputationId, Convolution, Dims, Direction, Op, PadDim, SliceDim, WindowDim,
};

use super::build::{Build, Id};
use super::ops::{Parts, Site};
use crate::Result;
use crate::grid::Axes;
use crate::rules::Role;

/// One dimension of an array, which is divided along `axes` or else whole on every device.
#[derive(Clone, Copy)]
struct Source<'a> {
    id: Id,
    dim: usize,
    size: usize,
    axes: &'a Axes,
    is_divided: bool,
}

struct Fetch {
    first: i64,
    step: usize,
    length: usize,
    /// The positions that matter. Those outside the array continue at its other end.
    wanted: Range<i64>,
    /// What any other position is to hold, if that matters too.
    fill: Option<Id>,
}

impl<'a> Source<'a> {
    fn of(site: &Site<'_>, operand: usize, dim: usize, axes: &'a Axes) -> Self {
        let is_divided = !site.splits[operand][dim].is_empty();
        Self { id: site.operands[operand], dim, size: site.whole(operand)[dim], axes, is_divided }
    }
}

impl Build<'_> {
    fn fetch(&mut self, source: Source<'_>, Fetch { first, step, length, wanted, fill }: Fetch) -> Result<Id> {
        let (Source { dim, axes, .. }, grid) = (source, self.grid);
        let start = |part: usize| first + (part * step) as i64;
        let needed = |part: usize| start(part).max(wanted.start)..(start(part) + length as i64).min(wanted.end);
        let parts = Vec::from_iter((0..grid.count(axes)).filter(|&part| !needed(part).is_empty()));
        let mut dims = self.dims(source.id)?;
        dims[dim] = length;
        let mut id = match parts.is_empty() {
            true => self.zeros(&ArrayShape::new(self.element_type(source.id)?, &dims))?,
            false => {
                let (joined, [origin, stride]) = self.with_halos(source, &parts, &needed)?;
                let offset = |part: usize| start(part) - origin - part as i64 * stride;
                let offsets = parts.iter().map(|&part| offset(part));
                let (least, most) = (offsets.clone().min().unwrap_or(0), offsets.max().unwrap_or(0));
                let margins =
                    [-least, most + length as i64 - self.dims(joined)?[dim] as i64].map(|margin| margin.max(0));
                let padded = self.extended(joined, dim, margins.map(|margin| margin as usize))?;
                let begin = self.table(|device| offset(grid.index(axes, device)).clamp(least, most) + margins[0])?;
                self.slice_from(padded, dim, begin, length)?
            }
        };
        if let Some(fill) =
            fill.filter(|_| start(0) < wanted.start || start(grid.count(axes) - 1) + length as i64 > wanted.end)
        {
            let begin = self.table(|device| start(grid.index(axes, device)))?;
            let positions = self.positions(&dims, dim, begin)?;
            let is_wanted = self.is_within(positions, wanted)?;
            id = self.masked(id, is_wanted, fill)?;
        }
        Ok(id)
    }

    /// Returns an array that has the range which each of `parts` needs. On the device of part `i`, it begins at the
    /// position `origin + i * stride`, and those two are returned too.
    fn with_halos(
        &mut self,
        source: Source<'_>,
        parts: &[usize],
        needed: &dyn Fn(usize) -> Range<i64>,
    ) -> Result<(Id, [i64; 2])> {
        let (Source { id, dim, axes, size, is_divided }, grid) = (source, self.grid);
        let (count, own) = (grid.count(axes) as i64, self.dims(id)?[dim] as i64);
        let relative = |part: usize| needed(part).start - part as i64 * own..needed(part).end - part as i64 * own;
        let low = parts.iter().map(|&part| relative(part).start).min().unwrap_or(0);
        let high = parts.iter().map(|&part| relative(part).end).max().unwrap_or(0);
        let wraps = parts.iter().any(|&part| needed(part).start < 0 || needed(part).end > size as i64);
        if !is_divided {
            return Ok((id, [0, 0]));
        } else if high - low > size as i64 && !wraps {
            return Ok((self.collective(CollectiveKind::AllGather, id, grid.groups(axes), Some(dim), None)?, [0, 0]));
        }
        let mut pieces = Vec::new();
        for distance in low.div_euclid(own)..=(high - 1).div_euclid(own) {
            let there = distance * own..(distance + 1) * own;
            let piece = self.slice(
                id,
                dim,
                (low.max(there.start) - there.start) as usize..(high.min(there.end) - there.start) as usize,
            )?;
            let pair = |target: usize| {
                let (part, range) = (grid.index(axes, target), relative(grid.index(axes, target)));
                let holder = grid.neighbour(target, axes, (part as i64 + distance).rem_euclid(count) as usize);
                (range.start.max(there.start) < range.end.min(there.end)).then(|| vec![holder, target])
            };
            let pairs = Vec::from_iter((0..grid.device_count()).filter_map(pair));
            let is_own = distance % count == 0 || pairs.is_empty();
            pieces.push(if is_own {
                piece
            } else {
                self.collective(CollectiveKind::Permute, piece, pairs, None, None)?
            });
        }
        Ok((
            if let [only] = pieces[..] { only } else { self.add(Op::Concatenate { dimension: dim }, &pieces)? },
            [low, own],
        ))
    }

    /// Fetches what `outputs` positions of a window need, where each device begins `step` further on in the dilated input.
    /// Changes the window's padding to suit the fetched array.
    fn fetch_window(
        &mut self,
        source: Source<'_>,
        window: &mut WindowDim,
        [outputs, step]: [usize; 2],
        fill: Id,
    ) -> Result<Id> {
        let dilation = window.base_dilation as i64;
        let span = ((outputs - 1) * window.stride + (window.size - 1) * window.window_dilation + 1) as i64;
        let first = -window.pad_low.div_euclid(dilation);
        window.pad_low = window.pad_low.rem_euclid(dilation);
        let length = (span - 1 - window.pad_low).div_euclid(dilation).max(0) + 1;
        window.pad_high = span - window.pad_low - ((length - 1) * dilation + 1);
        let wanted = 0..source.size as i64;
        self.fetch(
            source,
            Fetch { first, step: step / window.base_dilation, length: length as usize, wanted, fill: Some(fill) },
        )
    }

    /// Fetches for a window of `operand` whose positions are the result's dimension `output`.
    fn slide(
        &mut self,
        site: &mut Site<'_>,
        [operand, dim, output]: [usize; 3],
        window: &mut WindowDim,
        fill: Id,
    ) -> Result<()> {
        let (splits, outputs) = (site.splits, site.part()[output]);
        let axes = &splits[site.first_result()][output];
        if !axes.is_empty() && *window != WindowDim::of_size(1) {
            site.operands[operand] = self.fetch_window(
                Source::of(site, operand, dim, axes),
                window,
                [outputs, outputs * window.stride],
                fill,
            )?;
        }
        Ok(())
    }

    pub(super) fn pad(&mut self, mut site: Site<'_>, padding: &[PadDim]) -> Result<Parts> {
        let (fill, mut local) = (site.operands[1], Vec::new());
        for (dim, padding) in padding.iter().enumerate() {
            let mut window = padding.as_window();
            self.slide(&mut site, [0, dim, dim], &mut window, fill)?;
            local.push(PadDim { low: window.pad_low, high: window.pad_high, ..*padding });
        }
        self.unchanged(&site, Op::Pad(local))
    }

    pub(super) fn reduce_window(
        &mut self,
        mut site: Site<'_>,
        window: &[WindowDim],
        combiner: ComputationId,
    ) -> Result<Parts> {
        let (count, mut local) = (site.shapes.len(), window.to_vec());
        for (operand, dim) in (0..count).flat_map(|operand| (0..window.len()).map(move |dim| (operand, dim))) {
            let initial = site.operands[count + operand];
            local[dim] = window[dim];
            self.slide(&mut site, [operand, dim, dim], &mut local[dim], initial)?;
        }
        self.unchanged(&site, Op::ReduceWindow { window: local, combiner })
    }

    pub(super) fn convolution(&mut self, mut site: Site<'_>, whole: &Convolution) -> Result<Parts> {
        let (mut local, zero, splits) = (whole.clone(), self.zero(self.element_type(site.operands[0])?)?, site.splits);
        for (at, window) in local.window.iter_mut().enumerate() {
            let (input, output, of_taps) =
                (whole.input_spatial[at], whole.output_spatial[at], &splits[1][whole.kernel_spatial[at]]);
            self.slide(&mut site, [0, input, output], window, zero)?;
            if !of_taps.is_empty() {
                window.size /= self.grid.count(of_taps);
                let sizes = [site.part()[output], window.size * window.window_dilation];
                site.operands[0] = self.fetch_window(Source::of(&site, 0, input, of_taps), window, sizes, zero)?;
            }
        }
        // The groups are the first factor.
        for count in
            [&mut local.batch_group_count, &mut local.feature_group_count].into_iter().filter(|count| **count > 1)
        {
            *count = self.grid.part_size(*count, &site.assignment[0]);
        }
        self.product(site, Op::Convolution(Box::new(local)))
    }

    pub(super) fn static_slice(&mut self, mut site: Site<'_>, slice: &[SliceDim]) -> Result<Parts> {
        let (mut local, mut is_held, splits) = (slice.to_vec(), None, site.splits);
        for (dim, axes) in site.divided(0, Role::Reduced) {
            let position = self.integer(self.index_type, slice[dim].start as i64)?;
            site.operands[0] = self.pick(site.operands[0], dim, axes, position, &mut is_held)?;
            local[dim] = SliceDim { start: 0, limit: 1, stride: 1 };
        }
        for (dim, axes) in splits[1].iter().enumerate().filter(|(_, axes)| !axes.is_empty()) {
            let (SliceDim { start, limit, stride }, outputs) = (slice[dim], site.part()[dim]);
            let (first, length) = (start as i64, (outputs - 1) * stride + 1);
            let fetch = Fetch { first, step: outputs * stride, length, wanted: first..limit as i64, fill: None };
            site.operands[0] = self.fetch(Source::of(&site, 0, dim, axes), fetch)?;
            local[dim] = SliceDim { start: 0, limit: length, stride };
        }
        let sliced = self.unchanged(&site, Op::Slice(local))?.0[0];
        self.where_held(sliced, is_held)
    }

    /// The parts change places, which leaves any padding in front, and the fetch then removes that.
    pub(super) fn reverse(&mut self, site: &Site<'_>, dimensions: &Dims) -> Result<Id> {
        let (grid, mut id) = (self.grid, self.add(Op::Reverse { dimensions: dimensions.clone() }, &site.operands)?);
        for (dim, axes) in site.divided(1, Role::Shifted) {
            let (count, length) = (grid.count(axes), site.part()[dim]);
            let mirrored = |device| vec![grid.neighbour(device, axes, count - 1 - grid.index(axes, device)), device];
            id = self.collective(
                CollectiveKind::Permute,
                id,
                (0..grid.device_count()).map(mirrored).collect(),
                None,
                None,
            )?;
            let (size, first) = (count * length, (count * length - site.whole(0)[dim]) as i64);
            let fetch = Fetch { first, step: length, length, wanted: first..size as i64, fill: None };
            id = self.fetch(Source { id, dim, size, axes, is_divided: true }, fetch)?;
        }
        Ok(id)
    }

    pub(super) fn concatenate(&mut self, site: &Site<'_>, dim: usize, ranges: &[Range<usize>]) -> Result<Id> {
        let axes = &site.splits[site.first_result()][dim];
        if axes.is_empty() {
            let pieces = site.operands.iter().zip(ranges).map(|(&id, range)| self.slice(id, dim, range.clone()));
            let pieces = pieces.collect::<Result<Vec<_>>>()?;
            return self.add(Op::Concatenate { dimension: dim }, &pieces);
        }
        // Pieces that continue each other, perhaps around the end of their array, are fetched as one.
        let mut runs: Vec<(Source<'_>, Range<i64>)> = Vec::new();
        for (operand, range) in ranges.iter().enumerate() {
            let source = Source::of(site, operand, dim, axes);
            let may_wrap = source.is_divided && source.size.is_multiple_of(self.grid.count(axes));
            match runs.last_mut() {
                Some((last, run))
                    if last.id == source.id && may_wrap && run.end as usize % source.size == range.start =>
                {
                    run.end += range.len() as i64
                }
                _ => runs.push((source, range.start as i64..range.end as i64)),
            }
        }
        let (length, mut done, mut joined) = (site.part()[dim], 0, None);
        let first = self.offset(axes, length)?;
        let positions = self.positions(site.part(), dim, first)?;
        for (source, wanted) in runs {
            let next = done + wanted.end - wanted.start;
            let mut piece =
                self.fetch(source, Fetch { first: wanted.start - done, step: length, length, wanted, fill: None })?;
            if let Some(earlier) = joined {
                let is_earlier = self.compare(positions, Direction::Lt, done)?;
                piece = self.add(Op::Select, &[is_earlier, earlier, piece])?;
            }
            (joined, done) = (Some(piece), next);
        }
        Ok(joined.expect("a concatenation has a piece"))
    }
}
