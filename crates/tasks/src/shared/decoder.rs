//! Decoders: models that score each token of their vocabulary as the next one, from the earlier tokens alone.

use onnxfit_data::Batch;
use onnxfit_engine::Computation;
use onnxfit_onnx::{Dim, Mode, Model, TraceOptions, ValueSpec, visit_nodes};
use onnxfit_runtime::SessionOptions;
use onnxfit_tensor::{DType, Tensor, borrowed};

use super::text::{Role, roles};
use crate::{Network, Result};

/// The input by which a merged export chooses between its graphs with and without a cache.
pub(crate) const BRANCH: &str = "use_cache_branch";
const CACHE_WORDS: [&str; 3] = ["past", "cache", "kv"];
const PROBED_TOKENS: usize = 4;

/// The keys or the values of one layer's earlier tokens.
#[derive(Clone, Debug)]
pub(crate) struct CacheEntry {
    pub input: String,
    /// It holds the new tokens' too.
    pub output: Option<String>,
    /// That of one sample, with no tokens.
    shape: Vec<usize>,
    /// The axis of the tokens, in a batch.
    pub axis: usize,
}

impl CacheEntry {
    /// A model's key-value cache: the float inputs that are named so, and whose only free axes are samples and tokens.
    pub fn all(model: &Model) -> Vec<Self> {
        let is_named = |name: &str, words: &[&str]| words.iter().any(|word| name.to_lowercase().contains(word));
        let entry = |input: ValueSpec| {
            let mut dims = input.shape.filter(|dims| dims.len() > 2 && input.dtype.is_some_and(DType::is_float))?;
            if let [_, _, _, last @ (Dim::Named(_) | Dim::Unknown)] = &mut dims[..] {
                *last = head_size(model, &input.name).map_or(Dim::Unknown, Dim::Fixed);
            }
            let [axis] = Vec::from_iter((1..dims.len()).filter(|&axis| dims[axis].fixed().is_none()))[..] else {
                return None;
            };
            let shape = dims[1..].iter().map(|dim| Dim::fixed(dim).unwrap_or(0)).collect();
            is_named(&input.name, &CACHE_WORDS).then_some(Self { input: input.name, output: None, shape, axis })
        };
        let mut entries = Vec::from_iter(model.inputs().into_iter().filter_map(entry));
        if entries.is_empty() || roles(model).is_err() {
            return Vec::new();
        }
        let mut outputs = Vec::from_iter(model.outputs().into_iter().map(|output| output.name));
        outputs.retain(|name| is_named(name, &CACHE_WORDS) || is_named(name, &["present"]));
        let is_in_order = outputs.len() == entries.len();
        for (place, entry) in entries.iter_mut().enumerate() {
            let twins = ["past_key_values", "past"].map(|word| entry.input.replacen(word, "present", 1));
            entry.output =
                twins.into_iter().find(|twin| outputs.contains(twin)).or(is_in_order.then(|| outputs[place].clone()));
        }
        entries
    }

    /// Zeros for so many samples and tokens.
    pub fn zeros(&self, samples: usize, tokens: usize) -> Tensor {
        let mut shape = [&[samples], &self.shape[..]].concat();
        shape[self.axis] = tokens;
        Tensor::zeros(DType::F32, shape)
    }
}

/// The model with a default for [`BRANCH`], which is then none of the inputs that samples fill.
pub(crate) fn with_default_branch(model: Model) -> Result<Model> {
    let Some(input) = model.inputs().into_iter().find(|input| input.name == BRANCH) else { return Ok(model) };
    let mut editor = model.edit();
    editor.set_initializer(BRANCH, &Tensor::zeros(DType::Bool, vec![1; input.shape.map_or(1, |dims| dims.len())]));
    Ok(editor.finish()?)
}

/// Undoes [`with_default_branch`].
pub(crate) fn without_default_branch(model: Model) -> Result<Model> {
    if model.stored(BRANCH).is_none() {
        return Ok(model);
    }
    let mut editor = model.edit();
    editor.graph_mut().initializer.retain(|stored| stored.name != BRANCH);
    Ok(editor.finish()?)
}

/// The shape of a stored matrix, which may have been cast or transposed.
fn matrix_shape<'a>(model: &'a Model, mut name: &'a str) -> Option<[usize; 2]> {
    let mut is_transposed = false;
    while let Some(node) = model.producer(name).filter(|node| node.is_any(&["Identity", "Cast", "Transpose"])) {
        is_transposed ^= node.is("Transpose") && node.ints("perm") != Some(&[0, 1]);
        name = node.input.first()?;
    }
    let [rows, columns] = model.stored(name)?.ty()?.shape[..] else { return None };
    Some(if is_transposed { [columns, rows] } else { [rows, columns] })
}

/// onnxruntime-genai leaves this axis of the cache free. The projection that follows the attention shows it.
fn head_size(model: &Model, cache: &str) -> Option<usize> {
    let reader = |name: &str| model.graph().node.iter().find(|node| node.input.iter().any(|own| own == name));
    let attention = reader(cache)?;
    let projection = reader(attention.output.first()?).filter(|node| node.is("MatMul"))?;
    matrix_shape(model, projection.input.get(1)?)?[0].checked_div(attention.int("num_heads")?.try_into().ok()?)
}

/// The rows of each table that a Gather looks up, with the name of its indices.
pub(crate) fn tables(model: &Model) -> Vec<(usize, &str)> {
    let mut found = Vec::new();
    visit_nodes(&model.graph().node, &mut |node| {
        let ([table, indices], true) = (&node.input[..], node.is("Gather")) else { return };
        found.extend(matrix_shape(model, table).map(|[rows, _]| (rows, indices.as_str())));
    });
    found
}

/// Whether it gives a score for each token of its vocabulary, which later tokens do not change.
pub(crate) fn is_decoder(network: &Network, session: &SessionOptions) -> bool {
    let (Ok(inputs), tables) = (roles(network.model()), tables(network.model())) else { return false };
    let is_vocabulary = |size: usize| tables.iter().map(|table| table.0).max() == Some(size);
    let could_be = |dims: Vec<Dim>| dims.len() == 3 && dims[2].fixed().is_none_or(is_vocabulary);
    if tables.is_empty() || network.computes_loss() || !network.output_spec().shape.is_none_or(could_be) {
        return false;
    }
    let length = inputs.iter().find_map(|(_, input)| input.shape.as_ref()?[1].fixed()).unwrap_or(PROBED_TOKENS);
    let ending_in = |last: i64| -> Result<_> {
        let value = |role: Role, at: usize| match role {
            Role::Ids if at + 1 == length => last,
            Role::Ids | Role::Mask => 1,
            Role::Segments => 0,
            Role::Positions => at as i64,
        };
        let tensor = |(role, input): &(Role, ValueSpec)| {
            (input.name.clone(), Tensor::from_fn([1, length], |at| value(*role, at)))
        };
        network.feed(&Batch::new(inputs.iter().map(tensor))?)
    };
    let is_causal = || -> Result<bool> {
        let (traced, mut session) = (network.clone(), network.session(session.clone())?);
        let mut first_scores = Computation::forward(move |scope| {
            let scores = traced.forward(scope, 1, true, TraceOptions::new().mode(Mode::Inference))?;
            Ok(scope.b.output("scores", scope.b.narrow(scores, 1, 0, 1)?)?)
        });
        let mut run = |last| {
            first_scores.run(&mut session, &borrowed(&ending_in(last)?)).map(|outputs| outputs["scores"].clone())
        };
        Ok(run(2)? == run(3)?)
    };
    let shape = ending_in(2).and_then(|inputs| network.output_shape_for(&inputs));
    matches!(shape.as_deref(), Ok(&[tokens, size]) if tokens == length && is_vocabulary(size))
        && (!network.cache().is_empty() || is_causal().unwrap_or(false))
}
