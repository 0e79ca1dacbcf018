//! Elementwise operations, reductions and matrix products.

use onnxfit_tensor::DType;

use super::Builder;
use crate::ops::check;
use crate::{Binary, Compare, Extreme, Op, Reduce, Result, Unary, Value};

macro_rules! shorthands {
    ($family:ident $operands:tt: $($method:ident $kind:ident),*) => {
        $(shorthands!(@one $family $operands $method $kind);)*
    };
    (@one $family:ident ($($operand:ident),*) $method:ident $kind:ident) => {
        #[doc = concat!("Applies [`", stringify!($family), "::", stringify!($kind), "`].")]
        pub fn $method(&self, $($operand: Value),*) -> Result<Value> {
            self.op(Op::$family($family::$kind), &[$($operand),*])
        }
    };
}

impl Builder {
    shorthands!(Unary(x): neg Neg, abs Abs, sign Sign, exp Exp, log Log, sqrt Sqrt, reciprocal Reciprocal, tanh Tanh,
        sigmoid Sigmoid, erf Erf, relu Relu, softplus Softplus, floor Floor, ceil Ceil, round Round, sin Sin, cos Cos,
        not Not, is_finite IsFinite);
    shorthands!(Binary(x, y): add Add, sub Sub, mul Mul, div Div, pow Pow, max Max, min Min, and And, or Or);
    shorthands!(Compare(x, y): equal Equal, not_equal NotEqual, less Less, less_or_equal LessOrEqual, greater Greater,
        greater_or_equal GreaterOrEqual);

    /// A function of each element.
    pub fn unary(&self, kind: Unary, x: Value) -> Result<Value> {
        self.op(Op::Unary(kind), &[x])
    }

    /// A function of each pair of elements.
    pub fn binary(&self, kind: Binary, x: Value, y: Value) -> Result<Value> {
        self.op(Op::Binary(kind), &[x, y])
    }

    /// A comparison of each pair of elements.
    pub fn compare(&self, kind: Compare, x: Value, y: Value) -> Result<Value> {
        self.op(Op::Compare(kind), &[x, y])
    }

    /// `x + term`.
    pub fn add_scalar(&self, x: Value, term: f64) -> Result<Value> {
        self.add(x, self.scalar_like(x, term))
    }

    /// `x * factor`.
    pub fn mul_scalar(&self, x: Value, factor: f64) -> Result<Value> {
        if factor == 1.0 { Ok(x) } else { self.mul(x, self.scalar_like(x, factor)) }
    }

    /// `x * x`.
    pub fn square(&self, x: Value) -> Result<Value> {
        self.mul(x, x)
    }

    /// `if_true` where `condition` holds, and `if_false` elsewhere.
    pub fn select(&self, condition: Value, if_true: Value, if_false: Value) -> Result<Value> {
        self.op(Op::Where, &[condition, if_true, if_false])
    }

    /// `x` where `condition` holds, and zero elsewhere.
    pub fn mask(&self, condition: Value, x: Value) -> Result<Value> {
        self.select(condition, x, self.scalar_like(x, 0.0))
    }

    /// `x` in another element type.
    pub fn cast(&self, x: Value, dtype: DType) -> Result<Value> {
        if self.dtype(x) == dtype { Ok(x) } else { self.op(Op::Cast(dtype), &[x]) }
    }

    /// `x`, with no gradient flowing back through it.
    pub fn stop_gradient(&self, x: Value) -> Result<Value> {
        self.op(Op::StopGradient, &[x])
    }

    /// Reduces `axes`, given in any order, to size 1. With no axes, nothing is reduced.
    pub fn reduce(&self, kind: Reduce, x: Value, axes: &[usize]) -> Result<Value> {
        self.check("Reduce", &[x], |ty| axes.iter().try_for_each(|&axis| check::axis(ty, axis)))?;
        let shape = self.shape(x);
        let axes: Vec<usize> = (0..shape.len()).filter(|axis| axes.contains(axis) && shape[*axis] != 1).collect();
        if axes.is_empty() { Ok(x) } else { self.op(Op::Reduce { kind, axes }, &[x]) }
    }

    /// The sum over `axes`, which keep size 1.
    pub fn sum(&self, x: Value, axes: &[usize]) -> Result<Value> {
        self.reduce(Reduce::Sum, x, axes)
    }

    /// The mean over `axes`, which keep size 1.
    pub fn mean(&self, x: Value, axes: &[usize]) -> Result<Value> {
        let sum = self.sum(x, axes)?;
        let count = (self.count(x) / self.count(sum).max(1)) as f64;
        if self.dtype(x).is_float() {
            self.mul_scalar(sum, count.recip())
        } else {
            self.div(sum, self.scalar_like(x, count))
        }
    }

    /// The sum of all elements, with no axes.
    pub fn sum_all(&self, x: Value) -> Result<Value> {
        self.reshape(self.sum(x, &Vec::from_iter(0..self.rank(x)))?, [])
    }

    /// The mean of all elements, with no axes.
    pub fn mean_all(&self, x: Value) -> Result<Value> {
        self.reshape(self.mean(x, &Vec::from_iter(0..self.rank(x)))?, [])
    }

    /// Sums over the axes along which `shape` was broadcast to give the shape of `x`.
    pub fn sum_to(&self, x: Value, shape: &[usize]) -> Result<Value> {
        let added = self.rank(x).saturating_sub(shape.len());
        let axes: Vec<usize> = (0..self.rank(x)).filter(|&axis| axis < added || shape[axis - added] == 1).collect();
        self.reshape(self.sum(x, &axes)?, shape)
    }

    /// The position of the first (or `last`) extreme along `axis`, which keeps size 1.
    pub fn arg_reduce(&self, kind: Extreme, x: Value, axis: usize, last: bool) -> Result<Value> {
        self.op(Op::ArgReduce { kind, axis, last }, &[x])
    }

    /// The positions of the `k` most extreme elements along `axis`, in order.
    pub fn top_k(&self, kind: Extreme, x: Value, axis: usize, k: usize) -> Result<Value> {
        self.op(Op::TopK { kind, axis, k }, &[x])
    }

    /// Running sums along `axis`.
    pub fn cumsum(&self, x: Value, axis: usize, exclusive: bool, reverse: bool) -> Result<Value> {
        self.op(Op::CumSum { axis, exclusive, reverse }, &[x])
    }

    /// The matrix product, by NumPy's rules for vectors and for broadcasting.
    pub fn matmul(&self, x: Value, y: Value) -> Result<Value> {
        let (left, right) = (self.shape(x), self.shape(y));
        let (left_batch, rows) = left[..left.len().saturating_sub(1)].split_at(left.len().saturating_sub(2));
        let (right_batch, right_matrix) = right.split_at(right.len().saturating_sub(2));
        let (batch, k) = self.check("MatMul", &[x, y], |ty| {
            check::min_rank(ty, 1)?;
            check::min_rank(&self.ty(y), 1)?;
            check::inner_sizes(left[left.len() - 1], right_matrix[0])?;
            Ok((check::broadcast(left_batch, right_batch)?, right_matrix[0]))
        })?;
        let columns = &right_matrix[1..];
        let (m, n) = (rows.iter().product::<usize>(), columns.iter().product());
        let operands = if right_batch.iter().all(|&size| size == 1) {
            [self.reshape(x, [left_batch.iter().product::<usize>() * m, k])?, self.reshape(y, [k, n])?]
        } else {
            [self.broadcast(x, [&batch[..], &[m, k]].concat())?, self.broadcast(y, [&batch[..], &[k, n]].concat())?]
        };
        self.reshape(self.op(Op::MatMul, &operands)?, [&batch, rows, columns].concat())
    }
}
