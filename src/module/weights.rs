//! Arguments that are bound before compiling.

use bytes::Bytes;
use executable::{BUFFER_ALIGNMENT, BufferBytes, Parameters, Wanted};
use hlo_ir::Literal;

use super::Module;
use crate::{Buffer, Error};

impl Module {
    /// Turns parameters into constants, so that calls pass only the others, in their old order. The names are those
    /// that [`Signature::bind`](crate::Signature::bind) takes, and the error lists all that are left over or misshapen.
    ///
    /// The module and its executables share the buffers' memory if that starts at a multiple of 64 bytes, as Helio's own
    /// does. Other memory is copied once. But a CPU executable has its own packed copy of the weights of products, unless
    /// `CompileOptions::with_weight_packing` turns that off. With several devices, all get the same weights.
    ///
    /// ```
    /// use helio::{Buffer, Module};
    ///
    /// let module = Module::from_text("e { w = f32[2] parameter(0)  x = f32[2] parameter(1)  y = multiply(w, x) }")?;
    /// let module = module.with_weights([("w", Buffer::from_slice(&[2], &[0.5f32, 2.0])?)])?;
    /// assert_eq!(module.signature().parameter_name(0), Some("x"));
    /// # Ok::<(), helio::Error>(())
    /// ```
    pub fn with_weights(self, weights: impl IntoIterator<Item = (impl AsRef<str>, Buffer)>) -> Result<Self, Error> {
        let literals = place(&Parameters::of(&self.signature()), weights)?;
        self.with_literals(&literals)
    }

    /// `literals` has an element for each parameter.
    pub(super) fn with_literals(self, literals: &[Option<Literal>]) -> Result<Self, Error> {
        if literals.iter().all(Option::is_none) {
            return Ok(self);
        }
        let signature = self.signature();
        let shapes = literals
            .iter()
            .zip(signature.parameters())
            .map(|(literal, own)| literal.as_ref().map_or(own, Literal::shape));
        signature.check_arguments(shapes)?;
        Self::verified(hlo_ir::bind_parameters(self.0, literals))
    }
}

/// The weight of each parameter, if it has one.
pub(super) fn place(
    parameters: &Parameters,
    weights: impl IntoIterator<Item = (impl AsRef<str>, Buffer)>,
) -> Result<Vec<Option<Literal>>, Error> {
    let placed = parameters.place(weights, Wanted::Some, |parameter, weight| parameter.misfit(weight.shape()))?;
    placed.into_iter().map(|weight| weight.map(literal).transpose()).collect()
}

fn literal(weight: Buffer) -> Result<Literal, Error> {
    // Otherwise each executable would make an aligned copy of its own when it is loaded.
    let is_aligned = weight.as_bytes().as_ptr().addr().is_multiple_of(BUFFER_ALIGNMENT);
    let (shape, weight) = (weight.shape().clone(), if is_aligned { weight } else { weight.try_clone()? });
    Ok(Literal::from_bytes(&shape, Bytes::from_owner(BufferBytes(weight))).expect("a buffer has the size of its shape"))
}
