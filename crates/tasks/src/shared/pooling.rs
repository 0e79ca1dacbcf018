//! One vector for each sample, from a vector for each of its tokens or positions.

use std::fmt;

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model, ValueSpec, dtype_code};
use onnxfit_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use crate::shared::facts;
use crate::shared::preprocessing::Preprocessing;
use crate::shared::text::{Role, roles};
use crate::{Edition, Job, Network, Result};

/// The first operator set with CumSum.
const CUMSUM_OPSET: i64 = 11;
/// Below any token's vector, and within the range of 16-bit floats.
const FAR_BELOW: f64 = -3e4;

/// A way to pool an encoder's tokens, as sentence-transformers defines it. Each leaves out the padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Pooling {
    First,
    Max,
    Mean,
    /// The sum, divided by the root of the number of tokens.
    RootMean,
    /// Each token weighs as much as its place, counted from 1.
    WeightedMean,
    Last,
}

impl fmt::Display for Pooling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::First => "the first",
            Self::Max => "the maximum",
            Self::Mean => "the mean",
            Self::RootMean => "the scaled sum",
            Self::WeightedMean => "the weighted mean",
            Self::Last => "the last",
        })
    }
}

/// How the model's makers pool its tokens, if that is known.
pub(crate) fn own_pooling(job: &Job) -> Result<Vec<Pooling>> {
    if let Some(stored) = job.opened.stored.as_ref().and_then(|stored| stored.text.as_ref()) {
        return Ok(stored.pooling.clone());
    }
    let found = if job.request.edition > Edition::First { facts::pooling(&job.opened.original)? } else { None };
    Ok(found.inspect(|(_, source)| tracing::info!("pooling: from {source}")).unwrap_or_default().0)
}

/// Adds nodes and constants of one type.
struct Nodes {
    editor: Editor,
    dtype: DType,
}

impl Nodes {
    fn add(&mut self, node: NodeProto) -> String {
        self.editor.add_value(&format!("pooling/{}", node.op_type), node)
    }

    fn op(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.add(NodeProto::new(op_type, inputs, &[]))
    }

    fn with(&mut self, op_type: &str, x: &str, constant: &Tensor) -> String {
        let constant = self.editor.add_initializer("pooling/constant", constant);
        self.op(op_type, &[x, &constant])
    }

    fn with_number(&mut self, op_type: &str, x: &str, number: f64) -> String {
        self.with(op_type, x, &Tensor::full(self.dtype, [], number))
    }

    fn cast(&mut self, x: &str, dtype: DType) -> String {
        self.add(NodeProto::new("Cast", &[x], &[]).with("to", i64::from(dtype_code(dtype))))
    }

    /// Pools all the positions of a value with its features along `axis`.
    fn global(&mut self, op_type: &str, x: &str, axis: usize, rank: usize) -> String {
        let mut order = Vec::from_iter(0..rank as i64);
        order[1..=axis].rotate_right(1);
        let x =
            if axis == 1 { x.to_owned() } else { self.add(NodeProto::new("Transpose", &[x], &[]).with("perm", order)) };
        let pooled = self.op(op_type, &[&x]);
        self.op("Flatten", &[&pooled])
    }

    /// `tokens` is `[N, T, C]`, and `mask` `[N, T]` with a 1 for each true token.
    fn tokens(&mut self, pooling: Pooling, tokens: &str, mask: &str) -> String {
        let column = self.with("Reshape", mask, &Tensor::vector(vec![0i64, -1, 1]));
        let weights = match pooling {
            Pooling::Max => {
                let padding = self.with_number("Sub", &column, 1.0);
                let penalty = self.with_number("Mul", &padding, -FAR_BELOW);
                let lowered = self.op("Add", &[tokens, &penalty]);
                return self.global("GlobalMaxPool", &lowered, 2, 3);
            }
            Pooling::Mean | Pooling::RootMean => mask.to_owned(),
            Pooling::First | Pooling::Last | Pooling::WeightedMean => {
                let (mask, axis) =
                    (self.cast(mask, DType::F32), self.editor.add_initializer("pooling/axis", &Tensor::scalar(1i64)));
                let counting = NodeProto::new("CumSum", &[&mask, &axis], &[]);
                let mut places = self.add(counting.with("reverse", i64::from(pooling == Pooling::Last)));
                if pooling != Pooling::WeightedMean {
                    let is_first = self.with("Less", &places, &Tensor::scalar(1.5f32));
                    places = self.cast(&is_first, DType::F32);
                }
                let weights = self.op("Mul", &[&places, &mask]);
                self.cast(&weights, self.dtype)
            }
        };
        let row = self.with("Reshape", &weights, &Tensor::vector(vec![0i64, 1, -1]));
        let total = self.op("MatMul", &[&row, &column]);
        let mut divisor = self.with_number("Max", &total, 1.0);
        if pooling == Pooling::RootMean {
            divisor = self.op("Sqrt", &[&divisor]);
        }
        let sum = self.op("MatMul", &[&row, tokens]);
        let mean = self.op("Div", &[&sum, &divisor]);
        self.op("Flatten", &[&mean])
    }
}

/// The network with one vector for each sample as its output. Now a sample's has `shape`, with its features along `axis`.
pub(crate) fn pooled(
    network: &Network,
    shape: &[usize],
    axis: usize,
    preprocessing: &Preprocessing,
) -> Result<Network> {
    let (model, output) = (network.model(), network.output());
    let dtype = network.output_spec().dtype.unwrap_or(DType::F32);
    let mut nodes = Nodes { editor: model.edit(), dtype };
    let inputs = roles(model)
        .ok()
        .filter(|_| shape.len() == 2 && (axis == 1 || preprocessing.pad_id().is_some()))
        .unwrap_or_default();
    let input = |wanted: Role| inputs.iter().find(|(role, _)| *role == wanted).map(|(_, input)| input);
    let is_token = input(Role::Mask).map(|mask| mask.name.clone()).or_else(|| {
        let (ids, pad_id) = input(Role::Ids).zip(preprocessing.pad_id())?;
        let is_padding =
            nodes.with("Equal", &ids.name, &Tensor::full(ids.dtype.unwrap_or(DType::I64), [], pad_id.into()));
        Some(nodes.op("Not", &[&is_padding]))
    });
    let vector = if let Some(is_token) = is_token {
        let ways = if preprocessing.pooling.is_empty() { &[Pooling::Mean] } else { &preprocessing.pooling[..] };
        let described = Vec::from_iter(ways.iter().map(Pooling::to_string)).join(" and ");
        let counts = ways.iter().any(|way| matches!(way, Pooling::First | Pooling::Last | Pooling::WeightedMean));
        if counts && model.opset() < CUMSUM_OPSET {
            return Err(model.refusal(format!(
                "taking {described} of its tokens needs an export in opset {CUMSUM_OPSET} or later"
            )));
        }
        tracing::info!("head: {described} of the tokens of `{output}`, without the padding");
        let (mask, tokens) = (nodes.cast(&is_token, dtype), token_vectors(model, network.logits()));
        let vectors = Vec::from_iter(ways.iter().map(|&way| nodes.tokens(way, tokens, &mask)));
        match &Vec::from_iter(vectors.iter().map(String::as_str))[..] {
            [only] => (*only).to_owned(),
            several => nodes.add(NodeProto::new("Concat", several, &[]).with("axis", 1)),
        }
    } else {
        tracing::info!("head: the mean of `{output}` over its positions");
        nodes.global("GlobalAveragePool", output, axis + 1, shape.len() + 1)
    };
    network.ending_in(nodes.editor, ValueSpec::new(vector, dtype, [network.batch_dim(), Dim::Unknown]))
}

/// `output`, or what goes into the layer that scores each token, as in a masked language model or a tagger.
pub(crate) fn token_vectors<'a>(model: &'a Model, output: &'a str) -> &'a str {
    let is_weight = |name: &str| {
        let transposed = model.producer(name).filter(|node| node.is("Transpose"));
        model.stored(transposed.map_or(name, |node| &node.input[0])).is_some()
    };
    let product = |name: &str| model.producer(name).filter(|node| node.is("MatMul") && is_weight(&node.input[1]));
    let biased = || {
        let add = model.producer(output).filter(|node| node.is("Add") && node.input.iter().any(|x| is_weight(x)))?;
        add.input.iter().find_map(|input| product(input))
    };
    product(output).or_else(biased).map_or(output, |layer| &layer.input[0])
}
