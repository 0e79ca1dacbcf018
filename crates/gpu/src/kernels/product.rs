//! One product for every matrix product and convolution: `c(z, m, n)` is the sum over `k` of `a(z, m, k) * b(z, n, k)`.
//!
//! The factors are address expressions, so a convolution needs no im2col buffer (an implicit GEMM). What is done with a
//! sum is a statement, so an epilogue or the optimizer's update comes with it.

use onnxfit_graph::Binary;
use onnxfit_tensor::DType;

use super::Generator;
use super::fold::{Accumulator, Finish, Fold};
use crate::wgsl::{Array, Task, number};

/// With fewer columns, a tile would be mostly padding. Depthwise convolutions have one.
const LEAST_TILED_COLUMNS: usize = 4;

pub(super) struct Factor {
    pub array: Array,
    /// Whether neighbours in memory are neighbouring terms `k`, rather than rows `r`.
    pub along_terms: bool,
    /// Whether those come in fours that start at multiples of 4, and are all inside the image or all outside.
    pub in_quads: bool,
    /// Statements that give the position `at` of `(z, r, k)`, and whether it `is_inside`.
    pub address: String,
}

impl Factor {
    /// Defines `name(z, r, k)`, which is zero where `bounds` does not hold. It gives four neighbours if asked to.
    pub fn define(&self, task: &mut Task, name: &str, bounds: &str, in_quads: bool) {
        let elements = format!("{name}_elements");
        let ty = if in_quads { "vec4f" } else { number::type_of(self.array.dtype) };
        if in_quads {
            task.read_quads(&elements, &self.array)
        } else {
            task.read(&elements, &self.array)
        };
        task.function(format!(
            "fn {name}(z: u32, r: u32, k: u32) -> {ty} {{
                {}
                var value = {ty}();
                if is_inside & {bounds} {{ value = {elements}(at); }}
                return value;
            }}",
            self.address
        ));
    }
}

pub(super) struct Product<'a> {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub factors: [Factor; 2],
    /// What the addresses and the store call.
    pub base: Task,
    /// Gives the statements that store the `value` of `(z, m, n)`, and binds what those need.
    pub store: &'a dyn Fn(&Generator, &mut Task) -> String,
}

impl Product<'_> {
    pub fn define_store(&self, g: &Generator, task: &mut Task) {
        let (store, ty) = ((self.store)(g, task), number::type_of(self.factors[0].array.dtype));
        task.functions.extend(self.base.functions.iter().cloned());
        task.function(format!("fn store(z: u32, m: u32, n: u32, value: {ty}) {{\n{store}\n}}"));
    }

    /// Where results are numbered, it is by row, then by `z`, then by column: the order of a channels-last image.
    pub fn coordinates(&self, number: &str) -> [String; 3] {
        let (batch, columns) = (self.batch, self.columns);
        [
            format!("{number} / {columns}u % {batch}u"),
            format!("{number} / {}u", batch * columns),
            format!("{number} % {columns}u"),
        ]
    }

    /// Stores the `total` of each line of a fold.
    pub fn store_total(&self, g: &Generator, task: &mut Task) -> String {
        self.define_store(g, task);
        format!("store({}, total);", self.coordinates("line").join(", "))
    }
}

impl Generator<'_> {
    pub(super) fn product(&mut self, product: Product) {
        let Product { batch, rows, columns, depth, .. } = product;
        let dtype = product.factors[0].array.dtype;
        if dtype == DType::F32 && columns >= LEAST_TILED_COLUMNS {
            return self.tiled(&product);
        }
        let mut task = product.base.clone();
        product.factors[0].define(&mut task, "left", "true", false);
        product.factors[1].define(&mut task, "right", "true", false);
        let [z, m, n] = product.coordinates("line");
        let term = number::binary(Binary::Mul, dtype, &format!("left({z}, {m}, k)"), &format!("right({z}, {n}, k)"));
        let fold = Fold::new(batch * rows * columns, depth, batch == 1 && product.factors[0].along_terms);
        let store = |g: &Generator, task: &mut Task| product.store_total(g, task);
        self.fold(fold, &Accumulator::of(Binary::Add, dtype), task, &term, Finish::Once(&store));
    }
}
