//! Attention, as exporters spell it: two products, with a scale, masks, a softmax, a guard and dropout between them.

use super::{Fusion, Rename};
use crate::pattern::Walk;
use crate::{Attention, Binary, Builder, Graph, Op, Result, Unary, Value};

/// The most nodes that are followed between the first product and the softmax.
const MAX_STEPS: usize = 8;

/// An operand that is broadcast over the scores, and their shape at that point.
#[derive(Clone)]
struct Mask {
    value: Value,
    over: Vec<usize>,
}

/// What is done to the scores before the softmax.
#[derive(Clone)]
enum Step {
    Scale(f64),
    Add(Mask),
    /// Replaces the scores with a number where the mask has this truth value.
    Fill(Mask, bool, f64),
}

/// All between the two products.
#[derive(Default)]
struct Middle {
    /// In the order in which they apply.
    steps: Vec<Step>,
    zeroes_nan: bool,
    kept: Vec<Mask>,
    kept_scale: f64,
}

pub(super) fn ending_in(mut walk: Walk, result: Value) -> Option<Fusion> {
    let graph = walk.graph;
    let [weights, value] = walk.operands(result, &Op::MatMul)?;
    let mut middle = Middle { kept_scale: 1.0, ..Middle::default() };
    let scores = middle.after_softmax(&mut walk, weights)?;
    let [query, key] = middle.before_softmax(&mut walk, scores, MAX_STEPS)?;
    let private = walk.inner.clone();

    // Some exports merge the batch with the heads for the products, and part them again for the mask.
    let frame = private[1..].iter().map(|&inner| graph.shape(inner)).max_by_key(|shape| shape.len())?.to_vec();
    let masks = Vec::from_iter(middle.masks());
    let fits = |mask: &&Mask| {
        let own = graph.shape(mask.value);
        mask.over == frame || own.iter().rev().skip(2).all(|&size| size == 1) || own == mask.over
    };
    let is_empty = |&operand: &Value| graph.ty(operand).count() == 0;
    let fills = middle.steps.iter().filter(|step| matches!(step, Step::Fill(..))).count();
    if frame.len() > 4 || !masks.iter().all(fits) || [query, key].iter().any(is_empty) || fills > 1 {
        return None;
    }
    let frame: [usize; 4] = [vec![1; 4 - frame.len()], frame].concat().try_into().ok()?;

    let ((query, query_scale), (turned, key_scale)) = (walk.rescaled(query), walk.rescaled(key));
    let key = untransposed(&mut walk, turned);
    let (key, inner_scale) = key.map_or((None, 1.0), |key| {
        let (key, scale) = walk.rescaled(key);
        (Some(key), scale)
    });
    let unrepeated = |walk: &mut Walk| {
        let [(key, group), (value, again)] = [unrepeated(walk, key?)?, unrepeated(walk, value)?];
        (group == again && frame[1].is_multiple_of(group)).then_some((Some(key), value, group))
    };
    let (key, value, group) = walk.attempt(unrepeated).unwrap_or((key, value, 1));

    let (fixed, shape) = (masks.iter().map(|mask| mask.value).collect(), graph.shape(result).to_vec());
    let (scale, width) = (query_scale * key_scale * inner_scale, *graph.shape(query).last()?);
    let build = move |b: &Builder, new: Rename| {
        let [batch, heads, queries, keys] = frame;
        let key = key.map_or_else(|| b.matrix_transpose(new(turned)), |key| Ok(new(key)))?;
        let mut operands = vec![
            b.reshape(new(query), [batch, heads, queries, width])?,
            b.reshape(key, [batch, heads / group, keys, width])?,
            b.reshape(new(value), [batch, heads / group, keys, shape[shape.len() - 1]])?,
        ];
        let (attention, masks) = middle.build(b, new, frame, scale)?;
        operands.extend(masks.into_iter().flatten());
        b.reshape(b.op(Op::Attention(attention), &operands)?, &shape[..])
    };
    Some(Fusion { skipped: walk.inner, private, fixed, build: Box::new(build) })
}

/// The operand of a reshape that changes only the axes before the last two.
fn regrouped(walk: &mut Walk, value: Value) -> Option<Value> {
    let (graph, node) = (walk.graph, walk.graph.producer(value));
    let matrix = |value| graph.shape(value).last_chunk::<2>();
    let fits =
        matches!(node.op, Op::Reshape { .. }) && matrix(value).is_some_and(|own| matrix(node.inputs[0]) == Some(own));
    fits.then(|| walk.enter(value)[0])
}

impl Middle {
    /// Follows the weights back to the softmax, and gives its operand.
    fn after_softmax(&mut self, walk: &mut Walk, mut weights: Value) -> Option<Value> {
        let graph = walk.graph;
        loop {
            let (source, factor) = walk.rescaled(weights);
            (weights, self.kept_scale) = (source, self.kept_scale * factor);
            if let Some([scores]) = walk.operands(weights, &Op::Softmax) {
                return (self.kept_scale == 1.0 || !self.kept.is_empty()).then_some(scores);
            } else if let Some(source) = regrouped(walk, weights) {
                weights = source;
                continue;
            }
            let [condition, then, otherwise] = walk.operands(weights, &Op::Where)?;
            let over = graph.shape(weights).to_vec();
            if walk.uniform(otherwise) == Some(0.0) {
                self.kept.push(Mask { value: condition, over: over.clone() });
                weights = then;
            } else {
                let is_guard = walk.operands(condition, &Op::Unary(Unary::IsNan))? == [otherwise];
                self.zeroes_nan = (is_guard && walk.uniform(then) == Some(0.0)).then_some(true)?;
                weights = otherwise;
            }
            (graph.shape(weights) == over).then_some(())?;
        }
    }

    /// Follows the scores back to their product, and gives its operands.
    fn before_softmax(&mut self, walk: &mut Walk, scores: Value, depth: usize) -> Option<[Value; 2]> {
        let (graph, depth) = (walk.graph, depth.checked_sub(1)?);
        if let Some(operands) = walk.operands(scores, &Op::MatMul) {
            return Some(operands);
        } else if let Some(source) = regrouped(walk, scores) {
            return self.before_softmax(walk, source, depth);
        }
        let (source, factor) = walk.rescaled(scores);
        let (node, over) = (graph.producer(scores), graph.shape(scores));
        let mask = |value| Mask { value, over: over.to_vec() };
        let fill = |condition, hides, filler| Some(Step::Fill(mask(condition), hides, walk.uniform(filler)?));
        let ways = match (&node.op, &node.inputs[..]) {
            _ if source != scores => vec![(source, Some(Step::Scale(factor)))],
            (Op::Binary(Binary::Add), &[x, y]) => vec![(x, Some(Step::Add(mask(y)))), (y, Some(Step::Add(mask(x))))],
            (Op::Where, &[condition, x, y]) => vec![(x, fill(condition, false, y)), (y, fill(condition, true, x))],
            _ => return None,
        };
        walk.enter(scores);
        ways.into_iter().filter(|(source, _)| graph.shape(*source) == over).find_map(|(source, step)| {
            let step = step?;
            let operands = walk.attempt(|walk| self.before_softmax(walk, source, depth))?;
            self.steps.push(step);
            Some(operands)
        })
    }

    fn masks(&self) -> impl Iterator<Item = &Mask> {
        let before = self.steps.iter().filter_map(|step| match step {
            Step::Scale(_) => None,
            Step::Add(mask) | Step::Fill(mask, ..) => Some(mask),
        });
        before.chain(&self.kept)
    }

    /// The steps in the order that the primitive takes them in, and its masks.
    fn build(
        &self,
        b: &Builder,
        new: Rename,
        frame: [usize; 4],
        scale: f64,
    ) -> Result<(Attention, [Option<Value>; 3])> {
        let shaped = |mask: &Mask| {
            let (value, own) = (new(mask.value), b.shape(new(mask.value)));
            let last = &own[own.len().saturating_sub(4)..];
            let mut shape = if own == mask.over { frame.to_vec() } else { [&vec![1; 4 - last.len()], last].concat() };
            let value = b.reshape(value, &shape[..])?;
            shape[3] = frame[3];
            b.broadcast(value, shape)
        };
        let (mut scale, mut fill, mut visible, mut bias, mut kept) = (scale, None, None, None, None);
        for step in &self.steps {
            match *step {
                Step::Scale(factor) => {
                    (scale, fill) = (scale * factor, fill.map(|fill: f64| fill * factor));
                    bias = bias.map(|bias| b.mul_scalar(bias, factor)).transpose()?;
                }
                Step::Add(ref mask) => {
                    bias = Some(bias.map_or_else(|| shaped(mask), |bias| b.add(bias, shaped(mask)?))?)
                }
                Step::Fill(ref mask, hides, number) => {
                    let shown = if hides { b.not(shaped(mask)?)? } else { shaped(mask)? };
                    (fill, visible) = (Some(number), Some(shown));
                    bias = bias.map(|bias| b.mask(shown, bias)).transpose()?;
                }
            }
        }
        for mask in &self.kept {
            kept = Some(kept.map_or_else(|| shaped(mask), |kept| b.and(kept, shaped(mask)?))?);
        }
        let (zeroes_nan, kept_scale) = (self.zeroes_nan, kept.map(|_| self.kept_scale));
        Ok((Attention { scale, fill, has_bias: bias.is_some(), zeroes_nan, kept_scale }, [visible, bias, kept]))
    }
}

/// What has the elements of `value` with its last two axes swapped, though perhaps other axes before them.
fn untransposed(walk: &mut Walk, mut value: Value) -> Option<Value> {
    walk.attempt(|walk| {
        while let Some(source) = regrouped(walk, value) {
            value = source;
        }
        let rank = walk.graph.shape(value).len();
        let perm = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
        let [mut source] = walk.operands(value, &Op::Transpose { perm })?;
        while let Some(earlier) = regrouped(walk, source) {
            source = earlier;
        }
        Some(source)
    })
}

/// The source of a value that has each matrix several times in a row, as `repeat_kv` makes it, and how often.
fn unrepeated(walk: &mut Walk, mut value: Value) -> Option<(Value, usize)> {
    let graph: &Graph = walk.graph;
    let matrix: usize = graph.shape(value).last_chunk::<2>()?.iter().product();
    while let Op::Reshape { .. } = walk.op_of(value) {
        value = walk.enter(value)[0];
    }
    let Op::Broadcast { shape } = walk.op_of(value) else { return None };
    let source = walk.enter(value)[0];
    let own = [&vec![1; shape.len() - graph.shape(source).len()], graph.shape(source)].concat();
    let [axis] = Vec::from_iter((0..shape.len()).filter(|&axis| own[axis] != shape[axis]))[..] else { return None };
    (shape[axis + 1..].iter().product::<usize>() == matrix).then_some((source, shape[axis]))
}
