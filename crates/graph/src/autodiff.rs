//! Reverse-mode differentiation, which adds ordinary nodes to the graph.

use std::collections::HashMap;

use crate::fusion::Fusion;
use crate::{Builder, Error, Graph, Node, Op, Problem, Result, SpelledOutActivation, SpelledOutNorm, Value};

/// A gradient for each operand of a node. One that is `None`, or left off the end, is zero.
pub(crate) type Gradients = Vec<Option<Value>>;

/// What a gradient rule sees of its node.
pub(crate) struct Backward<'a> {
    pub b: &'a Builder,
    pub inputs: &'a [Value],
    pub outputs: &'a [Value],
    /// The gradient of the first output.
    pub dy: Value,
    /// By operand: whether its gradient is needed.
    pub wanted: &'a [bool],
}

impl Backward<'_> {
    /// Calls `rule` with the position and the value of each operand whose gradient is needed.
    pub fn each(&self, rule: impl Fn(usize, Value) -> Result<Value>) -> Result<Gradients> {
        let gradient = |(index, &input): (usize, &Value)| self.wanted[index].then(|| rule(index, input)).transpose();
        self.inputs.iter().enumerate().map(gradient).collect()
    }

    pub fn no_gradient(&self, op: &'static str) -> Error {
        self.b.error(op, self.inputs, Problem::NoGradient)
    }
}

/// Adds the gradients of `loss`, summed over its elements, with respect to any values `wrt`.
///
/// A gradient is `None` if the loss does not depend on that value, or only through steps such as comparisons,
/// rounding and [`Op::StopGradient`].
pub fn gradients(b: &Builder, loss: Value, wrt: &[Value]) -> Result<Vec<Option<Value>>> {
    differentiate(b, loss, wrt, Some(&b.with_graph(|graph| graph.live_use_counts(Some(loss)))))
}

/// As [`gradients`], with no fused primitives, whose gradients cannot be differentiated in turn.
pub fn unfused_gradients(b: &Builder, loss: Value, wrt: &[Value]) -> Result<Vec<Option<Value>>> {
    differentiate(b, loss, wrt, None)
}

/// Layers are fused only if it is known how often each value is read.
fn differentiate(b: &Builder, loss: Value, wrt: &[Value], uses: Option<&[usize]>) -> Result<Gradients> {
    if !b.dtype(loss).is_float() {
        return Err(b.error("Gradient", &[loss], Problem::DType { expected: "floating-point", got: b.dtype(loss) }));
    }
    let mut active = b.with_graph(|graph| dependents(graph, wrt));
    let mut found: Gradients = vec![None; active.len()];
    if active[loss.index()] {
        found[loss.index()] = Some(b.full_like(loss, 1.0)?);
    }
    let mut pieces: HashMap<Value, Vec<Piece>> = HashMap::new();
    for index in (0..=b.with_graph(|graph| graph.producer_index(loss))).rev() {
        let node = b.with_graph(|graph| graph.nodes()[index].clone());
        b.named(node.name.clone(), || {
            for (output, pieces) in node.outputs.iter().filter_map(|output| pieces.remove_entry(output)) {
                for share in join(b, pieces, &b.shape(output))? {
                    accumulate(b, &mut found[output.index()], share)?;
                }
            }
            let fusion = uses.zip(found[node.outputs[0].index()]).and_then(|(uses, dy)| {
                let fusion = b.with_graph(|graph| Fusion::ending_in(graph, &node, uses))?;
                let is_wanted = |value: &Value| wrt.contains(value);
                let fits = !fusion.skipped.iter().any(is_wanted) && !fusion.fixed.iter().any(|x| active[x.index()]);
                fits.then_some((fusion, dy))
            });
            if let Some((fusion, dy)) = fusion {
                return propagate_fused(b, &fusion, dy, &mut active, &mut found);
            }
            match Piece::of(b, &node, &found).filter(|_| active[node.inputs[0].index()]) {
                Some(piece) => pieces.entry(node.inputs[0]).or_default().push(piece),
                None => match shortcut(b, &node, wrt, &found)? {
                    Some((x, share)) if active[x.index()] => accumulate(b, &mut found[x.index()], share)?,
                    _ => propagate(b, &node, &active, &mut found)?,
                },
            }
            Ok(())
        })?;
    }
    Ok(wrt.iter().map(|value| found[value.index()]).collect())
}

/// By value: whether it is a float that varies with any of `sources`.
fn dependents(graph: &Graph, sources: &[Value]) -> Vec<bool> {
    let mut active = vec![false; graph.value_count()];
    for &source in sources {
        active[source.index()] = graph.dtype(source).is_float();
    }
    spread(graph, graph.nodes(), &mut active);
    active
}

fn spread(graph: &Graph, nodes: &[Node], active: &mut [bool]) {
    for node in nodes {
        if node.inputs.iter().any(|input| active[input.index()]) {
            let carriers = match &node.op {
                Op::StopGradient => &[],
                Op::Host(function) if function.stops_gradient => &[],
                Op::BatchNorm { .. } => &node.outputs[..1],
                _ => &node.outputs[..],
            };
            carriers.iter().for_each(|&output| active[output.index()] = graph.dtype(output).is_float());
        }
    }
}

/// Builds the fused form of some nodes, and takes their result's gradient back through that instead.
fn propagate_fused(
    b: &Builder,
    fusion: &Fusion,
    dy: Value,
    active: &mut Vec<bool>,
    found: &mut Gradients,
) -> Result<()> {
    let first = b.with_graph(|graph| graph.nodes().len());
    let result = (fusion.build)(b, &|value| value)?;
    let nodes = b.with_graph(|graph| {
        active.resize(graph.value_count(), false);
        spread(graph, &graph.nodes()[first..], active);
        graph.nodes()[first..].to_vec()
    });
    found.resize(active.len(), None);
    found[result.index()] = Some(dy);
    nodes.iter().rev().try_for_each(|node| propagate(b, node, active, found))
}

/// The gradient of the input of a spelled-out activation or normalisation in one step, unless that of an inner value
/// is wanted too.
fn shortcut(b: &Builder, node: &Node, wrt: &[Value], found: &Gradients) -> Result<Option<(Value, Value)>> {
    let Some(dy) = found[node.outputs[0].index()] else { return Ok(None) };
    let is_unwanted = |inner: &[Value]| !inner.iter().any(|value| wrt.contains(value));
    let activation = b.with_graph(|graph| SpelledOutActivation::ending_in(graph, node));
    let activation = activation.filter(|activation| is_unwanted(&activation.inner));
    if let Some((rule, x)) = activation.and_then(|activation| activation.kind.gradient_rule().zip(Some(activation.x))) {
        return Ok(Some((x, b.binary(rule, dy, x)?)));
    }
    let norm = b.with_graph(|graph| SpelledOutNorm::ending_in(graph, node));
    let Some(norm) = norm.filter(|norm| is_unwanted(&norm.inner)) else { return Ok(None) };
    Ok(Some((norm.x, b.op(Op::NormalizeGrad, &[dy, node.outputs[0], b.reciprocal(node.inputs[1])?])?)))
}

/// Adds a node's share to the gradients of its operands.
fn propagate(b: &Builder, node: &Node, active: &[bool], found: &mut Gradients) -> Result<()> {
    let wanted: Vec<bool> = node.inputs.iter().map(|input| active[input.index()]).collect();
    if !wanted.contains(&true) {
        return Ok(());
    }
    let later_output_has_gradient = node.outputs[1..].iter().any(|output| found[output.index()].is_some());
    if later_output_has_gradient && !matches!(node.op, Op::BatchNorm { .. }) {
        return Err(b.error(node.op.name(), &node.inputs, Problem::NoGradient));
    }
    let Some(dy) = found[node.outputs[0].index()] else { return Ok(()) };
    let shares =
        node.op.gradient(&Backward { b, inputs: &node.inputs, outputs: &node.outputs, dy, wanted: &wanted })?;
    for (&input, share) in node.inputs.iter().zip(shares) {
        let Some(share) = share else { continue };
        accumulate(b, &mut found[input.index()], b.sum_to(share, &b.shape(input))?)?;
    }
    Ok(())
}

fn accumulate(b: &Builder, total: &mut Option<Value>, share: Value) -> Result<()> {
    *total = Some(total.map_or(Ok(share), |earlier| b.add(earlier, share))?);
    Ok(())
}

/// The gradient of a range along one axis of a value.
///
/// Padding each such piece to the whole and adding them up would make a sequence that is cut into its steps cost the
/// square of its length. So pieces wait until all are known, and neighbours are concatenated.
struct Piece {
    axis: usize,
    start: usize,
    end: usize,
    gradient: Value,
}

impl Piece {
    fn of(b: &Builder, node: &Node, found: &Gradients) -> Option<Self> {
        let Op::Slice { starts, steps, shape } = &node.op else { return None };
        let (whole, gradient) = (b.shape(node.inputs[0]), found[node.outputs[0].index()]?);
        let cut: Vec<usize> = (0..shape.len()).filter(|&axis| shape[axis] != whole[axis]).collect();
        let is_range = steps.iter().all(|&step| step == 1) && !shape.contains(&0);
        let ([axis], true) = (&cut[..], is_range) else { return None };
        Some(Self { axis: *axis, start: starts[*axis], end: starts[*axis] + shape[*axis], gradient })
    }
}

/// A gradient of the whole `shape` for each run of adjoining pieces.
fn join(b: &Builder, mut pieces: Vec<Piece>, shape: &[usize]) -> Result<Vec<Value>> {
    pieces.sort_by_key(|piece| (piece.axis, piece.start));
    let whole = |run: &[Piece]| {
        let (axis, mut before, mut after) = (run[0].axis, vec![0; shape.len()], vec![0; shape.len()]);
        (before[axis], after[axis]) = (run[0].start, shape[axis] - run[run.len() - 1].end);
        b.pad(b.concat(&run.iter().map(|piece| piece.gradient).collect::<Vec<_>>(), axis)?, &before, &after)
    };
    pieces.chunk_by(|left, right| left.axis == right.axis && left.end == right.start).map(whole).collect()
}
