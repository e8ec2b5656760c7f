//! Gives each device a range of a divided dimension, which may reach into the parts of other devices.
//!
//! Usually each range lies near the device's own part. Then every device is sent the same slices of the same neighbours,
//! its *halos*, joins them to its part, and cuts its range out of that. For a window of 3 over parts of 8, that is one
//! element from either side.
//!
//! Where the ranges drift away from the parts, as when one half of an array is spread over all devices, halos would be
//! mostly waste. Then each device is sent just what it lacks, in as many *rounds* as the busiest device needs.

use std::ops::Range;

use hlo_ir::{ArrayShape, BinaryOp, CollectiveKind, Direction, Op};

use super::build::{Build, Id};
use super::ops::Site;
use crate::Result;
use crate::grid::Axes;

/// One dimension of an array, which is divided along `axes` or else whole on every device.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub(super) id: Id,
    pub(super) dim: usize,
    pub(super) size: usize,
    pub(super) axes: &'a Axes,
    pub(super) is_divided: bool,
}

pub(super) struct Fetch<'a> {
    /// Where the range of each part's device begins. It never decreases.
    pub(super) start: &'a dyn Fn(i64) -> i64,
    pub(super) length: usize,
    /// The positions that matter. Those outside the array continue at its other end.
    pub(super) wanted: Range<i64>,
    /// What any other position is to hold, if that matters too.
    pub(super) fill: Option<Id>,
}

/// Positions that one part has and that the device of another, or of the same, needs.
struct Transfer {
    holder: i64,
    target: i64,
    range: Range<i64>,
}

/// Transfers with different holders and different targets, which are either all between devices or all within one.
struct Round(Vec<Transfer>);

impl<'a> Source<'a> {
    pub(super) fn of(site: &Site<'_>, operand: usize, dim: usize, axes: &'a Axes) -> Self {
        let is_divided = !site.splits[operand][dim].is_empty();
        Self { id: site.operands[operand], dim, size: site.whole(operand)[dim], axes, is_divided }
    }
}

impl Fetch<'_> {
    fn needed(&self, part: i64) -> Range<i64> {
        let start = (self.start)(part);
        start.max(self.wanted.start)..(start + self.length as i64).min(self.wanted.end)
    }

    /// The transfers among `count` parts of `own` elements each.
    fn transfers(&self, count: i64, own: i64) -> Vec<Transfer> {
        let of_target = |target: i64| {
            let Range { start, end } = self.needed(target);
            let blocks = (start.div_euclid(own)..=(end - 1).div_euclid(own)).filter(move |_| start < end);
            blocks.map(move |block| Transfer {
                holder: block.rem_euclid(count),
                target,
                range: start.max(block * own)..end.min((block + 1) * own),
            })
        };
        (0..count).flat_map(of_target).collect()
    }
}

impl Round {
    /// Long transfers go first, so that they share their rounds.
    fn schedule(mut transfers: Vec<Transfer>) -> Vec<Self> {
        transfers.sort_by_key(|transfer| transfer.range.start - transfer.range.end);
        let mut rounds: Vec<Self> = Vec::new();
        for new in transfers {
            let has_room = |round: &&mut Self| {
                round.is_local() == (new.holder == new.target)
                    && round.0.iter().all(|old| old.holder != new.holder && old.target != new.target)
            };
            match rounds.iter_mut().find(has_room) {
                Some(round) => round.0.push(new),
                None => rounds.push(Self(vec![new])),
            }
        }
        rounds
    }

    fn is_local(&self) -> bool {
        self.0[0].holder == self.0[0].target
    }

    fn width(&self) -> i64 {
        self.0[0].range.end - self.0[0].range.start
    }
}

impl Build<'_> {
    pub(super) fn fetch(&mut self, source: Source<'_>, fetch: Fetch<'_>) -> Result<Id> {
        let (count, mut dims) = (self.grid.count(source.axes) as i64, self.dims(source.id)?);
        let own = std::mem::replace(&mut dims[source.dim], fetch.length) as i64;
        let parts = Vec::from_iter((0..count).filter(|&part| !fetch.needed(part).is_empty()));
        let mut id = match (parts.is_empty(), source.is_divided) {
            (true, _) => self.zeros(&ArrayShape::new(self.element_type(source.id)?, &dims))?,
            (_, false) => self.cut_out(source, &parts, fetch.length, fetch.start)?,
            _ => self.exchange(source, &fetch, &parts, own)?,
        };
        let is_exceeded =
            (fetch.start)(0) < fetch.wanted.start || (fetch.start)(count - 1) + fetch.length as i64 > fetch.wanted.end;
        if let Some(fill) = fetch.fill.filter(|_| is_exceeded) {
            let begin = self.of_part(source.axes, fetch.start)?;
            let positions = self.positions(&dims, source.dim, begin)?;
            let is_wanted = self.is_within(positions, fetch.wanted)?;
            id = self.masked(id, is_wanted, fill)?;
        }
        Ok(id)
    }

    /// A scalar that depends on which part along `axes` the device has.
    pub(super) fn of_part(&mut self, axes: &Axes, value: impl Fn(i64) -> i64) -> Result<Id> {
        let grid = self.grid;
        self.table(|device| value(grid.index(axes, device) as i64))
    }

    /// Takes `length` elements from `offset(part)` on the device of each of `parts`. They may reach past both ends.
    pub(super) fn cut_out(
        &mut self,
        source: Source<'_>,
        parts: &[i64],
        length: usize,
        offset: impl Fn(i64) -> i64,
    ) -> Result<Id> {
        let offsets = parts.iter().map(|&part| offset(part));
        let (least, most) = (offsets.clone().min().unwrap_or(0), offsets.max().unwrap_or(0));
        let margins =
            [-least, most + length as i64 - self.dims(source.id)?[source.dim] as i64].map(|margin| margin.max(0));
        let padded = self.extended(source.id, source.dim, margins.map(|margin| margin as usize))?;
        let begin = self.of_part(source.axes, |part| offset(part).clamp(least, most) + margins[0])?;
        self.slice_from(padded, source.dim, begin, length)
    }

    /// Moves the elements in the way that sends the fewest. `parts` are those that need any, and have `own` each.
    fn exchange(&mut self, source: Source<'_>, fetch: &Fetch<'_>, parts: &[i64], own: i64) -> Result<Id> {
        let (Source { id, dim, axes, size, .. }, grid) = (source, self.grid);
        let relative = |part: i64| fetch.needed(part).start - part * own..fetch.needed(part).end - part * own;
        let low = parts.iter().map(|&part| relative(part).start).min().unwrap_or(0);
        let high = parts.iter().map(|&part| relative(part).end).max().unwrap_or(0);
        let count = grid.count(axes) as i64;
        let rounds = Round::schedule(fetch.transfers(count, own));
        let in_rounds: i64 = rounds.iter().filter(|round| !round.is_local()).map(Round::width).sum();
        let wraps = fetch.wanted.start < 0 || fetch.wanted.end > size as i64;
        // Each round costs a pass over the range, so one gather is better than many of them.
        if 2 * in_rounds > count * own && rounds.len() > 4 && !wraps {
            let all = self.collective(CollectiveKind::AllGather, id, grid.groups(axes), Some(dim), None)?;
            return self.cut_out(Source { id: all, ..source }, parts, fetch.length, fetch.start);
        } else if in_rounds < (high - low) - (high.min(own) - low.max(0)).max(0) {
            return self.in_rounds(source, fetch, &rounds, own);
        }
        let mut pieces = Vec::new();
        for distance in low.div_euclid(own)..=(high - 1).div_euclid(own) {
            let there = distance * own..(distance + 1) * own;
            let piece = self.slice(
                id,
                dim,
                (low.max(there.start) - there.start) as usize..(high.min(there.end) - there.start) as usize,
            )?;
            let holder = |part: i64| {
                let range = relative(part);
                (range.start.max(there.start) < range.end.min(there.end)).then_some((part + distance).rem_euclid(count))
            };
            pieces.push(if distance % count == 0 { piece } else { self.received(piece, axes, holder)? });
        }
        let id = if let [only] = pieces[..] { only } else { self.add(Op::Concatenate { dimension: dim }, &pieces)? };
        self.cut_out(Source { id, ..source }, parts, fetch.length, |part| (fetch.start)(part) - low - part * own)
    }

    /// The `piece` of the part that `holder` names for each part. It means nothing where there is none.
    fn received(&mut self, piece: Id, axes: &Axes, holder: impl Fn(i64) -> Option<i64>) -> Result<Id> {
        let grid = self.grid;
        let pair = |target| {
            Some(vec![grid.neighbour(target, axes, holder(grid.index(axes, target) as i64)? as usize), target])
        };
        let pairs = Vec::from_iter((0..grid.device_count()).filter_map(pair));
        if pairs.is_empty() { Ok(piece) } else { self.collective(CollectiveKind::Permute, piece, pairs, None, None) }
    }

    fn in_rounds(&mut self, source: Source<'_>, fetch: &Fetch<'_>, rounds: &[Round], own: i64) -> Result<Id> {
        let (Source { dim, axes, .. }, mut joined) = (source, None);
        for round in rounds {
            let (width, targets) = (round.width(), Vec::from_iter(round.0.iter().map(|transfer| transfer.target)));
            let arriving = |part: i64| round.0.iter().find(|transfer| transfer.target == part);
            // A short transfer at the end of a part is sent with the elements before it.
            let lead = |transfer: &Transfer| (transfer.range.start.rem_euclid(own) + width - own).max(0);
            let leaving = |part: i64| round.0.iter().find(|transfer| transfer.holder == part);
            let begin = self
                .of_part(axes, |part| leaving(part).map_or(0, |sent| sent.range.start.rem_euclid(own) - lead(sent)))?;
            let mut id = self.slice_from(source.id, dim, begin, width as usize)?;
            if !round.is_local() {
                id = self.received(id, axes, |part| Some(arriving(part)?.holder))?;
            }
            let shift = |part: i64| arriving(part).map_or(0, |sent| (fetch.start)(part) - sent.range.start);
            id = self.cut_out(Source { id, ..source }, &targets, fetch.length, |part| {
                shift(part) + arriving(part).map_or(0, lead)
            })?;
            if let Some(earlier) = joined {
                let first = self.of_part(axes, shift)?;
                let end =
                    self.of_part(axes, |part| arriving(part).map_or(0, |sent| sent.range.end - sent.range.start))?;
                let positions = self.positions(&self.dims(id)?, dim, first)?;
                let is_before_end = self.with_scalar(
                    Op::Compare { direction: Direction::Lt, order: hlo_ir::Order::Partial },
                    positions,
                    end,
                )?;
                let bounds = [self.compare(positions, Direction::Ge, 0)?, is_before_end];
                let has_arrived = self.add(Op::Binary(BinaryOp::And), &bounds)?;
                id = self.add(Op::Select, &[has_arrived, id, earlier])?;
            }
            joined = Some(id);
        }
        Ok(joined.expect("some part needs an element"))
    }
}
