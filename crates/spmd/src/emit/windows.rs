//! Ops along whose divided dimension a device needs elements that others have. Each comes down to a [fetch](super::fetch).

use std::ops::Range;

use hlo_ir::{CollectiveKind, ComputationId, Convolution, Dims, Direction, Op, PadDim, Shape, SliceDim, WindowDim};

use super::build::{Build, Id};
use super::fetch::{Fetch, Source};
use super::ops::{Parts, Site};
use crate::Result;
use crate::grid::Axes;
use crate::rules::{Role, reducing_op};

impl Build<'_> {
    /// Fetches what `outputs` positions of a window need, where each device begins `step` further on in the dilated input.
    /// Changes the window to suit the fetched array.
    fn fetch_window(
        &mut self,
        source: Source<'_>,
        window: &mut WindowDim,
        [outputs, step]: [usize; 2],
        fill: Id,
    ) -> Result<Id> {
        let (dilation, pad_low, step) = (window.base_dilation as i64, window.pad_low, step as i64);
        let span = ((outputs - 1) * window.stride + (window.size - 1) * window.window_dilation + 1) as i64;
        let (wanted, begin) = (0..source.size as i64, |part: i64| part * step - pad_low);
        if step % dilation == 0 {
            window.pad_low = pad_low.rem_euclid(dilation);
            let length = (span - 1 - window.pad_low).div_euclid(dilation).max(0) + 1;
            window.pad_high = span - window.pad_low - ((length - 1) * dilation + 1);
            let start = &|part| (begin(part) + dilation - 1).div_euclid(dilation);
            return self.fetch(source, Fetch { start, length: length as usize, wanted, fill: Some(fill) });
        }
        // The devices begin at different phases of the dilation, so the holes are written out.
        (window.pad_low, window.pad_high, window.base_dilation) = (0, 0, 1);
        let (start, length) =
            (&|part| begin(part).div_euclid(dilation), ((span + dilation - 2) / dilation + 1) as usize);
        let fetched = self.fetch(source, Fetch { start, length, wanted, fill: Some(fill) })?;
        let mut padding = vec![PadDim::default(); self.dims(fetched)?.len()];
        padding[source.dim] = PadDim { low: 0, high: dilation - 1, interior: dilation as usize - 1 };
        let dilated = self.add(Op::Pad(padding), &[fetched, fill])?;
        let phase = self.of_part(source.axes, |part| begin(part).rem_euclid(dilation))?;
        self.slice_from(dilated, source.dim, phase, span as usize)
    }

    /// Each device runs all the windows that touch its part, so those on a border run twice. The windows have no padding
    /// along a divided dimension, and one that lies outside the array scatters a value that changes nothing.
    pub(super) fn select_and_scatter(
        &mut self,
        mut site: Site<'_>,
        window: &[WindowDim],
        scatter: ComputationId,
    ) -> Result<Parts> {
        let (part, mut cuts) = (Dims::from_slice(site.part()), Vec::new());
        for (dim, axes) in site.divided(0, Role::Shifted) {
            let (size, stride, own) = (window[dim].size as i64, window[dim].stride as i64, part[dim] as i64);
            let first = move |part: i64| (part * own - size + stride).div_euclid(stride).min(part * own / stride);
            let counts =
                (0..self.grid.count(axes) as i64).map(|part| ((part + 1) * own - 1) / stride - first(part) + 1);
            let count = counts.max().unwrap_or(1);
            let op = reducing_op(&site.graph.module[scatter]).expect("the rule has checked this");
            let fill = Some(self.identity(op, self.element_type(site.operands[1])?)?);
            let of_source = Fetch { start: &first, length: count as usize, wanted: 0..site.whole(1)[dim] as i64, fill };
            site.operands[1] = self.fetch(Source::of(&site, 1, dim, axes), of_source)?;
            let (length, wanted) = (((count - 1) * stride + size.max(stride)) as usize, 0..site.whole(0)[dim] as i64);
            let of_operand = Fetch { start: &|part| first(part) * stride, length, wanted, fill: None };
            site.operands[0] = self.fetch(Source::of(&site, 0, dim, axes), of_operand)?;
            cuts.push((dim, self.of_part(axes, |part| part * own - first(part) * stride)?));
        }
        site.shapes[0] = Shape::Array(self.array(site.operands[0])?);
        let scattered = self.unchanged(&site, site.node.source.0.op.clone())?.0[0];
        let cut = cuts.into_iter().try_fold(scattered, |id, (dim, start)| self.slice_from(id, dim, start, part[dim]));
        Ok((vec![cut?], None))
    }

    /// A reshape between arrays that are both divided along `axes`, and only in their first dimensions.
    pub(super) fn reshape_rows(&mut self, id: Id, [from, to]: [&[usize]; 2], axes: &Axes) -> Result<Id> {
        let (size, mut part) = (from.iter().product(), Dims::from_slice(to));
        part[0] = self.grid.part_size(to[0], axes);
        let (flat, length) =
            (self.shaped(Op::Reshape, &[id], &[self.array(id)?.element_count()])?, part.iter().product());
        let fetch = Fetch { start: &|part| part * length as i64, length, wanted: 0..size as i64, fill: None };
        let fetched = self.fetch(Source { id: flat, dim: 0, size, axes, is_divided: true }, fetch)?;
        self.shaped(Op::Reshape, &[fetched], &part)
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
            local.push(PadDim { low: window.pad_low, high: window.pad_high, interior: window.base_dilation - 1 });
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
            let fetch = Fetch {
                start: &|part| first + part * (outputs * stride) as i64,
                length,
                wanted: first..limit as i64,
                fill: None,
            };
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
            let fetch =
                Fetch { start: &|part| first + part * length as i64, length, wanted: first..size as i64, fill: None };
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
            let origin = wanted.start - done;
            let mut piece =
                self.fetch(source, Fetch { start: &|part| origin + part * length as i64, length, wanted, fill: None })?;
            if let Some(earlier) = joined {
                let is_earlier = self.compare(positions, Direction::Lt, done)?;
                piece = self.add(Op::Select, &[is_earlier, earlier, piece])?;
            }
            (joined, done) = (Some(piece), next);
        }
        Ok(joined.expect("a concatenation has a piece"))
    }
}
