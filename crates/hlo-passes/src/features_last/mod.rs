//! Lays out the images of a convolutional network with their features innermost, whatever layout the module has.
//!
//! With the features innermost, a window is a few contiguous runs that the GEMM reads in place, weights can be packed
//! ahead, a depthwise convolution fills its vectors, and Winograd's method applies. So a convolution whose features come
//! first becomes one with its features last, between two transposes. The second transposition then [sinks](sink) through
//! the ops that use it, until it meets the first transposition of the next convolution, and both vanish. Transposes remain
//! only where images enter and leave the network.

mod sink;

use hlo_ir::{ArrayShape, Computation, Convolution, Dims, ElementType, InstrId, Instruction, Module, Op};

use self::sink::{Moved, Sinker, inverse, transposed};
use crate::emit::rewrite_planned;
use crate::log::log_decision;
use crate::node::Node;
use crate::{PassError, PassOptions};

/// Fewer features leave vectors partly empty.
const MIN_FEATURES: usize = 16;
/// A network with fewer convolutions gains less than the transposes at its two ends cost.
const MIN_CONVOLUTIONS: usize = 3;
/// Weights that are not constant are rearranged only if each is multiplied this often.
const MIN_USES_OF_A_WEIGHT: usize = 128;
/// One convolution gains enough by itself if it has these sizes and can use Winograd's method.
const MIN_WINOGRAD_FEATURES: usize = 32;
const MIN_WINOGRAD_PIXELS: usize = 512;
const MIN_WINOGRAD_SIDE: usize = 7;

pub(crate) fn run(module: Module, options: PassOptions) -> Result<Module, PassError> {
    if !options.target.prefers_features_last {
        return Ok(module);
    }
    let plans = module.computations().iter().map(|computation| plan(computation, options)).collect();
    let mut sinker = Sinker::default();
    rewrite_planned(module, plans, |_, (id, is_chosen): (InstrId, bool), instruction, operands| {
        if id.index() == 0 {
            sinker = Sinker::default();
        }
        Ok(match &instruction.op {
            Op::Convolution(convolution) if is_mostly_weights(convolution, operands, instruction.array()) => None,
            Op::Convolution(convolution) if is_chosen || operands.iter().any(|&node| sinker.moved(node).is_some()) => {
                log_decision!(
                    "features_last",
                    instruction.name,
                    "rewritten",
                    "its network is faster with the features last"
                );
                let moved = with_features_last(convolution, operands, instruction.array(), &sinker);
                Some(sinker.restore(moved))
            }
            _ => sinker.sink(instruction, operands),
        })
    })
}

/// Tells for each instruction whether it is a convolution that changes its layout. There are no entries if none does.
fn plan(computation: &Computation, options: PassOptions) -> Vec<Option<(InstrId, bool)>> {
    let is_candidate = |&id: &InstrId| suits(&computation[id]) || suits_winograd(computation, id, options);
    let candidates: Vec<InstrId> = computation.iter().map(|(id, _)| id).filter(is_candidate).collect();
    let mut plans = vec![None; computation.instructions().len()];
    if candidates.is_empty() {
        return plans;
    }
    // Instructions between which images flow belong to one network, which is named by one of its members.
    let mut leaders: Vec<usize> = (0..plans.len()).collect();
    let find = |leaders: &mut [usize], mut member: usize| {
        while leaders[member] != member {
            (leaders[member], member) = (leaders[leaders[member]], leaders[member]);
        }
        member
    };
    let is_image = |id: InstrId| {
        let is_splat = matches!(&computation[id].op, Op::Broadcast { dimensions } if dimensions.len() < 3);
        computation[id].shape.as_array().is_some_and(|array| array.rank() >= 3) && !is_splat
    };
    for (id, instruction) in computation.iter().filter(|(id, _)| is_image(*id)) {
        for &operand in instruction.operands.iter().filter(|&&operand| is_image(operand)) {
            let [user, operand] = [id, operand].map(|id| find(&mut leaders, id.index()));
            leaders[user] = operand;
        }
    }
    let mut counts = vec![0; plans.len()];
    candidates.iter().for_each(|id| counts[find(&mut leaders, id.index())] += 1);
    for id in candidates {
        if counts[find(&mut leaders, id.index())] >= MIN_CONVOLUTIONS || suits_winograd(computation, id, options) {
            plans[id.index()] = Some((id, true));
        }
    }
    if plans.iter().any(Option::is_some) {
        computation.iter().for_each(|(id, _)| _ = plans[id.index()].get_or_insert((id, false)));
    }
    plans
}

/// Whether an instruction is a convolution to many features, which come between its batch and its pixels.
fn suits(instruction: &Instruction) -> bool {
    let Op::Convolution(convolution) = &instruction.op else { return false };
    let Convolution { input_batch, input_feature, output_batch, output_feature, batch_group_count, .. } = **convolution;
    let dims = instruction.array().dims();
    [input_batch, input_feature, output_batch, output_feature, batch_group_count] == [0, 1, 0, 1, 1]
        && dims.len() > 2
        && dims[1] >= MIN_FEATURES
        && [1, dims[1]].contains(&convolution.feature_group_count)
}

fn suits_winograd(computation: &Computation, id: InstrId, options: PassOptions) -> bool {
    let Instruction { op: Op::Convolution(convolution), operands, .. } = &computation[id] else { return false };
    let (&[height, width], input) = (&convolution.output_spatial[..], computation[operands[0]].array()) else {
        return false;
    };
    let [images, height, width, outputs] = [convolution.output_batch, height, width, convolution.output_feature]
        .map(|dim| computation[id].array().dims()[dim]);
    let is_plain =
        |dim: &hlo_ir::WindowDim| (dim.size, dim.stride, dim.base_dilation, dim.window_dilation) == (3, 1, 1, 1);
    options.may_round_differently(&convolution.precision)
        && input.element_type() == ElementType::F32
        && convolution.feature_group_count * convolution.batch_group_count == 1
        && [convolution.input_feature, convolution.output_feature] != [3; 2]
        && convolution.window.iter().all(is_plain)
        && [input.dims()[convolution.input_feature], outputs]
            .iter()
            .all(|&count| count >= MIN_WINOGRAD_FEATURES && count.is_multiple_of(MIN_FEATURES))
        && height.min(width) >= MIN_WINOGRAD_SIDE
        && images * height * width >= MIN_WINOGRAD_PIXELS
}

/// Whether rearranging the windows of weights, or of their gradient, in each execution would take longer than it saves.
fn is_mostly_weights(convolution: &Convolution, operands: &[Node<'_>], result: &ArrayShape) -> bool {
    let (mut kernel, features) = (operands[1], result.dims()[convolution.output_feature].max(1));
    let [window, of_result] = [kernel.array(), result.clone()].map(|array| array.element_count() / features);
    let taps = |spatial: &Dims, dims: &[usize]| spatial.iter().map(|&dim| dims[dim]).product::<usize>();
    // The gradient of weights sums over the images, so its batch comes after its features.
    let is_weight_gradient = convolution.input_batch > convolution.input_feature;
    let (uses, taps) = match is_weight_gradient {
        true => (window, taps(&convolution.output_spatial, result.dims())),
        false => (of_result, taps(&convolution.kernel_spatial, &kernel.dims())),
    };
    while let Op::Convert | Op::Reshape | Op::Transpose { .. } = kernel.op() {
        kernel = kernel.operand(0);
    }
    let is_grouped = convolution.feature_group_count * convolution.batch_group_count > 1;
    taps > 1 && uses < MIN_USES_OF_A_WEIGHT && !is_grouped && !matches!(kernel.op(), Op::Constant(_))
}

/// Emits a convolution over images with their features last.
///
/// The gradient of a convolution's weights is a convolution too, whose batch is the features of an image. Its result has
/// those last, unless it is depthwise. Putting it back in order then moves elements only within one filter.
fn with_features_last<'e>(
    original: &Convolution,
    operands: &[Node<'e>],
    result: &ArrayShape,
    sinker: &Sinker,
) -> Moved<'e> {
    let rank = result.rank();
    let is_innermost =
        |node: Node<'e>, dim: usize| sinker.moved(node).is_some_and(|moved| moved.places[dim] == rank - 1);
    let is_gradient = original.input_batch > original.input_feature
        && (is_innermost(operands[0], original.input_batch)
            || is_innermost(operands[1], original.kernel_output_feature));
    let Convolution {
        input_batch,
        input_feature,
        kernel_input_feature,
        kernel_output_feature,
        output_batch,
        output_feature,
        ..
    } = *original;
    let around =
        |first: usize, spatial: &[usize], last: usize| -> Dims { [&[first], spatial, &[last]].concat().into() };
    let after = |spatial: &[usize], pair: [usize; 2]| -> Dims { [spatial, &pair].concat().into() };
    let orders = match is_gradient {
        true => [
            around(input_feature, &original.input_spatial, input_batch),
            around(kernel_input_feature, &original.kernel_spatial, kernel_output_feature),
            match original.batch_group_count {
                1 => around(output_feature, &original.output_spatial, output_batch),
                _ => after(&original.output_spatial, [output_batch, output_feature]),
            },
        ],
        false => [
            around(input_batch, &original.input_spatial, input_feature),
            after(&original.kernel_spatial, [kernel_input_feature, kernel_output_feature]),
            around(output_batch, &original.output_spatial, output_feature),
        ],
    };
    let [input, kernel, output] = orders.each_ref().map(|order| inverse(order));
    let renumbered = |dims: &Dims, places: &Dims| dims.iter().map(|&dim| places[dim]).collect();
    let convolution = Convolution {
        input_batch: input[input_batch],
        input_feature: input[input_feature],
        input_spatial: renumbered(&original.input_spatial, &input),
        kernel_input_feature: kernel[kernel_input_feature],
        kernel_output_feature: kernel[kernel_output_feature],
        kernel_spatial: renumbered(&original.kernel_spatial, &kernel),
        output_batch: output[output_batch],
        output_feature: output[output_feature],
        output_spatial: renumbered(&original.output_spatial, &output),
        ..original.clone()
    };
    let operands = [0, 1].map(|side| transposed(operands[side], &orders[side]));
    let shape =
        ArrayShape::new(result.element_type(), &orders[2].iter().map(|&dim| result.dims()[dim]).collect::<Dims>());
    Moved { node: operands[0].emitter().push(Op::Convolution(Box::new(convolution)), &operands, shape), places: output }
}
