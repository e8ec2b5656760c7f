//! The binary encodings of the attributes and types of VHLO, StableHLO and CHLO.

use std::sync::Arc;

use hlo_ir::sharding::{AxisRef, SubAxis};

use super::Reader;
use super::builtin::scalar_named;
use super::stream::{Stream, entry};
use crate::error::{Result, bail};
use crate::ir::{Attribute, Element, Name, Type};

// The enumerators, in the order of their numbers, which the three dialects share.
const DIRECTIONS: &[&str] = &["EQ", "NE", "GE", "GT", "LE", "LT"];
const COMPARE_TYPES: &[&str] = &["NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"];
const FFT_TYPES: &[&str] = &["FFT", "IFFT", "RFFT", "IRFFT"];
const PRECISIONS: &[&str] = &["DEFAULT", "HIGH", "HIGHEST"];
const RNG_ALGORITHMS: &[&str] = &["DEFAULT", "THREE_FRY", "PHILOX"];
const RNG_DISTRIBUTIONS: &[&str] = &["INVALID", "UNIFORM", "NORMAL"];
const TRANSPOSES: &[&str] = &["TRANSPOSE_INVALID", "NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"];

// The fields of structured attributes in the order in which they are stored. `[]` marks a list, and `!` a type.
const ALIAS: &str = "output_tuple_indices[] operand_index operand_tuple_indices[]";
const SUB_AXIS: &str = "pre_size size";
const CONVOLUTION: &str = "input_batch_dimension input_feature_dimension input_spatial_dimensions[] \
    kernel_input_feature_dimension kernel_output_feature_dimension kernel_spatial_dimensions[] \
    output_batch_dimension output_feature_dimension output_spatial_dimensions[]";
const DOT: &str =
    "lhs_batching_dimensions[] rhs_batching_dimensions[] lhs_contracting_dimensions[] rhs_contracting_dimensions[]";
const DOT_ALGORITHM: &str = "lhs_precision_type! rhs_precision_type! accumulation_type! lhs_component_count \
    rhs_component_count num_primitive_operations";
const GATHER: &str = "offset_dims[] collapsed_slice_dims[] operand_batching_dims[] start_indices_batching_dims[] \
    start_index_map[] index_vector_dim";
const SCATTER: &str = "update_window_dims[] inserted_window_dims[] input_batching_dims[] \
    scatter_indices_batching_dims[] scatter_dims_to_operand_dims[] index_vector_dim";

fn enumerator(names: &[&str], data: &mut Stream) -> Result<Attribute> {
    Ok(Attribute::String((*entry(names, data.index()?, "enumerator")?).into()))
}

pub(super) fn axis(name: Name, sub_axis: Option<Attribute>) -> Result<Attribute> {
    let factor = |fields: Attribute| {
        Some(SubAxis { major_size: fields.get("pre_size")?.index()?, size: fields.get("size")?.index()? })
    };
    match sub_axis.map(factor) {
        Some(None) => bail!("the axis {name:?} has a malformed factor"),
        sub_axis => Ok(Attribute::Axis(Arc::new(AxisRef { name, sub_axis: sub_axis.flatten() }))),
    }
}

pub(super) fn mesh_axis(name: Attribute, data: &mut Stream) -> Result<Attribute> {
    Ok(Attribute::Fields([("name".into(), name), ("size".into(), Attribute::i64(data.signed()?))].into()))
}

fn mesh_groups(mesh: Attribute, axes: Attribute) -> Attribute {
    Attribute::Fields([("mesh".into(), mesh), ("axes".into(), axes)].into())
}

fn mesh(axes: &Attribute, device_ids: Option<Attribute>) -> Result<Attribute> {
    let Some(axes) = axes.list() else { bail!("the axes of a mesh are not a list") };
    Attribute::mesh(axes, device_ids.as_ref())
}

impl Reader<'_> {
    fn fields(&mut self, layout: &str, data: &mut Stream) -> Result<Vec<(Name, Attribute)>> {
        let field = |field: &str| match (field.strip_suffix("[]"), field.strip_suffix('!')) {
            (Some(name), _) => Ok((name.into(), self.integer_list(data)?)),
            (_, Some(name)) => Ok((name.into(), Attribute::Type(self.any_type(data)?))),
            _ => Ok((field.into(), Attribute::i64(data.signed()?))),
        };
        layout.split(' ').map(field).collect()
    }

    fn structure(&mut self, layout: &str, data: &mut Stream) -> Result<Attribute> {
        Ok(Attribute::Fields(self.fields(layout, data)?.into()))
    }

    pub(super) fn sub_axis(&mut self, data: &mut Stream) -> Result<Attribute> {
        self.structure(SUB_AXIS, data)
    }

    pub(super) fn vhlo_attribute(&mut self, code: u64, data: &mut Stream) -> Result<Option<Attribute>> {
        Ok(Some(match code {
            1 => Attribute::List(self.attribute_list(data)?.into()),
            2 => Attribute::Bool(data.varint()? != 0),
            3 => enumerator(DIRECTIONS, data)?,
            4 => enumerator(COMPARE_TYPES, data)?,
            // The API version of a custom call.
            5 => Attribute::i64(data.varint()? as i64),
            6 => self.dictionary(data)?,
            7 => enumerator(FFT_TYPES, data)?,
            8 | 9 => self.number(data)?,
            10 => self.structure(ALIAS, data)?,
            11 => enumerator(PRECISIONS, data)?,
            12 => enumerator(RNG_ALGORITHMS, data)?,
            13 => enumerator(RNG_DISTRIBUTIONS, data)?,
            14 => self.string(data)?,
            15 => self.dense(data)?,
            16 => enumerator(TRANSPOSES, data)?,
            17 => Attribute::Type(self.any_type(data)?),
            21 => self.sub_axis(data)?,
            22 => axis(self.name_attribute(data)?, (data.varint()? != 0).then(|| self.attribute(data)).transpose()?)?,
            23 => mesh_groups(self.attribute(data)?, self.attribute(data)?),
            24 => mesh_axis(self.attribute(data)?, data)?,
            25 => mesh(&self.attribute(data)?, self.optional_attribute(data)?)?,
            _ => return Ok(None),
        }))
    }

    pub(super) fn stablehlo_attribute(&mut self, code: u64, data: &mut Stream) -> Result<Option<Attribute>> {
        Ok(Some(match code {
            1 => self.structure("handle type", data)?,
            2 => enumerator(DIRECTIONS, data)?,
            3 => enumerator(COMPARE_TYPES, data)?,
            4 => self.structure(CONVOLUTION, data)?,
            5 => self.structure(DOT, data)?,
            6 => enumerator(FFT_TYPES, data)?,
            7 => self.structure(GATHER, data)?,
            8 => enumerator(PRECISIONS, data)?,
            9 => enumerator(RNG_ALGORITHMS, data)?,
            10 => enumerator(RNG_DISTRIBUTIONS, data)?,
            11 => self.structure(SCATTER, data)?,
            12 => enumerator(TRANSPOSES, data)?,
            14 => self.structure(ALIAS, data)?,
            15 => {
                let mut fields = self.fields(DOT_ALGORITHM, data)?;
                fields.push(("allow_imprecise_accumulation".into(), Attribute::Bool(data.byte()? != 0)));
                Attribute::Fields(fields.into())
            }
            18 => mesh_groups(self.attribute(data)?, Attribute::List(self.attribute_list(data)?.into())),
            19 => self.sub_axis(data)?,
            20 => axis(self.name(data.index()?)?, (data.byte()? != 0).then(|| self.attribute(data)).transpose()?)?,
            21 => mesh_axis(self.string(data)?, data)?,
            22 => mesh(&self.attribute(data)?, (data.byte()? != 0).then(|| self.attribute(data)).transpose()?)?,
            _ => return Ok(None),
        }))
    }

    pub(super) fn chlo_attribute(code: u64, data: &mut Stream) -> Result<Option<Attribute>> {
        [DIRECTIONS, COMPARE_TYPES].get(code as usize).map(|names| enumerator(names, data)).transpose()
    }

    pub(super) fn vhlo_type(&mut self, code: u64, data: &mut Stream) -> Result<Option<Type>> {
        Ok(Some(match code {
            1 => Type::Scalar(Element::complex(&self.any_type(data)?)?),
            8 => self.function_type(data)?,
            // A tensor or a buffer.
            20 | 41 => self.tensor_type(data)?,
            // A tensor after the bounds of its dynamic sizes.
            21 => data.index().and_then(|_| self.tensor_type(data))?,
            22 => Type::Token,
            // A tuple or a future.
            23 | 42 => Type::Tuple(self.type_list(data)?.into()),
            24 | 30 => self.quantized_type(code == 30, data)?,
            25 => Type::Other("tensor<*>".into()),
            33 => Type::Other("none".into()),
            _ => return Ok(vhlo_scalar(code).and_then(scalar_named)),
        }))
    }
}

fn vhlo_scalar(code: u64) -> Option<&'static str> {
    let (first, names): (u64, &[&str]) = match code {
        0 => (0, &["i1"]),
        2..=7 => (2, &["bf16", "f16", "f32", "f64", "f8E4M3FN", "f8E5M2"]),
        9..=19 => (9, &["index", "i4", "i8", "i16", "i32", "i64", "ui4", "ui8", "ui16", "ui32", "ui64"]),
        27..=29 => (27, &["f8E4M3FNUZ", "f8E5M2FNUZ", "f8E4M3B11FNUZ"]),
        31..=32 => (31, &["i2", "ui2"]),
        34..=40 => (34, &["tf32", "f8E4M3", "f8E3M4", "f4E2M1FN", "f6E2M3FN", "f6E3M2FN", "f8E8M0FNU"]),
        _ => return None,
    };
    Some(names[(code - first) as usize])
}
