//! Random well-typed modules as text.
//!
//! Each module has one right answer, to the bit, although its floats use all their precision. An elementwise op rounds
//! as IEEE 754 says, and a clamp after it keeps the numbers within ±7 and a product from fusing with a sum. Before a sum
//! whose order is the compiler's choice, the terms are rounded to as many binary places as let it be exact in any order.

use std::fmt::Write;

use helio::OptPreset;

use crate::support::Random;

const TYPES: [&str; 10] = ["f32", "f32", "f32", "s32", "s32", "bf16", "f64", "s64", "u8", "f16"];
const SIZES: [usize; 16] = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 12, 16, 17, 33, 64, 130];

/// The most multiplications in one dot, which the interpreter must get through too.
const MAX_PRODUCTS: usize = 6_000_000;

#[derive(Clone)]
struct Array {
    name: String,
    ty: &'static str,
    dims: Vec<usize>,
}

impl Array {
    fn shape(&self) -> String {
        shape(self.ty, &self.dims)
    }

    fn is_float(&self) -> bool {
        self.ty.contains('f')
    }

    fn count(&self) -> usize {
        self.dims.iter().product()
    }
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

fn shape(ty: &str, dims: &[usize]) -> String {
    format!("{ty}[{}]", list(dims, ","))
}

fn tuple_shape(arrays: &[Array]) -> String {
    format!("({})", list(arrays.iter().map(Array::shape), ", "))
}

fn names(arrays: &[Array]) -> String {
    list(arrays.iter().map(|array| &array.name), ", ")
}

struct Generator {
    random: Random,
    preset: OptPreset,
    max_elements: usize,
    finished: String,
    body: String,
    pool: Vec<Array>,
    depth: usize,
    name_count: usize,
}

/// A module with one right answer under `preset`, for arguments within ±7.
pub(crate) fn module(seed: u64, op_count: usize, preset: OptPreset) -> String {
    let mut random = Random::new(seed);
    let max_elements = random.pick(&[60, 600, 600, 6000, 100_000]);
    let mut generator = Generator {
        random,
        preset,
        max_elements,
        finished: String::new(),
        body: String::new(),
        pool: Vec::new(),
        depth: 0,
        name_count: 0,
    };
    let parameters: Vec<Array> = (0..3).map(|number| generator.parameter(number)).collect();
    generator.pool.clone_from(&parameters);
    (0..op_count).for_each(|_| generator.grow());
    let (mut results, mut aliases) = (Vec::new(), Vec::new());
    for (number, parameter) in parameters.iter().enumerate() {
        if generator.random.one_in(2) {
            aliases.push(format!("{{{}}}: ({number}, {{}}, may-alias)", results.len()));
            results.push(generator.like(parameter.ty, &parameter.dims));
        }
    }
    results.extend([generator.pool[generator.pool.len() - 1].clone(), generator.any(), generator.any()]);
    let Generator { finished, body, .. } = generator;
    let root = format!("ROOT result = {} tuple({})", tuple_shape(&results), names(&results));
    format!(
        "HloModule random, input_output_alias={{{}}}\n{finished}ENTRY main {{\n{body}  {root}\n}}\n",
        aliases.join(", ")
    )
}

impl Generator {
    fn name(&mut self) -> String {
        self.name_count += 1;
        format!("v{}", self.name_count)
    }

    fn line(&mut self, shape: &str, op: &str) -> String {
        let name = self.name();
        writeln!(self.body, "  {name} = {shape} {op}").unwrap();
        name
    }

    fn emit(&mut self, ty: &'static str, dims: &[usize], op: String) -> Array {
        Array { name: self.line(&shape(ty, dims), &op), ty, dims: dims.to_vec() }
    }

    fn elements(&mut self, tuple: &str, like: &[Array]) -> Vec<Array> {
        like.iter()
            .enumerate()
            .map(|(at, like)| self.emit(like.ty, &like.dims, format!("get-tuple-element({tuple}), index={at}")))
            .collect()
    }

    fn dims(&mut self, rank: usize) -> Vec<usize> {
        let mut dims: Vec<usize> =
            (0..rank).map(|_| if self.random.one_in(80) { 0 } else { self.random.pick(&SIZES) }).collect();
        if self.max_elements > 10_000 && rank > 0 {
            dims[self.random.below(rank)] *= self.random.pick(&[1, 8, 31, 600]);
        }
        while dims.iter().map(|&size| size.max(1)).product::<usize>() > self.max_elements {
            let largest = dims.iter_mut().max().unwrap();
            *largest = largest.div_ceil(2);
        }
        dims
    }

    fn parameter(&mut self, number: usize) -> Array {
        let (ty, rank) = (self.random.pick(&TYPES), self.random.below(4));
        let dims = self.dims(rank);
        self.emit(ty, &dims, format!("parameter({number})"))
    }

    fn scalar(&mut self, ty: &'static str, value: i64) -> Array {
        self.emit(ty, &[], format!("constant({})", if ty == "u8" { value.abs() } else { value }))
    }

    fn any(&mut self) -> Array {
        let recent = if self.random.one_in(3) { self.pool.len() } else { self.pool.len().min(3) };
        self.pool[self.pool.len() - 1 - self.random.below(recent)].clone()
    }

    fn bounded(&mut self, x: Array) -> Array {
        let (low, high) = (self.scalar(x.ty, if x.ty == "u8" { 0 } else { -7 }), self.scalar(x.ty, 7));
        let x = self.emit(x.ty, &x.dims, format!("clamp({}, {}, {})", low.name, x.name, high.name));
        // This preset may keep a narrow float in `f32`, unless it is told to round.
        let bits = match (self.preset, x.ty) {
            (OptPreset::FastRuntime, "bf16") => "exponent_bits=8, mantissa_bits=7",
            (OptPreset::FastRuntime, "f16") => "exponent_bits=5, mantissa_bits=10",
            _ => return x,
        };
        self.emit(x.ty, &x.dims, format!("reduce-precision({}), {bits}", x.name))
    }

    fn with_constant(&mut self, op: &str, x: &Array, value: f64) -> Array {
        let constant = self.emit(x.ty, &x.dims, format!("constant({value})"));
        self.emit(x.ty, &x.dims, format!("{op}({}, {})", x.name, constant.name))
    }

    /// Rounds `x` so that an `f32` holds any sum of `term_count` products of `factor_count` such numbers.
    fn summable(&mut self, x: Array, term_count: usize, factor_count: u32) -> Array {
        if !x.is_float() {
            return x;
        }
        // Three bits of each factor are before the point. More than 12 after it would overflow an `f16` below.
        let bits = f32::MANTISSA_DIGITS.saturating_sub(term_count.next_power_of_two().ilog2()) / factor_count;
        let scale = f64::from(1 << bits.saturating_sub(3).min(12));
        let scaled = self.with_constant("multiply", &x, scale);
        let rounded = self.emit(x.ty, &x.dims, format!("round-nearest-even({})", scaled.name));
        self.with_constant("multiply", &rounded, scale.recip())
    }

    /// Brings a sum back within bounds. A clamp alone would hide most errors in a long one.
    fn shrunk(&mut self, sum: Array, term_count: usize) -> Array {
        let shrunk = match sum.is_float() {
            true => self.with_constant("multiply", &sum, 0.25 / term_count.isqrt().next_power_of_two() as f64),
            false => self.with_constant("remainder", &sum, 7.0),
        };
        self.bounded(shrunk)
    }

    /// Some earlier value, made to fit.
    fn like(&mut self, ty: &'static str, dims: &[usize]) -> Array {
        let fitting: Vec<Array> = self.pool.iter().filter(|array| array.dims == dims).cloned().collect();
        let mut x = if fitting.is_empty() || self.random.one_in(6) { self.any() } else { self.random.pick(&fitting) };
        let count: usize = dims.iter().product();
        if x.count() == 0 {
            x = self.scalar(x.ty, 1);
        }
        if x.dims != dims {
            let (copies, length) = (count.div_ceil(x.count()), x.count());
            x = self.emit(x.ty, &[length], format!("reshape({})", x.name));
            x = self.emit(x.ty, &[copies, length], format!("broadcast({}), dimensions={{1}}", x.name));
            x = self.emit(x.ty, &[copies * length], format!("reshape({})", x.name));
            x = self.emit(x.ty, &[count], format!("slice({}), slice={{[0:{count}]}}", x.name));
            x = self.emit(x.ty, dims, format!("reshape({})", x.name));
        }
        if x.ty == ty {
            return x;
        }
        let (x, is_unsigned) = (self.bounded(x), ty == "u8");
        let x = if is_unsigned && x.ty != "u8" { self.emit(x.ty, dims, format!("abs({})", x.name)) } else { x };
        self.emit(ty, dims, format!("convert({})", x.name))
    }

    fn combiner(&mut self, ty: &str, op: &str) -> String {
        let name = self.name();
        writeln!(self.finished, "{name} {{\n  a = {ty}[] parameter(0)\n  b = {ty}[] parameter(1)\n  ROOT r = {op}\n}}")
            .unwrap();
        name
    }

    /// A combiner with its identity.
    fn monoid(&mut self, ty: &'static str) -> (String, Array) {
        let (op, identity) =
            self.random.pick(&[("add", 0), ("add", 0), ("maximum", if ty == "u8" { 0 } else { -7 }), ("minimum", 7)]);
        (self.combiner(ty, &format!("{ty}[] {op}(a, b)")), self.scalar(ty, identity))
    }

    /// A computation from a tuple like `inputs`.
    fn computation(&mut self, inputs: &[Array], root: impl FnOnce(&mut Self, &[Array]) -> String) -> String {
        let (name, outer) = (self.name(), (std::mem::take(&mut self.body), std::mem::take(&mut self.pool)));
        let parameter = self.line(&tuple_shape(inputs), "parameter(0)");
        let inputs = self.elements(&parameter, inputs);
        self.pool.clone_from(&inputs);
        self.depth += 1;
        let root = root(self, &inputs);
        self.depth -= 1;
        writeln!(self.finished, "{name} {{\n{}  ROOT root = {root}\n}}", self.body).unwrap();
        (self.body, self.pool) = outer;
        name
    }

    /// Grows the computation, and returns values like `like`: new ones, or inputs in the same or another place.
    fn successors(&mut self, like: &[Array]) -> Vec<Array> {
        (0..self.random.below(5)).for_each(|_| self.grow());
        like.iter().map(|like| self.like(like.ty, &like.dims)).collect()
    }

    fn grow(&mut self) {
        let x = self.any();
        let new = match self.random.below(if self.depth < 2 { 20 } else { 17 }) {
            0..=3 => self.elementwise(x),
            4..=8 => self.movement(x),
            9 | 10 => self.reduction(x),
            11 if self.max_elements > 10_000 && self.depth == 0 => self.layer(x.ty),
            11 => self.dot(x),
            12 => self.convolution(x.ty),
            13..=15 => self.indexed(x),
            16 => self.sort(x),
            _ => return self.control_flow(),
        };
        if new.count() <= 4 * self.max_elements {
            self.pool.push(new);
        }
    }

    fn elementwise(&mut self, x: Array) -> Array {
        let y = self.like(x.ty, &x.dims);
        let result = match self.random.pick(&["add", "subtract", "multiply", "maximum", "minimum", "select", "iota"]) {
            "select" => {
                let direction = self.random.pick(&["LT", "GE", "EQ", "NE"]);
                let (choice, z) = (
                    self.emit("pred", &x.dims, format!("compare({}, {}), direction={direction}", x.name, y.name)),
                    self.like(x.ty, &x.dims),
                );
                self.emit(x.ty, &x.dims, format!("select({}, {}, {})", choice.name, z.name, x.name))
            }
            "iota" if x.dims.is_empty() => y,
            "iota" => {
                let dimension = self.random.below(x.dims.len());
                self.emit("s32", &x.dims, format!("iota(), iota_dimension={dimension}"))
            }
            op => self.emit(x.ty, &x.dims, format!("{op}({}, {})", x.name, y.name)),
        };
        self.bounded(result)
    }

    fn movement(&mut self, x: Array) -> Array {
        let (rank, mut dims, name) = (x.dims.len(), x.dims.clone(), &x.name);
        let (order, dim) = (self.random.permutation(rank), self.random.below(rank.max(1)));
        let op = match if rank == 0 { 0 } else { self.random.below(7) } {
            0 if rank < 4 => {
                let at = self.random.below(rank + 1);
                dims.insert(at, self.random.pick(&SIZES[..12]));
                format!("broadcast({name}), dimensions={{{}}}", list((0..=rank).filter(|&dim| dim != at), ","))
            }
            0 | 1 => {
                dims = order.iter().map(|&dim| x.dims[dim]).collect();
                format!("transpose({name}), dimensions={{{}}}", list(&order, ","))
            }
            2 => {
                dims = order.iter().map(|&dim| x.dims[dim]).collect();
                if dim > 0 {
                    dims[dim - 1] *= dims.remove(dim);
                }
                format!("reshape({name})")
            }
            3 => format!("reverse({name}), dimensions={{{}}}", list(&order[dim..], ",")),
            4 => {
                let ranges = dims.iter_mut().map(|size| {
                    let (start, stride) = (self.random.below(*size / 2 + 1), self.random.pick(&[1, 1, 1, 2, 3, 5]));
                    let limit = *size - self.random.below((*size - start) / 2 + 1);
                    *size = (limit - start).div_ceil(stride);
                    format!("[{start}:{limit}:{stride}]")
                });
                format!("slice({name}), slice={{{}}}", list(ranges, ", "))
            }
            5 => {
                let value = self.like(x.ty, &[]);
                let paddings = dims.iter_mut().map(|size| {
                    let least = if *size > 2 { -1 } else { 0 };
                    let (low, high, interior) = (
                        self.random.between(least, 2),
                        self.random.between(least, 2),
                        self.random.pick(&[0, 0, 0, 1, 2]),
                    );
                    *size = ((*size + size.saturating_sub(1) * interior) as i64 + low + high) as usize;
                    format!("{low}_{high}_{interior}")
                });
                format!("pad({name}, {}), padding={}", value.name, list(paddings, "x"))
            }
            _ => {
                let mut pieces = vec![x.clone()];
                for _ in 0..self.random.pick(&[1, 1, 2, 5]) {
                    dims[dim] = self.random.pick(&[x.dims[dim], 1, 3]);
                    pieces.push(self.like(x.ty, &dims));
                }
                dims[dim] = pieces.iter().map(|piece| piece.dims[dim]).sum();
                format!("concatenate({}), dimensions={{{dim}}}", names(&pieces))
            }
        };
        self.emit(x.ty, &dims, op)
    }

    fn reduction(&mut self, x: Array) -> Array {
        let (rank, (combiner, init)) = (x.dims.len(), self.monoid(x.ty));
        let x = self.summable(x.clone(), x.count(), 1);
        if rank > 0 && self.random.one_in(3) {
            return self.window(x, &combiner, &init);
        }
        let reduced = &self.random.permutation(rank)[self.random.below(rank.max(1))..];
        let kept: Vec<usize> = (0..rank).filter(|dim| !reduced.contains(dim)).collect();
        let dims: Vec<usize> = kept.iter().map(|&dim| x.dims[dim]).collect();
        let total = self.emit(
            x.ty,
            &dims,
            format!("reduce({}, {}), dimensions={{{}}}, to_apply={combiner}", x.name, init.name, list(reduced, ",")),
        );
        let total = self.shrunk(total, reduced.iter().map(|&dim| x.dims[dim]).product());
        if self.random.one_in(2) {
            return total;
        }
        self.pool.push(total.clone());
        let spread =
            self.emit(x.ty, &x.dims, format!("broadcast({}), dimensions={{{}}}", total.name, list(&kept, ",")));
        let centred = self.emit(x.ty, &x.dims, format!("subtract({}, {})", x.name, spread.name));
        self.bounded(centred)
    }

    fn window(&mut self, x: Array, combiner: &str, init: &Array) -> Array {
        let mut dims = x.dims.clone();
        let cumulative =
            self.random.one_in(3).then(|| self.random.below(dims.len())).filter(|&dim| (1..300).contains(&dims[dim]));
        let [mut sizes, mut strides, mut paddings]: [Vec<String>; 3] = Default::default();
        for (dim, length) in dims.iter_mut().enumerate() {
            let (size, stride, low, high) = match cumulative {
                Some(along) if along == dim && self.random.one_in(2) => (*length, 1, *length - 1, 0),
                Some(along) if along == dim => (*length, 1, 0, *length - 1),
                Some(_) => (1, 1, 0, 0),
                None => {
                    (1 + self.random.below(3), 1 + self.random.below(2), self.random.below(2), self.random.below(2))
                }
            };
            *length = (*length + low + high).checked_sub(size).map_or(0, |room| room / stride + 1);
            sizes.push(size.to_string());
            strides.push(stride.to_string());
            paddings.push(format!("{low}_{high}"));
        }
        let window = format!("size={} stride={} pad={}", sizes.join("x"), strides.join("x"), paddings.join("x"));
        let result = self.emit(
            x.ty,
            &dims,
            format!("reduce-window({}, {}), window={{{window}}}, to_apply={combiner}", x.name, init.name),
        );
        self.shrunk(result, cumulative.map_or(1, |dim| x.dims[dim]))
    }

    fn dot(&mut self, x: Array) -> Array {
        let order = self.random.permutation(x.dims.len());
        let (contracting, rest) = order.split_at(self.random.below(3).min(order.len()));
        let (batch, _) = rest.split_at(self.random.below(2).min(rest.len()));
        let columns = self.random.pick(&SIZES).min((MAX_PRODUCTS / x.count().max(1)).max(1));
        let sizes: Vec<usize> = batch.iter().chain(contracting).map(|&dim| x.dims[dim]).chain([columns]).collect();
        let places = self.random.permutation(sizes.len());
        let mut rhs_dims = sizes.clone();
        places.iter().zip(&sizes).for_each(|(&place, &size)| rhs_dims[place] = size);
        let free = (0..x.dims.len()).filter(|dim| !batch.contains(dim) && !contracting.contains(dim));
        let dims: Vec<usize> = batch.iter().copied().chain(free).map(|dim| x.dims[dim]).chain([columns]).collect();
        let (y, (rhs_batch, rhs_contracting)) =
            (self.like(x.ty, &rhs_dims), places[..places.len() - 1].split_at(batch.len()));
        let [a, b, c, d] = [batch, contracting, rhs_batch, rhs_contracting].map(|dims| list(dims, ","));
        let attributes = format!(
            "lhs_batch_dims={{{a}}}, lhs_contracting_dims={{{b}}}, rhs_batch_dims={{{c}}}, rhs_contracting_dims={{{d}}}"
        );
        let depth = contracting.iter().map(|&dim| x.dims[dim]).product();
        let [x, y] = [x, y].map(|factor| self.summable(factor, depth, 2));
        let product = self.emit(x.ty, &dims, format!("dot({}, {}), {attributes}", x.name, y.name));
        self.shrunk(product, depth)
    }

    /// A matrix product that spans several tiles, blocks and threads, with a bias and users that can be its epilogue.
    fn layer(&mut self, ty: &'static str) -> Array {
        let mut sizes = [(); 3].map(|()| self.random.pick(&[1, 19, 50, 97, 130, 261, 530, 1100]));
        while sizes.iter().product::<usize>() > MAX_PRODUCTS || sizes[0] * sizes[2] > self.max_elements {
            sizes[self.random.below(3)] /= 2;
        }
        let [rows, depth, columns] = sizes.map(|size| size.max(1));
        let [(lhs, lhs_dim), (rhs, rhs_dim)] = [rows, columns].map(|free| {
            let contracted = self.random.below(2);
            let factor = self.like(ty, &if contracted == 0 { [depth, free] } else { [free, depth] });
            (self.summable(factor, depth + 1, 2).name, contracted)
        });
        let (dims, attributes) =
            ([rows, columns], format!("lhs_contracting_dims={{{lhs_dim}}}, rhs_contracting_dims={{{rhs_dim}}}"));
        let mut sum = self.emit(ty, &dims, format!("dot({lhs}, {rhs}), {attributes}"));
        // A narrow product might or might not be rounded before the bias is added.
        if !["bf16", "f16"].contains(&ty) {
            let along = self.random.below(2);
            let bias = self.like(ty, &dims[along..=along]);
            let bias = self.summable(bias, depth + 1, 2);
            let bias = self.emit(ty, &dims, format!("broadcast({}), dimensions={{{along}}}", bias.name));
            sum = self.emit(ty, &dims, format!("add({}, {})", sum.name, bias.name));
        }
        let activation = self.shrunk(sum, depth);
        self.elementwise(activation)
    }

    fn convolution(&mut self, ty: &'static str) -> Array {
        let (feature_groups, batch_groups) = self.random.pick(&[(1, 1), (1, 1), (2, 1), (8, 1), (1, 2)]);
        let [batch, inputs, outputs] = [&[1, 2][..], &[1, 3, 8], &[1, 4, 17]].map(|sizes| self.random.pick(sizes));
        let [size, stride, dilation, spread] = [3, 2, 2, 2].map(|most| 1 + self.random.below(most));
        let (length, low, high, reversed) =
            (5 + self.random.below(7), self.random.between(-1, 2), self.random.between(0, 1), self.random.below(2));
        let positions = (((length - 1) * spread + 1) as i64 + low + high - ((size - 1) * dilation + 1) as i64)
            .div_euclid(stride as i64)
            + 1;
        let features = outputs * feature_groups * batch_groups;
        let mut arranged = |labels: &str, sizes: [usize; 4]| {
            let order = if self.random.one_in(2) { vec![0, 2, 3, 1] } else { self.random.permutation(4) };
            (list(order.iter().map(|&at| &labels[at..=at]), ""), order.iter().map(|&at| sizes[at]).collect::<Vec<_>>())
        };
        let (input_labels, input) = arranged("bf01", [batch * batch_groups, inputs * feature_groups, length, 6]);
        let (kernel_labels, kernel) = arranged("io01", [inputs, features, size, 2]);
        let (output_labels, output) = arranged("bf01", [batch, features, positions.max(0) as usize, 5]);
        let operands = [self.like(ty, &input), self.like(ty, &kernel)];
        let depth = inputs * size * 2;
        let operands = operands.map(|factor| self.summable(factor, depth, 2));
        let window = format!(
            "size={size}x2 stride={stride}x1 pad={low}_{high}x0_0 lhs_dilate={spread}x1 rhs_dilate={dilation}x1 rhs_reversal={reversed}x0"
        );
        let groups = format!("feature_group_count={feature_groups}, batch_group_count={batch_groups}");
        let labels = format!("{input_labels}_{kernel_labels}->{output_labels}");
        let result = self.emit(
            ty,
            &output,
            format!("convolution({}), window={{{window}}}, dim_labels={labels}, {groups}", names(&operands)),
        );
        self.shrunk(result, depth)
    }

    /// A dynamic slice, a gather, or the update that is the inverse of either.
    fn indexed(&mut self, x: Array) -> Array {
        if x.count() == 0 || x.dims.is_empty() {
            return x;
        }
        let (rank, index_type) = (x.dims.len(), self.random.pick(&["s32", "s32", "s64", "u8"]));
        let mut sizes: Vec<usize> =
            x.dims.iter().map(|&size| self.random.pick(&[1, size, size, size.div_ceil(2)])).collect();
        if self.random.one_in(2) {
            let starts = names(&(0..rank).map(|_| self.like(index_type, &[])).collect::<Vec<_>>());
            if self.random.one_in(3) {
                return self.emit(
                    x.ty,
                    &sizes,
                    format!("dynamic-slice({}, {starts}), dynamic_slice_sizes={{{}}}", x.name, list(&sizes, ",")),
                );
            }
            let update = self.like(x.ty, &sizes);
            return self.emit(x.ty, &x.dims, format!("dynamic-update-slice({}, {}, {starts})", x.name, update.name));
        }
        let order = self.random.permutation(rank);
        let (batching, rest) = order.split_at(usize::from(rank > 1 && self.random.one_in(3)));
        let mapped = &rest[..1 + self.random.below(rest.len())];
        batching.iter().for_each(|&dim| sizes[dim] = 1);
        let collapsed: Vec<usize> = (0..rank).filter(|dim| sizes[*dim] == 1 && !batching.contains(dim)).collect();
        let rows = batching.first().map_or_else(|| self.random.pick(&[1, 2, 5, 19]), |&dim| x.dims[dim]);
        let mut dims: Vec<usize> = sizes.iter().copied().filter(|&size| size > 1).collect();
        let row_dim = self.random.below(dims.len() + 1);
        dims.insert(row_dim, rows);
        let indices = self.like(index_type, &[rows, mapped.len()]).name;
        let [window, collapsed, mapped, batching, in_indices] = [
            &(0..dims.len()).filter(|&dim| dim != row_dim).collect::<Vec<_>>()[..],
            &collapsed,
            mapped,
            batching,
            &[0][..batching.len()],
        ]
        .map(|dims| format!("{{{}}}", list(dims, ",")));
        if self.random.one_in(2) {
            let batching = format!("operand_batching_dims={batching}, start_indices_batching_dims={in_indices}");
            let attributes =
                format!("offset_dims={window}, collapsed_slice_dims={collapsed}, start_index_map={mapped}, {batching}");
            return self.emit(
                x.ty,
                &dims,
                format!(
                    "gather({}, {indices}), {attributes}, index_vector_dim=1, slice_sizes={{{}}}",
                    x.name,
                    list(&sizes, ",")
                ),
            );
        }
        let op = self.random.pick(&["add(a, b)", "copy(b)", "subtract(b, a)"]);
        let (updates, combiner) = (self.like(x.ty, &dims), self.combiner(x.ty, &format!("{}[] {op}", x.ty)));
        let batching = format!("input_batching_dims={batching}, scatter_indices_batching_dims={in_indices}");
        let attributes = format!(
            "update_window_dims={window}, inserted_window_dims={collapsed}, scatter_dims_to_operand_dims={mapped}, {batching}"
        );
        let result = self.emit(
            x.ty,
            &x.dims,
            format!(
                "scatter({}, {indices}, {}), {attributes}, index_vector_dim=1, to_apply={combiner}",
                x.name, updates.name
            ),
        );
        self.bounded(result)
    }

    fn sort(&mut self, x: Array) -> Array {
        if x.dims.is_empty() || x.count() > 6000 {
            return x;
        }
        let (name, ty, dimension) = (self.name(), x.ty, self.random.below(x.dims.len()));
        let parameters = format!(
            "a = {ty}[] parameter(0)\n  b = {ty}[] parameter(1)\n  i = s32[] parameter(2)\n  j = s32[] parameter(3)"
        );
        let [p, q] = if x.is_float() { ["floor(a)", "floor(b)"] } else { ["multiply(a, a)", "multiply(b, b)"] };
        let keys = format!("p = {ty}[] {p}\n  q = {ty}[] {q}");
        let root = self.random.pick(&[
            "compare(a, b), direction=LT",
            "compare(b, a), direction=LT",
            "compare(p, q), direction=GT",
        ]);
        writeln!(self.finished, "{name} {{\n  {parameters}\n  {keys}\n  ROOT r = pred[] {root}\n}}").unwrap();
        let operands = [x.clone(), self.emit("s32", &x.dims, format!("iota(), iota_dimension={dimension}"))];
        let sorted = self.line(
            &tuple_shape(&operands),
            &format!("sort({}), dimensions={{{dimension}}}, is_stable=true, to_apply={name}", names(&operands)),
        );
        let elements = self.elements(&sorted, &operands);
        let chosen = self.random.pick(&elements);
        self.bounded(chosen)
    }

    fn control_flow(&mut self) {
        let state = [self.scalar("s32", 0), self.any(), self.any(), self.any()];
        let (shape, tuple) =
            (tuple_shape(&state), self.line(&tuple_shape(&state), &format!("tuple({})", names(&state))));
        let mut transition = |is_loop: bool| {
            self.computation(&state, |this, inputs| {
                let (one, rest) = (this.scalar("s32", 1), this.successors(&inputs[1..]));
                let counter =
                    if is_loop { this.emit("s32", &[], format!("add({}, {})", inputs[0].name, one.name)) } else { one };
                format!("{shape} tuple({}, {})", counter.name, names(&rest))
            })
        };
        let (body, other) = (transition(true), transition(false));
        let op = match self.random.below(4) {
            0 => format!("call({tuple}), to_apply={body}"),
            1 => format!(
                "conditional({}, {tuple}, {tuple}, {tuple}), branch_computations={{{body}, {other}, {body}}}",
                self.like("s32", &[]).name
            ),
            _ => {
                let condition = self.computation(&state, |this, inputs| {
                    let trips = this.random.pick(&[0, 1, 2, 3, 3, 9]);
                    let (limit, direction) = (this.scalar("s32", trips), this.random.pick(&["LT", "NE"]));
                    format!("pred[] compare({}, {}), direction={direction}", inputs[0].name, limit.name)
                });
                format!("while({tuple}), condition={condition}, body={body}")
            }
        };
        let result = self.line(&shape, &op);
        let elements = self.elements(&result, &state);
        self.pool.extend_from_slice(&elements[1..]);
    }
}
