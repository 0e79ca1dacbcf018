//! The reference interpreter: plain code for every primitive and element type, and the oracle for other back ends.
//!
//! Floats are computed in `f64` and rounded once per node. Integers are exact, and wrap.

mod elementwise;
mod indexing;
mod matmul;
mod movement;
mod norm;
mod number;
mod reduce;
mod roi_align;
mod softmax;
mod update;
mod window;

use std::collections::HashMap;

use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::ops::check;
use crate::{Builder, Error, Graph, Op, Problem, RandomStream, Result, Value, rewrite};
use number::with_number;

/// Tensors by name.
pub type Tensors = HashMap<String, Tensor>;

/// What a run gives.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Results {
    /// The graph's outputs.
    pub outputs: Tensors,
    /// The new values of the parameters that the graph updates.
    pub updates: Tensors,
}

/// Runs every node of a graph. Inputs and parameters that it does not name are ignored.
pub fn run(graph: &Graph, inputs: &Tensors, parameters: &Tensors) -> Result<Results> {
    let mut uses = graph.use_counts();
    let mut live: HashMap<Value, Tensor> = HashMap::new();
    for node in graph.nodes() {
        let types = graph.types(&node.outputs);
        let results = match &node.op {
            Op::Input(name) => vec![look_up(inputs, name, &types[0])?],
            Op::Parameter(name) => vec![look_up(parameters, name, &types[0])?],
            op => {
                let operands: Vec<&Tensor> = node.inputs.iter().map(|input| &live[input]).collect();
                evaluate(op, &operands, &types).map_err(|problem| graph.error_at(node, problem))?
            }
        };
        live.extend(node.outputs.iter().copied().zip(results).filter(|(output, _)| uses[output.index()] > 0));
        for input in &node.inputs {
            uses[input.index()] -= 1;
            if uses[input.index()] == 0 {
                live.remove(input);
            }
        }
    }
    let collect = |list: &[(String, Value)]| list.iter().map(|(name, x)| (name.clone(), live[x].clone())).collect();
    Ok(Results { outputs: collect(graph.outputs()), updates: collect(graph.updates()) })
}

fn look_up(tensors: &Tensors, name: &str, expected: &TensorType) -> Result<Tensor> {
    let tensor = tensors.get(name).ok_or_else(|| Error::Missing { name: name.into() })?;
    if tensor.ty() != *expected {
        return Err(Error::Mismatch { name: name.into(), expected: expected.clone(), got: tensor.ty() });
    }
    Ok(tensor.clone())
}

/// Computes one node. [`Graph::error_at`] adds the node's name to a problem.
pub fn evaluate(op: &Op, inputs: &[&Tensor], output_types: &[TensorType]) -> Result<Vec<Tensor>, Problem> {
    let input_types: Vec<TensorType> = inputs.iter().map(|input| input.ty()).collect();
    check::outputs(op, &input_types, output_types)?;
    if output_types.iter().all(|ty| ty.count() == 0) {
        return Ok(output_types.iter().map(|ty| Tensor::zeros(ty.dtype, ty.shape.clone())).collect());
    }
    let ty = &output_types[0];
    let single = match op {
        Op::Input(name) | Op::Parameter(name) => return Err(Problem::Invalid(format!("`{name}` has no value here"))),
        Op::Constant(tensor) => tensor.clone(),
        Op::Unary(kind) => elementwise::unary(*kind, inputs[0], ty),
        Op::Binary(kind) => elementwise::binary(*kind, inputs[0], inputs[1], ty)?,
        Op::Compare(kind) => with_number!(inputs[0].dtype(), elementwise::compare(*kind, inputs[0], inputs[1], ty)),
        Op::Where => with_number!(ty.dtype, elementwise::select(inputs[0], inputs[1], inputs[2], ty)),
        Op::Cast(dtype) => inputs[0].cast(*dtype),
        Op::StopGradient | Op::Reshape { .. } => inputs[0].reshape(ty.shape.clone())?,
        Op::Transpose { perm } => movement::transpose(inputs[0], perm, &ty.shape),
        Op::Broadcast { shape } => movement::broadcast(inputs[0], shape),
        Op::Slice { starts, steps, shape } => movement::slice(inputs[0], starts, steps, shape),
        Op::SliceGrad { starts, steps, .. } => with_number!(ty.dtype, movement::unslice(inputs[0], starts, steps, ty)),
        Op::Concat { axis } => movement::concat(inputs, *axis, ty)?,
        Op::Gather { axis } => indexing::gather(inputs[0], inputs[1], *axis, ty)?,
        Op::GatherGrad { axis, .. } => with_number!(ty.dtype, indexing::gather_grad(inputs[0], inputs[1], *axis, ty))?,
        Op::GatherElements { axis } => indexing::gather_elements(inputs[0], inputs[1], *axis)?,
        Op::ScatterElements { axis, reduction } => {
            with_number!(ty.dtype, indexing::scatter_elements(inputs[0], inputs[1], inputs[2], *axis, *reduction))?
        }
        Op::Reduce { kind, .. } => with_number!(ty.dtype, reduce::reduce(*kind, inputs[0], ty)),
        Op::ArgReduce { kind, axis, last } => {
            with_number!(inputs[0].dtype(), reduce::arg_reduce(*kind, inputs[0], *axis, *last, ty))
        }
        Op::TopK { kind, axis, .. } => with_number!(inputs[0].dtype(), reduce::top_k(*kind, inputs[0], *axis, ty)),
        Op::CumSum { axis, exclusive, reverse } => {
            with_number!(ty.dtype, reduce::cumsum(inputs[0], *axis, *exclusive, *reverse))
        }
        Op::MatMul => with_number!(ty.dtype, matmul::matmul(inputs[0], inputs[1], ty)),
        Op::Conv(geometry) => with_number!(ty.dtype, window::conv(geometry, inputs[0], inputs[1], ty)),
        Op::ConvGradInput { geometry, .. } => {
            with_number!(ty.dtype, window::conv_grad_input(geometry, inputs[0], inputs[1], ty))
        }
        Op::ConvGradWeight(geometry) => {
            with_number!(ty.dtype, window::conv_grad_weight(geometry, inputs[0], inputs[1], ty))
        }
        Op::MaxPool(window) => return Ok(with_number!(ty.dtype, window::max_pool(window, inputs[0], ty))),
        Op::MaxPoolGrad { window, .. } => window::max_pool_grad(window, inputs[0], inputs[1].values()?, ty),
        Op::SumPool(window) => window::sum_pool(window, inputs[0], ty),
        Op::SumPoolGrad { window, .. } => window::sum_pool_grad(window, inputs[0], ty),
        Op::RoiAlign(grid) => roi_align::roi_align(grid, check::operands(inputs)?, ty),
        Op::RoiAlignGrad { grid, .. } => roi_align::roi_align_grad(grid, check::operands(inputs)?, ty),
        Op::BatchNorm { eps } => return Ok(norm::batch_norm(*eps, check::operands(inputs)?)),
        Op::BatchNormGrad { eps } => return Ok(norm::batch_norm_grad(*eps, check::operands(inputs)?)),
        Op::Normalize { eps } => return Ok(norm::normalize(*eps, inputs[0], &output_types[1])),
        Op::NormalizeGrad => norm::normalize_grad(inputs[0], inputs[1], inputs[2]),
        Op::Softmax => softmax::softmax(inputs[0]),
        Op::LogSoftmax => softmax::log_softmax(inputs[0]),
        Op::CrossEntropy { smoothing } => softmax::cross_entropy(*smoothing, inputs[0], inputs[1].values()?, ty)?,
        Op::CrossEntropyGrad { smoothing } => {
            softmax::cross_entropy_grad(*smoothing, inputs[0], inputs[1], inputs[2].values()?)?
        }
        Op::Random { salt, .. } => {
            let (stream, first) = (RandomStream::new(inputs[0].values()?[0], *salt), inputs[1].to_vec::<u64>()[0]);
            Tensor::from_fn(ty.shape.clone(), |index| stream.uniform(first.wrapping_add(index as u64))).cast(ty.dtype)
        }
        Op::Update(rule) => return Ok(update::update(*rule, inputs)),
        Op::CatchUp(rule) => return Ok(update::catch_up(*rule, inputs)),
        Op::Host(function) => return function.call(inputs),
        Op::RmsNormalize { .. }
        | Op::RmsNormalizeGrad
        | Op::Attention(_)
        | Op::AttentionGrad(_)
        | Op::Rotary
        | Op::LinearCrossEntropy { .. }
        | Op::LinearCrossEntropyGrad { .. } => {
            let problem = |error: Error| error.problem().cloned().unwrap_or(Problem::Invalid(error.to_string()));
            return run_twin(op, inputs).map_err(problem);
        }
    };
    Ok(vec![single])
}

/// A fused primitive is defined by its twin.
fn run_twin(op: &Op, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let b = Builder::new();
    let results = op.decomposed(&b, &Vec::from_iter(inputs.iter().map(|&input| b.constant(input.clone()))))?;
    results.iter().enumerate().try_for_each(|(at, &result)| b.output(&at.to_string(), result))?;
    let outputs = run(&b.finish(), &Tensors::new(), &Tensors::new())?.outputs;
    Ok((0..results.len()).map(|at| outputs[&at.to_string()].clone()).collect())
}

/// The same graph with `f64` in place of every floating-point type, in its inputs and parameters too.
pub fn to_f64(graph: &Graph) -> Result<Graph> {
    let widen = |dtype: DType| if dtype.is_float() { DType::F64 } else { dtype };
    rewrite(graph, |b, node, inputs| {
        let ty = TensorType::new(widen(graph.dtype(node.outputs[0])), graph.shape(node.outputs[0]));
        let widened = match &node.op {
            Op::Input(name) => b.input(name, ty)?,
            Op::Parameter(name) => b.parameter(name, ty)?,
            Op::Constant(tensor) => b.constant(tensor.cast(ty.dtype)),
            Op::Cast(_) => b.cast(inputs[0], ty.dtype)?,
            Op::Random { salt, .. } => b.random(ty, inputs[0], *salt, inputs[1])?,
            _ => return Ok(None),
        };
        Ok(Some(vec![widened]))
    })
}
