//! Writing WGSL: tasks, the numbers that they compute with, and the shaders that they are assembled into.

mod linker;
pub(crate) mod number;
mod shader;
mod task;

pub(crate) use shader::{Binding, GRID_WIDTH, Place, Placed, Shader, Space, binding_count};
pub(crate) use task::{Array, Failure, THREADS, Task};

/// Statements that give `name0`, `name1` and so on the coordinates of `index` in a row-major shape. The first size is
/// left out of the text, so that batches of all sizes share a shader.
pub(crate) fn unravel(index: &str, shape: &[usize], name: &str) -> String {
    let coordinate = |axis: usize| {
        let stride: usize = shape[axis + 1..].iter().product();
        let wrap = if axis == 0 { String::new() } else { format!(" % {}u", shape[axis]) };
        format!("let {name}{axis} = ({index}) / {stride}u{wrap};\n")
    };
    (0..shape.len()).map(coordinate).collect()
}

/// The sum of each of those coordinates times its stride. A negative stride wraps.
pub(crate) fn dot(name: &str, strides: impl IntoIterator<Item = isize>) -> String {
    let terms = strides.into_iter().enumerate().filter(|&(_, stride)| stride != 0);
    terms.fold("0u".into(), |sum, (axis, stride)| format!("{sum} + {name}{axis} * {}u", stride as u32))
}

/// The same walk over fewer axes: those of size 1 go, and neighbours join where every list of strides allows it.
pub(crate) fn collapse(shape: &[usize], strides: &[Vec<isize>]) -> (Vec<usize>, Vec<Vec<isize>>) {
    let (mut sizes, mut kept): (Vec<usize>, Vec<usize>) = Default::default();
    for axis in (0..shape.len()).filter(|&axis| shape[axis] != 1) {
        let joins = |outer: usize| strides.iter().all(|own| own[outer] == own[axis].wrapping_mul(shape[axis] as isize));
        match (sizes.last_mut(), kept.last_mut()) {
            (Some(size), Some(outer)) if joins(*outer) => (*size, *outer) = (*size * shape[axis], axis),
            _ => {
                sizes.push(shape[axis]);
                kept.push(axis);
            }
        }
    }
    (sizes, strides.iter().map(|own| kept.iter().map(|&axis| own[axis]).collect()).collect())
}

pub(crate) fn signed(strides: &[usize]) -> Vec<isize> {
    strides.iter().map(|&stride| stride as isize).collect()
}
