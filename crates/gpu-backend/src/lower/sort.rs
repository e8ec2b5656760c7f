//! Sorts and top-k, as launches that sort tiles of the keys and then merge them. The other operands are permuted afterwards.

use backend::CompileError;
use backend::lower::{Part, Site};
use hlo_ir::{ComputationId, Direction, ElementType};
use kernel_ir::formula;

use super::{Launch, Lowerer, Work, formulas, push_launches, scratch, whole};
use crate::kernel::sort::{Network, Ordering, TilePass};

/// Positions are `s32`.
const MAX_LENGTH: usize = i32::MAX as usize;

/// Dense rows for the keys and for the positions.
pub(super) fn scratch_fields(site: &mut Site<'_, Work>, network: &Network, length: usize) -> Vec<Part> {
    network.field_types().map(|field| scratch(site, network.rows as usize * length * field.size_bytes())).collect()
}

impl Lowerer<'_> {
    pub(super) fn sort(
        &mut self,
        site: &mut Site<'_, Work>,
        dimension: usize,
        comparator: ComputationId,
    ) -> Result<(), CompileError> {
        let (shapes, function) =
            (site.instruction.shape.leaves(), formula::of_scalar_function(site.module, &site.module[comparator])?);
        let dims = shapes[0].dims();
        let (outer, length, inner): (usize, _, usize) =
            (dims[..dimension].iter().product(), dims[dimension], dims[dimension + 1..].iter().product());
        let operand_types: Vec<ElementType> = shapes.iter().map(|shape| shape.element_type()).collect();
        let keys: Vec<usize> =
            (0..shapes.len()).filter(|at| function.reads(2 * at) || function.reads(2 * at + 1)).collect();
        let key_types = keys.iter().map(|&key| operand_types[key]).collect();
        let ordering = Ordering::Comparator { function, operand_types, keys: keys.clone() };
        let network = Network { rows: (outer * inner) as i64, key_types, ordering };

        let operands: Vec<Part> =
            shapes.iter().enumerate().map(|(at, shape)| whole(site.operand(at), shape.size_bytes())).collect();
        let result = |at: usize| whole(site.results[at], shapes[at].size_bytes());
        let results: Vec<Part> = (0..shapes.len()).map(result).collect();
        // The network writes dense rows, which along the last dimension are the results themselves.
        let mut fields = scratch_fields(site, &network, length);
        let direct = if inner == 1 { &keys[..] } else { &[] };
        fields.iter_mut().zip(direct).for_each(|(field, &key)| *field = results[key]);
        let sources = keys.iter().map(|&key| operands[key]).collect();
        self.sort_rows(site, &network, (sources, length, inner), &fields)?;
        for at in 0..shapes.len() {
            if site.is_used(at) && !direct.contains(&at) {
                let permutation = formulas::permutation([outer, length, inner], shapes[at].element_type());
                self.push_formula(site, permutation, vec![operands[at], fields[keys.len()]], results[at])?;
            }
        }
        Ok(())
    }

    /// Sorts keys of the shape `[_, length, inner]` into `fields`.
    pub(super) fn sort_rows(
        &mut self,
        site: &mut Site<'_, Work>,
        network: &Network,
        (sources, length, inner): (Vec<Part>, usize, usize),
        fields: &[Part],
    ) -> Result<(), CompileError> {
        let first = first_pass(site, network, &sources, length, inner)?;
        let (instruction, tile) = (site.instruction, network.tile(first.length) as u64);
        let kernel = self.kernels.add(instruction, |builder| network.emit_tiles(builder, first))?;
        let runs: Vec<u64> = (tile.ilog2()..(length as u64).next_power_of_two().ilog2()).map(|bit| 1 << bit).collect();
        // Each merge writes the other set of arrays, and the last one must write `fields`.
        let (mut written, mut spare) = (fields.to_vec(), Vec::new());
        if !runs.is_empty() {
            spare = scratch_fields(site, network, length);
        }
        if runs.len() % 2 == 1 {
            (written, spare) = (spare, written);
        }
        let mut launches = vec![Launch { kernel, reads: sources, writes: written.clone() }];
        if !runs.is_empty() {
            let splits = scratch(site, network.tile_count(first.length) as usize * size_of::<i32>());
            let search = self.kernels.add(instruction, |builder| network.emit_splits(builder, first.length))?;
            let merge = self.kernels.add(instruction, |builder| network.emit_merge(builder, first.length))?;
            for run in runs {
                launches.push(Launch { kernel: search.with_scalar(run), reads: written.clone(), writes: vec![splits] });
                let reads = [&[splits], &written[..]].concat();
                launches.push(Launch { kernel: merge.with_scalar(run), reads, writes: spare.clone() });
                (written, spare) = (spare, written);
            }
        }
        push_launches(site, launches);
        Ok(())
    }

    /// Each round sorts tiles and keeps the first `k` of each, until one tile is left. A large `k` needs a whole sort.
    pub(super) fn top_k(&mut self, site: &mut Site<'_, Work>, k: usize, largest: bool) -> Result<(), CompileError> {
        let shape = site.computation[site.instruction.operands[0]].array();
        let (mut length, mut sources) =
            (shape.dims()[shape.rank() - 1], vec![whole(site.operand(0), shape.size_bytes())]);
        let (rows, ordering) =
            (shape.element_count() / length, Ordering::Total(if largest { Direction::Gt } else { Direction::Lt }));
        let network = Network { rows: rows as i64, key_types: vec![shape.element_type()], ordering };
        let results: Vec<Part> = network
            .field_types()
            .zip(site.results)
            .map(|(field, &value)| whole(value, rows * k * field.size_bytes()))
            .collect();
        let tile = network.tile(length as i64) as usize;
        if length > tile && 2 * k > tile {
            let fields = scratch_fields(site, &network, length);
            self.sort_rows(site, &network, (sources, length, 1), &fields)?;
            for ((element_type, field), result) in network.field_types().zip(fields).zip(results) {
                let first_k = formulas::packing(&[(rows, length), (k, 1)], rows * length, element_type, element_type);
                self.push_formula(site, first_k, vec![field], result)?;
            }
            return Ok(());
        }
        loop {
            let (pass, is_last) =
                (TilePass { kept: k as i64, ..first_pass(site, &network, &sources, length, 1)? }, length <= tile);
            length = network.length_after(&pass) as usize;
            let fields = if is_last { results.clone() } else { scratch_fields(site, &network, length) };
            let kernel = self.kernels.add(site.instruction, |builder| network.emit_tiles(builder, pass))?;
            push_launches(
                site,
                vec![Launch { kernel, reads: std::mem::replace(&mut sources, fields.clone()), writes: fields }],
            );
            if is_last {
                return Ok(());
            }
        }
    }
}

/// The pass that sorts each tile of `sources` whole.
fn first_pass(
    site: &Site<'_, Work>,
    network: &Network,
    sources: &[Part],
    length: usize,
    inner: usize,
) -> Result<TilePass, CompileError> {
    if length > MAX_LENGTH {
        let what = format!("it sorts {length} elements, and a GPU sorts at most {MAX_LENGTH}");
        return Err(CompileError::BeyondDeviceLimit { instruction: site.instruction.name.to_string(), what });
    }
    let reads_positions = sources.len() > network.key_types.len();
    Ok(TilePass { length: length as i64, inner: inner as i64, reads_positions, kept: i64::MAX })
}
