//! Low-rank adapters, of Hu and others, "LoRA" (2021): `x W + (x A) B`, where only `A` and `B` train.

use std::collections::{BTreeMap, HashMap, HashSet};

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Model, visit_nodes};
use onnxfit_runtime::{Session, SessionOptions};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::graphs::replace_nodes;
use crate::quantized::FLOAT_SUFFIX;
use crate::{Result, Undo};

const SUFFIXES: [&str; 2] = [".lora_A", ".lora_B"];

/// Whether a weight of this name is half of an adapter.
pub fn is_adapter(name: &str) -> bool {
    SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// A stored matrix, and whether a value is its transpose.
type Source<'a> = (&'a str, bool);

/// The matrices that only products read, and only as their second operand.
struct Matrices<'a> {
    /// Each value that is such a matrix, perhaps cast or transposed.
    sources: HashMap<&'a str, Source<'a>>,
    /// Each matrix's type, and whether its products take its transpose.
    found: BTreeMap<&'a str, (TensorType, bool)>,
    has_convolution_of: HashSet<&'a str>,
}

impl<'a> Matrices<'a> {
    fn of(model: &'a Model) -> Self {
        let stored = model.graph().initializer.iter().filter_map(|stored| Some((stored.name.as_str(), stored.ty()?)));
        let types: HashMap<_, _> =
            stored.filter(|(_, ty)| ty.dtype.is_float() && ty.shape.len() > 1 && ty.count() > 0).collect();
        let sources = types.keys().map(|&name| (name, (name, false))).collect();
        let mut matrices = Self { sources, found: BTreeMap::new(), has_convolution_of: HashSet::new() };
        let (mut barred, mut vocabulary) = (HashSet::new(), 0);
        visit_nodes(&model.graph().node, &mut |node| {
            for (index, name) in node.input.iter().enumerate() {
                let Some(&(weight, is_transposed)) = matrices.sources.get(name.as_str()) else { continue };
                let ty = &types[weight];
                if node.is_any(&["Identity", "Cast", "Transpose"]) {
                    let swaps = node.is("Transpose") && node.ints("perm") != Some(&[0, 1]);
                    matrices.sources.extend(node.writes().map(|output| (output, (weight, is_transposed ^ swaps))));
                } else if let Some((_, way)) = matrices.operand(node).filter(|_| index == 1 && ty.shape.len() == 2) {
                    let earlier = matrices.found.entry(weight).or_insert((ty.clone(), way)).1;
                    barred.extend((earlier != way).then_some(weight));
                } else if !node.is("Shape") {
                    barred.insert(weight);
                    matrices.has_convolution_of.extend(node.op_type.contains("Conv").then_some(weight));
                    vocabulary = vocabulary.max(if node.is("Gather") { sides(ty, is_transposed)[0] } else { 0 });
                }
            }
        });
        // As in PEFT, the layer that scores each token of the vocabulary gets none.
        matrices.found.retain(|weight, (ty, is_transposed)| {
            let [inputs, outputs] = sides(ty, *is_transposed);
            !(barred.contains(weight) || (outputs == vocabulary && outputs > inputs))
        });
        matrices
    }

    /// The matrix by which a plain product multiplies.
    fn operand(&self, node: &NodeProto) -> Option<Source<'a>> {
        let is_plain =
            node.is("Gemm") && node.float("alpha").unwrap_or(1.0) == 1.0 && node.int("transA").unwrap_or(0) == 0;
        let &(weight, is_transposed) = self.sources.get(node.input.get(1)?.as_str())?;
        let is_product = (node.is("MatMul") || is_plain) && node.output.len() == 1;
        is_product.then(|| (weight, is_transposed ^ (node.int("transB").unwrap_or(0) != 0)))
    }
}

/// A matrix's inputs and outputs.
fn sides(ty: &TensorType, is_transposed: bool) -> [usize; 2] {
    [ty.shape[usize::from(is_transposed)], ty.shape[usize::from(!is_transposed)]]
}

#[derive(Clone, Debug)]
struct Adapter {
    halves: [String; 2],
    is_transposed: bool,
    /// The renamed output of each product, and its name before.
    outputs: Vec<(String, String)>,
}

/// A model's adapters.
#[derive(Clone, Debug)]
pub(crate) struct Adapters {
    by_weight: BTreeMap<String, Adapter>,
    /// For merging.
    session: SessionOptions,
    pub merged_bytes: usize,
}

impl Undo {
    /// The model with adapters of this rank on its matrices, but for the `new_weights`, and the adapters' names. `draw`
    /// gives numbers between -1 and 1. A model that was saved with adapters goes on with those.
    pub fn add_adapters(
        &mut self,
        model: &Model,
        (rank, new_weights): (usize, &[String]),
        mut draw: impl FnMut() -> f64,
        session: &SessionOptions,
    ) -> Result<(Model, Vec<String>)> {
        let mut matrices = Matrices::of(model);
        matrices.found.retain(|weight, _| new_weights.iter().all(|new| new != weight));
        if let Some(quantized) = &mut self.quantized {
            if matrices.has_convolution_of.iter().any(|&weight| quantized.weights.contains_key(weight)) {
                return Err(model.refusal(
                    "its convolutions are quantized, and adapters train only matrix products; use the float model that \
                     it was made from, and quantize the result",
                ));
            }
            quantized.leave_as_floats(model, new_weights);
        }
        let earlier =
            Vec::from_iter(matrices.found.keys().filter(|name| is_adapter(name)).map(|&name| name.to_owned()));
        let has_one =
            |weight: &str| earlier.contains(&format!("{}{}", weight.trim_end_matches(FLOAT_SUFFIX), SUFFIXES[0]));
        matrices.found.retain(|weight, _| !is_adapter(weight) && !has_one(weight));
        if matrices.found.is_empty() && earlier.is_empty() {
            return Err(model.refusal("--lora needs a MatMul or a Gemm with stored weights, and it has none"));
        }
        let (mut editor, mut by_weight, mut merged_bytes) = (model.edit(), BTreeMap::new(), 0);
        for (&weight, (ty, is_transposed)) in &matrices.found {
            let [inputs, outputs] = sides(ty, *is_transposed);
            let (rank, bound) = (rank.min(inputs).min(outputs), (inputs as f64).sqrt().recip());
            let halves = [
                Tensor::from_fn([inputs, rank], |_| (bound * draw()) as f32),
                Tensor::zeros(DType::F32, [rank, outputs]),
            ];
            let stem = weight.trim_end_matches(FLOAT_SUFFIX);
            let halves = [0, 1].map(|half| editor.add_initializer(&format!("{stem}{}", SUFFIXES[half]), &halves[half]));
            merged_bytes += if self.float_type_of(weight).is_some() { 0 } else { ty.count() * ty.dtype.size() };
            by_weight.insert(weight.to_owned(), Adapter { halves, is_transposed: *is_transposed, outputs: Vec::new() });
        }
        let mut nodes = std::mem::take(&mut editor.graph_mut().node);
        replace_nodes(&mut nodes, &mut |mut node| {
            let Some(adapter) = matrices.operand(&node).and_then(|(weight, _)| by_weight.get_mut(weight)) else {
                return vec![node];
            };
            let [base, low, change, sum] =
                ["base", "lora_A", "lora_B", "lora"].map(|part| editor.fresh_name(&format!("{}/{part}", node.label())));
            let output = std::mem::replace(&mut node.output[0], base.clone());
            let named = |name: &String, node| NodeProto { name: name.clone(), ..node };
            let added = [
                named(&low, NodeProto::new("MatMul", &[&node.input[0], &adapter.halves[0]], &[&low])),
                named(&change, NodeProto::new("MatMul", &[&low, &adapter.halves[1]], &[&change])),
                named(&sum, NodeProto::new("Add", &[&base, &change], &[&output])),
            ];
            adapter.outputs.push((base, output));
            [node].into_iter().chain(added).collect()
        });
        editor.graph_mut().node = nodes;
        let new = by_weight.values().flat_map(|adapter: &Adapter| adapter.halves.clone());
        let names = earlier.into_iter().chain(new).collect();
        self.adapters = Some(Adapters { by_weight, session: session.clone(), merged_bytes });
        Ok((editor.finish()?, names))
    }

    /// The type that a quantised weight's product gives.
    fn float_type_of(&self, weight: &str) -> Option<DType> {
        self.quantized.as_ref()?.weights.get(weight).copied()
    }

    /// Adds each adapter to its matrix. Those of quantised matrices stay beside them.
    pub(crate) fn merge_adapters(&self, trained: &Model) -> Result<Model> {
        let Some(Adapters { by_weight, session, .. }) = &self.adapters else { return Ok(trained.clone()) };
        let (mut editor, mut session) = (trained.edit(), Session::new(session.clone()));
        let (mut merged, mut outputs) = (HashSet::new(), HashMap::new());
        for (weight, adapter) in by_weight {
            let [down, up] = [trained.tensor(&adapter.halves[0])?, trained.tensor(&adapter.halves[1])?];
            if let Some(dtype) = self.float_type_of(weight) {
                adapter
                    .halves
                    .iter()
                    .zip([down, up])
                    .for_each(|(name, half)| editor.set_initializer(name, &half.cast(dtype)));
                continue;
            }
            let base = trained.tensor(weight)?;
            let sum =
                session.run_once(&[("base", &base.cast(DType::F32)), ("down", &down), ("up", &up)], |b, inputs| {
                    let change = b.matmul(inputs.get("down")?, inputs.get("up")?)?;
                    let change = if adapter.is_transposed { b.matrix_transpose(change)? } else { change };
                    Ok(b.output("sum", b.add(inputs.get("base")?, change)?)?)
                })?;
            editor.set_initializer(weight, &sum["sum"].cast(base.dtype()));
            merged.extend(&adapter.halves);
            outputs.extend(adapter.outputs.iter().map(|(base, output)| (base, output)));
        }
        replace_nodes(&mut editor.graph_mut().node, &mut |mut node| {
            let is_added = node.input.iter().any(|name| merged.contains(name) || outputs.contains_key(name));
            node.output.iter_mut().for_each(|name| *name = outputs.get(name).copied().unwrap_or(name).clone());
            if is_added { Vec::new() } else { vec![node] }
        });
        merged.into_iter().for_each(|name| editor.remove_initializer(name));
        Ok(editor.finish()?)
    }
}
