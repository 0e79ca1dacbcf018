//! The elementwise functions that chains are made of.

use crate::activation::for_each_kind;
use crate::simd::{Arithmetic, Group, Vector};
use crate::{Activation, math};

/// Functions run on whole pieces, so that their loops have no remainders.
pub(crate) const PIECE: usize = 64;

/// A function of up to three floats. Truth is 1 and falsehood 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Function {
    Identity,
    Neg,
    Abs,
    Sign,
    Exp,
    Log,
    Sqrt,
    Reciprocal,
    Tanh,
    Sigmoid,
    Erf,
    Activate(Activation),
    Softplus,
    Floor,
    Ceil,
    Round,
    Sin,
    Cos,
    IsZero,
    IsNonZero,
    IsNan,
    IsFinite,
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Max,
    Min,
    /// The first argument times the activation's slope at the second.
    Backpropagate(Activation),
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    /// The second argument where the first is true, and the third elsewhere.
    Select,
}

/// One block of a value. A value that repeats within a piece has only that piece.
#[derive(Clone, Copy)]
pub(crate) struct Pieces {
    pub(crate) start: *const [f32; PIECE],
    /// Applied to a piece's number.
    pub(crate) mask: usize,
}

/// # Safety
/// Each argument must be valid for as many pieces as `out` has, and must not overlap it. The CPU must have `V`.
#[inline(always)]
pub(crate) unsafe fn apply<V: Vector>(function: Function, [a, b, c]: [Pieces; 3], out: &mut [[f32; PIECE]]) {
    macro_rules! map {
        (|$x:ident| $result:expr) => {
            map!(|$x, _y, _z| $result)
        };
        (|$x:ident, $y:ident| $result:expr) => {
            map!(|$x, $y, _z| $result)
        };
        (|$x:ident, $y:ident, $z:ident| $result:expr) => {{
            // As a function's arguments, the compiler knows that the pieces do not overlap.
            #[inline(always)]
            fn piece(a: &[f32; PIECE], b: &[f32; PIECE], c: &[f32; PIECE], out: &mut [f32; PIECE]) {
                for (((out, &$x), &$y), &$z) in out.iter_mut().zip(a).zip(b).zip(c) {
                    *out = $result;
                }
            }
            for (at, out) in out.iter_mut().enumerate() {
                // SAFETY: the caller vouches for the arguments.
                unsafe {
                    piece(&*a.start.add(at & a.mask), &*b.start.add(at & b.mask), &*c.start.add(at & c.mask), out)
                }
            }
        }};
    }
    // For what the compiler would not vectorise well.
    macro_rules! vectors {
        (|$($x:ident),*| $result:expr) => {
            for (at, out) in out.iter_mut().enumerate() {
                let [$($x,)* ..] = [a, b, c].map(|pieces| pieces.start.wrapping_add(at & pieces.mask).cast::<f32>());
                for first in (0..PIECE).step_by(4 * V::LANES) {
                    let offsets = [0, 1, 2, 3].map(|vector| first + vector * V::LANES);
                    // SAFETY: the caller vouches for the arguments and for the CPU.
                    unsafe {
                        $(let $x = Group::<V, 4>::load($x, offsets, V::LANES);)*
                        $result.store(out.as_mut_ptr(), offsets, V::LANES);
                    }
                }
            }
        };
    }
    match function {
        Function::Identity => map!(|x| x),
        Function::Neg => map!(|x| -x),
        Function::Abs => map!(|x| x.abs()),
        Function::Sign => map!(|x| if x.abs() > 0.0 { 1f32.copysign(x) } else { x }),
        Function::Exp => vectors!(|x| math::exp(x)),
        Function::Log => vectors!(|x| math::log(x)),
        Function::Sqrt => map!(|x| x.sqrt()),
        Function::Reciprocal => map!(|x| 1.0 / x),
        Function::Tanh => vectors!(|x| math::tanh(x)),
        Function::Sigmoid => vectors!(|x| math::sigmoid(x)),
        Function::Erf => vectors!(|x| math::erf(x)),
        Function::Activate(kind) => for_each_kind!(kind, |KIND| vectors!(|x| KIND.values(x))),
        Function::Softplus => vectors!(|x| math::softplus(x)),
        Function::Floor => map!(|x| x.floor()),
        Function::Ceil => map!(|x| x.ceil()),
        Function::Round => map!(|x| x.round_ties_even()),
        Function::Sin => map!(|x| x.sin()),
        Function::Cos => map!(|x| x.cos()),
        Function::IsZero => map!(|x| truth(x == 0.0)),
        Function::IsNonZero => map!(|x| truth(x != 0.0)),
        Function::IsNan => map!(|x| truth(x.is_nan())),
        Function::IsFinite => map!(|x| truth(x.is_finite())),
        Function::Add => map!(|x, y| x + y),
        Function::Sub => map!(|x, y| x - y),
        Function::Mul => map!(|x, y| x * y),
        Function::Div => map!(|x, y| x / y),
        Function::Pow => map!(|x, y| x.powf(y)),
        Function::Max => map!(|x, y| if x > y || x.is_nan() { x } else { y }),
        Function::Min => map!(|x, y| if x < y || x.is_nan() { x } else { y }),
        Function::Backpropagate(kind) => for_each_kind!(kind, |KIND| vectors!(|dy, x| KIND.gradients(dy, x))),
        Function::Equal => map!(|x, y| truth(x == y)),
        Function::NotEqual => map!(|x, y| truth(x != y)),
        Function::Less => map!(|x, y| truth(x < y)),
        Function::LessOrEqual => map!(|x, y| truth(x <= y)),
        Function::Greater => map!(|x, y| truth(x > y)),
        Function::GreaterOrEqual => map!(|x, y| truth(x >= y)),
        Function::Select => vectors!(|holds, x, y| holds.select_greater(x.like(0.0), x, y)),
    }
}

#[inline(always)]
fn truth(holds: bool) -> f32 {
    if holds { 1.0 } else { 0.0 }
}
