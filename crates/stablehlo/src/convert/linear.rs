//! Products, convolutions, transforms and solvers.

use hlo_ir::{
    Convolution, Dims, Dot, FftType, MatrixTranspose, Op, Precision, PrecisionConfig, TriangularSolve, ValueId,
};

use super::reduction::Window;
use super::{Converter, Site};
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Attribute, Operation, Type};

impl Converter<'_> {
    pub(super) fn linear(&mut self, site: &Site) -> Result<Option<ValueId>> {
        let Site { op, operands, .. } = *site;
        Ok(Some(match site.name {
            "dot_general" => self.product(site, Op::Dot(Box::new(dot(op)?)), operands)?,
            "dot" => {
                let last = self.array(site.operands::<2>()?[0])?.rank().saturating_sub(1);
                let (lhs_contracting, rhs_contracting) = (Dims::from_elem(last, 1), Dims::from_elem(0, 1));
                self.product(site, Op::Dot(Box::new(Dot { lhs_contracting, rhs_contracting, ..dot(op)? })), operands)?
            }
            "einsum" | "unary_einsum" => self.einsum(site)?,
            "convolution" => self.convolution(site, site.operands()?, &op.integers("padding")?)?,
            "dynamic_conv" => {
                let [input, kernel, padding] = site.operands()?;
                self.convolution(site, [input, kernel], &self.known_integers(padding, "the padding")?)?
            }
            "fft" => {
                use FftType::*;
                let fft_type =
                    op.choice("fft_type", &[("FFT", Fft), ("IFFT", Ifft), ("RFFT", Rfft), ("IRFFT", Irfft)])?;
                self.add(Op::Fft { fft_type, lengths: op.dims("fft_length")? }, operands)?
            }
            "cholesky" => self.add(Op::Cholesky { lower: op.flag("lower")? }, operands)?,
            "triangular_solve" => {
                let transposes = [
                    ("NO_TRANSPOSE", MatrixTranspose::None),
                    ("TRANSPOSE", MatrixTranspose::Transpose),
                    ("ADJOINT", MatrixTranspose::Adjoint),
                ];
                let options = TriangularSolve {
                    left_side: op.flag("left_side")?,
                    lower: op.flag("lower")?,
                    unit_diagonal: op.flag("unit_diagonal")?,
                    transpose_a: op.choice("transpose_a", &transposes)?,
                };
                self.add(Op::TriangularSolve(options), operands)?
            }
            _ => return Ok(None),
        }))
    }

    /// Adds a dot or a convolution, which may have a wider type than its operands.
    pub(super) fn product(&mut self, site: &Site, op: Op, operands: &[ValueId]) -> Result<ValueId> {
        self.add_shaped(op, operands, site.result_element()?, &[])
    }

    fn convolution(&mut self, site: &Site, operands: [ValueId; 2], padding: &[i64]) -> Result<ValueId> {
        let (op, kernel) = (site.op, self.dims(operands[1])?);
        let kernel_spatial = op.dims("kernel_spatial_dimensions")?;
        let Some(sizes) = kernel_spatial.iter().map(|&dim| kernel.get(dim).copied()).collect() else {
            bail!("the kernel has no dimensions {kernel_spatial:?}");
        };
        let window = Window {
            sizes,
            strides: op.dims("window_strides")?,
            base_dilations: op.dims("lhs_dilation")?,
            window_dilations: op.dims("rhs_dilation")?,
            padding,
            reversal: &op.integers("window_reversal")?,
        };
        let convolution = Convolution {
            window: window.dimensions()?,
            input_batch: op.index_or_zero("input_batch_dimension")?,
            input_feature: op.index_or_zero("input_feature_dimension")?,
            input_spatial: op.dims("input_spatial_dimensions")?,
            kernel_input_feature: op.index_or_zero("kernel_input_feature_dimension")?,
            kernel_output_feature: op.index_or_zero("kernel_output_feature_dimension")?,
            kernel_spatial,
            output_batch: op.index_or_zero("output_batch_dimension")?,
            output_feature: op.index_or_zero("output_feature_dimension")?,
            output_spatial: op.dims("output_spatial_dimensions")?,
            feature_group_count: op.index("feature_group_count")?,
            batch_group_count: op.index("batch_group_count")?,
            precision: precision(op)?,
        };
        self.product(site, Op::Convolution(Box::new(convolution)), &operands)
    }

    /// Sums each operand over the labels that only it has, multiplies the two, and puts the labels in order.
    fn einsum(&mut self, site: &Site) -> Result<ValueId> {
        let config = site.op.string("einsum_config")?;
        let unsupported = || Error::unsupported(format_args!("the einsum `{config}`"));
        let (inputs, output) = config.split_once("->").ok_or_else(unsupported)?;
        let is_plain = |labels: &str| {
            labels
                .bytes()
                .enumerate()
                .all(|(dim, label)| label.is_ascii_alphabetic() && labels.find(label as char) == Some(dim))
        };
        let inputs: Vec<_> = inputs.split(',').collect();
        if inputs.len() > 2 || !inputs.iter().all(|labels| is_plain(labels)) || !is_plain(output) {
            return Err(unsupported());
        }
        ensure!(inputs.len() == site.operands.len(), "`{config}` does not have {} operands", site.operands.len());
        let mut factors = Vec::new();
        for (position, (&operand, labels)) in site.operands.iter().zip(&inputs).enumerate() {
            ensure!(labels.len() == self.array(operand)?.rank(), "`{labels}` does not label operand {position}");
            let other = inputs.get(1 - position).unwrap_or(&"");
            let is_needed = |label: &char| output.contains(*label) || other.contains(*label);
            let alone: Dims =
                labels.char_indices().filter(|(_, label)| !is_needed(label)).map(|(dim, _)| dim).collect();
            let summed = if alone.is_empty() { operand } else { self.sum(operand, alone)? };
            factors.push((summed, labels.chars().filter(is_needed).collect::<String>()));
        }
        let positions = |labels: &str, wanted: &str| wanted.chars().filter_map(|label| labels.find(label)).collect();
        let (value, labels) = match &factors[..] {
            [(lhs, left), (rhs, right)] => {
                let shared = left.chars().filter(|&label| right.contains(label));
                let (batch, contracting): (String, String) = shared.partition(|&label| output.contains(label));
                let dot = Dot {
                    lhs_batch: positions(left, &batch),
                    rhs_batch: positions(right, &batch),
                    lhs_contracting: positions(left, &contracting),
                    rhs_contracting: positions(right, &contracting),
                    precision: PrecisionConfig::default(),
                };
                let free =
                    left.chars().chain(right.chars()).filter(|&label| left.contains(label) != right.contains(label));
                (self.product(site, Op::Dot(Box::new(dot)), &[*lhs, *rhs])?, batch.chars().chain(free).collect())
            }
            _ => factors[0].clone(),
        };
        self.add(Op::Transpose { permutation: positions(&labels, output) }, &[value])
    }
}

pub(super) fn dot(op: &Operation) -> Result<Dot> {
    Ok(Dot {
        lhs_batch: op.dims("lhs_batching_dimensions")?,
        rhs_batch: op.dims("rhs_batching_dimensions")?,
        lhs_contracting: op.dims("lhs_contracting_dimensions")?,
        rhs_contracting: op.dims("rhs_contracting_dimensions")?,
        precision: precision(op)?,
    })
}

fn precision(op: &Operation) -> Result<PrecisionConfig> {
    let mut config = PrecisionConfig { algorithm: algorithm(op)?, ..PrecisionConfig::default() };
    for (precision, written) in config.operands.iter_mut().zip(op.list("precision_config")?) {
        *precision = match written.string().map(|word| &**word) {
            Some("DEFAULT") => Precision::Default,
            Some("HIGH") => Precision::High,
            Some("HIGHEST") => Precision::Highest,
            _ => bail!("a precision cannot be {written}"),
        };
    }
    Ok(config)
}

/// HLO's name for the algorithm of a dot, which StableHLO describes by its types and its number of passes.
fn algorithm(op: &Operation) -> Result<Option<String>> {
    let type_name = |name| match op.get(name) {
        Some(Attribute::Type(Type::Scalar(element))) => Some(element.to_string()),
        _ => None,
    };
    let [Some(lhs), Some(rhs), Some(sum)] =
        ["lhs_precision_type", "rhs_precision_type", "accumulation_type"].map(type_name)
    else {
        return Ok(None);
    };
    let passes = op.index("num_primitive_operations")?;
    Ok(Some(match (&*lhs, &*sum, passes) {
        (_, "f32", 1) if lhs.starts_with("f8") && rhs.starts_with("f8") => {
            let suffix = if op.flag("allow_imprecise_accumulation")? { "_fast_accum" } else { "" };
            format!("dot_any_f8_any_f8_f32{suffix}")
        }
        ("f16" | "bf16" | "tf32" | "f32", "f32", 1) | ("f16", "f16", 1) | ("bf16", "bf16", 1) | ("f64", "f64", 1)
            if lhs == rhs =>
        {
            format!("dot_{lhs}_{rhs}_{sum}")
        }
        ("bf16", "f32", 3 | 6 | 9) | ("tf32", "f32", 3) if lhs == rhs => format!("dot_{lhs}_{rhs}_{sum}_x{passes}"),
        _ => return Err(Error::unsupported(format_args!("a dot of {lhs} and {rhs} into {sum} in {passes} passes"))),
    }))
}
