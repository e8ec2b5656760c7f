//! The contractions of common models.

use cpu_runtime::program::{Allocation, Axis, Contraction, CpuOp, Program, Slice, Thunk, ThunkKind};
use cpu_runtime::{CpuDevice, CpuExecutable};
use executable::{Buffer, CustomCallRegistry, Signature, TargetMachineOptions};
use hlo_ir::ArrayShape;
use hlo_ir::ElementType::{self, BF16, F32, F64};

/// Several times any last-level cache.
const STREAMED_BYTES: usize = 128 << 20;

pub(crate) struct Case {
    pub(crate) name: String,
    /// Batch, rows, columns and depth.
    pub(crate) axes: [Vec<Axis>; 4],
    pub(crate) operand_type: ElementType,
    /// Whether the right operand comes from memory, like the weights of a large model.
    is_streamed: bool,
}

fn axes(list: &[[usize; 3]]) -> Vec<Axis> {
    list.iter().map(|&[size, lhs_stride, rhs_stride]| Axis { size, lhs_stride, rhs_stride }).collect()
}

impl Case {
    fn new(name: String, lists: [&[[usize; 3]]; 4]) -> Self {
        Self { name, axes: lists.map(axes), operand_type: F32, is_streamed: false }
    }

    /// `form` says of each operand whether it is transposed, as in `nt`.
    fn dot(form: &str, [m, k, n]: [usize; 3]) -> Self {
        let (row, lhs_depth) = if form.starts_with('t') { (1, m) } else { (k, 1) };
        let (column, rhs_depth) = if form.ends_with('t') { (k, 1) } else { (1, n) };
        Self::new(format!("{form}_{m}x{k}x{n}"), [&[], &[[m, row, 0]], &[[n, 0, column]], &[[k, lhs_depth, rhs_depth]]])
    }

    /// Twelve heads of 64 features, interleaved in both operands.
    fn attention_scores(queries: usize, keys: usize) -> Self {
        Self::new(
            format!("scores_{queries}x{keys}"),
            [&[[12, 64, 64]], &[[queries, 768, 0]], &[[keys, 0, 768]], &[[64, 1, 1]]],
        )
    }

    fn attention_values(queries: usize, keys: usize) -> Self {
        let lists = [[[12, queries * keys, 64]], [[queries, keys, 0]], [[64, 0, 1]], [[keys, 1, 768]]];
        Self::new(format!("values_{queries}x{keys}"), lists.each_ref().map(|list| &list[..]))
    }

    /// A square output and window, from `c` features to `f`.
    fn nhwc([size, window, stride, c, f]: [usize; 5]) -> Self {
        let line = ((size - 1) * stride + window) * c;
        let rows = [[size, stride * line, 0], [size, stride * c, 0]];
        let depth = [[window, line, window * c * f], [window, c, c * f], [c, 1, f]];
        Self::new(format!("nhwc_{size}_w{window}s{stride}_{c}to{f}"), [&[], &rows, &[[f, 0, 1]], &depth])
    }

    fn nchw([size, window, stride, c, f]: [usize; 5]) -> Self {
        let (line, area) = ((size - 1) * stride + window, window * window);
        let depth = [[c, area, line * line], [window, window, line], [window, 1, 1]];
        let columns = [[size, 0, stride * line], [size, 0, stride]];
        Self::new(format!("nchw_{size}_w{window}s{stride}_{c}to{f}"), [&[], &[[f, c * area, 0]], &columns, &depth])
    }

    /// Of a 3x3 convolution, for a batch of 16.
    fn weight_gradient([size, c, f]: [usize; 3]) -> Self {
        let line = (size + 2) * c;
        let depth = [[16, (size + 2) * line, size * size * f], [size, line, size * f], [size, c, f]];
        Self::new(
            format!("gradient_{size}_{c}to{f}"),
            [&[], &[[3, line, 0], [3, c, 0], [c, 1, 0]], &[[f, 0, 1]], &depth],
        )
    }

    fn streamed(self) -> Self {
        Self { name: self.name + "_streamed", is_streamed: true, ..self }
    }

    fn of(self, operand_type: ElementType) -> Self {
        Self { name: format!("{}_{operand_type}", self.name), operand_type, ..self }
    }

    pub(crate) fn size(&self, index: usize) -> usize {
        self.axes[index].iter().map(|axis| axis.size).product()
    }

    pub(crate) fn flops(&self) -> usize {
        2 * (0..4).map(|index| self.size(index)).product::<usize>()
    }

    fn operand(&self, stride: fn(&Axis) -> usize) -> Buffer {
        let extent = 1 + self.axes.iter().flatten().map(|axis| (axis.size - 1) * stride(axis)).sum::<usize>();
        let mut buffer = Buffer::zeroed(ArrayShape::new(self.operand_type, &[extent])).unwrap();
        // Ordinary numbers in any type.
        for (index, pair) in buffer.as_bytes_mut().chunks_mut(2).enumerate() {
            pair.copy_from_slice(&[(index * 37) as u8, 0x3f]);
        }
        buffer
    }

    /// The executable, its left operand, and the right operands to use in turn.
    pub(crate) fn load(&self) -> (CpuExecutable, Buffer, Vec<Buffer>) {
        let (lhs, rhs) = (self.operand(|axis| axis.lhs_stride), self.operand(|axis| axis.rhs_stride));
        let output_type = if self.operand_type == F64 { F64 } else { F32 };
        let output = ArrayShape::new(output_type, &[self.size(0), self.size(1), self.size(2)]);
        let slice =
            |allocation, shape: &ArrayShape| Slice { allocation, offset_bytes: 0, size_bytes: shape.size_bytes() };
        let [batch, rows, columns, depth] = self.axes.clone();
        let kind = ThunkKind::Op(CpuOp::Contraction(Box::new(Contraction {
            batch,
            rows,
            columns,
            depth,
            starts: vec![],
            lhs: slice(Allocation::Parameter(0), lhs.shape()),
            lhs_type: self.operand_type,
            rhs: slice(Allocation::Parameter(1), rhs.shape()),
            rhs_type: self.operand_type,
            output: slice(Allocation::Result(0), &output),
            output_type,
            portable: false,
            padding: Vec::new(),
            allows_winograd: false,
            epilogue: None,
        })));
        let thunks = vec![Thunk { name: self.name.clone(), kind }];
        let program = Program { thunks, temp_bytes: 0, constants: vec![], objects: vec![], kernels: vec![] };
        let signature = Signature::new(&[lhs.shape().clone(), rhs.shape().clone()], &[output], &[]).unwrap();
        let (target, registry) = (TargetMachineOptions::new("", "", ""), CustomCallRegistry::new());
        // SAFETY: the program has no code.
        let executable =
            unsafe { CpuExecutable::load(program, signature, &target.into(), &CpuDevice::new(None), &registry) }
                .unwrap();
        let copies = if self.is_streamed { STREAMED_BYTES.div_ceil(rhs.as_bytes().len()) } else { 1 };
        (executable, lhs, (0..copies).map(|_| rhs.try_clone().unwrap()).collect())
    }
}

pub(crate) fn all() -> Vec<Case> {
    let mut cases = Vec::from(["nn", "nt", "tn", "tt"].map(|form| Case::dot(form, [1024; 3])));
    cases.push(Case::dot("nn", [1024; 3]).of(F64));
    for m in [128, 16, 1] {
        cases.extend([[768, 768], [768, 3072], [3072, 768]].map(|[k, n]| Case::dot("nn", [m, k, n]).streamed()));
        cases.push(Case::dot("nt", [m, 768, 50257]).streamed());
    }
    cases.extend([1, 8, 128].map(|m| Case::dot("nn", [m, 768, 3072]).of(BF16).streamed()));
    let plain = [[256, 1024, 1024], [256; 3], [64; 3], [16; 3], [16, 128, 1024], [16, 256, 1024], [256, 1024, 10]];
    let tall = [[6272, 8, 1], [6272, 192, 1], [6272, 36, 8], [6272, 192, 8], [6272, 8, 192], [6272, 192, 192]];
    cases.extend(plain.into_iter().chain(tall).map(|sizes| Case::dot("nn", sizes)));
    cases.push(Case::dot("nt", [256, 1024, 1024]));
    cases.extend(
        [[1024, 256, 1024], [192, 6272, 192], [192, 6272, 8], [8, 6272, 8]].map(|sizes| Case::dot("tn", sizes)),
    );
    for attention in [Case::attention_scores, Case::attention_values] {
        cases.extend([attention(128, 128), attention(128, 128).of(BF16), attention(1, 256)]);
    }
    let early =
        [[112, 7, 2, 3, 64], [56, 3, 1, 64, 64], [56, 1, 1, 64, 256], [56, 1, 1, 256, 64], [28, 1, 2, 256, 512]];
    let late =
        [[28, 3, 1, 128, 128], [14, 3, 1, 256, 256], [14, 1, 1, 256, 1024], [7, 3, 1, 512, 512], [7, 1, 1, 512, 2048]];
    cases.extend(early.map(Case::nhwc));
    cases.extend(late.map(|sizes| Case::nhwc(sizes).streamed()));
    cases.extend([[56, 3, 1, 64, 64], [14, 3, 1, 256, 256], [28, 3, 2, 128, 128]].map(Case::nchw));
    cases.extend([[32, 3, 32], [16, 32, 64], [8, 64, 128]].map(Case::weight_gradient));
    cases
}
