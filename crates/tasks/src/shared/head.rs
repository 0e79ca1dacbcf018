//! A model's last layer, and replacing it for another number of outputs.

use std::collections::{HashMap, HashSet};

use onnxfit_data::{Batch, Rng};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model, ValueSpec};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::shared::hidden::last_layers;
use crate::shared::network::RELABELLING;
use crate::{Network, Result};

/// Operators that may stand between a head and the output, since they treat all classes alike.
pub(crate) const CLASS_BLIND: [&str; 10] = [
    "Dropout",
    "Relu",
    "Tanh",
    "Transpose",
    "Resize",
    "Upsample",
    "AveragePool",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "ReduceMean",
];

/// Operators that take a part of their first input.
pub(crate) const PICKING: [&str; 3] = ["Gather", "GatherND", "Slice"];

/// A stored tensor, and the input of a node that reads it.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    pub name: String,
    pub ty: TensorType,
    /// The node's output.
    pub reader: String,
    input: usize,
}

impl Slot {
    fn at(model: &Model, node: &NodeProto, input: usize) -> Option<Self> {
        let name = node.input.get(input)?.clone();
        let ty = model.stored(&name)?.ty().filter(|ty| ty.dtype.is_float())?;
        Some(Self { name, ty, reader: node.output.first()?.clone(), input })
    }

    pub fn is_shared(&self, model: &Model) -> bool {
        model.consumers(&self.name).count() > 1
    }

    /// Keeps the tensor's name, unless other nodes read it too or a Constant node holds it.
    pub fn assign(&self, model: &Model, editor: &mut Editor, tensor: &Tensor) {
        if !self.is_shared(model) && model.producer(&self.name).is_none() {
            return editor.set_initializer(&self.name, tensor);
        }
        let name = editor.add_initializer(&self.name, tensor);
        if let Some(node) = editor.producer_mut(&self.reader) {
            node.input[self.input] = name;
        }
    }
}

/// A Gemm, a MatMul or a convolution with stored weights, and its bias.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub weight: Slot,
    pub bias: Option<Slot>,
    /// The weight's axis that runs over the outputs.
    pub output_axis: usize,
    /// Whether it is just `x W + b`.
    pub is_plain: bool,
}

impl Layer {
    pub fn of(model: &Model, node: &NodeProto) -> Option<Self> {
        let weight = Slot::at(model, node, 1)?;
        let is_dense = (node.is("Gemm") || node.is("MatMul")) && weight.ty.shape.len() == 2;
        let is_conv =
            node.is_any(&["Conv", "ConvTranspose"]) && node.int("group").unwrap_or(1) == 1 && weight.ty.shape.len() > 2;
        let output_axis = usize::from(node.is("ConvTranspose") || (is_dense && node.int("transB").unwrap_or(0) == 0));
        let outputs = *weight.ty.shape.get(output_axis).filter(|_| (is_dense || is_conv) && weight.ty.count() > 0)?;
        let added = || {
            let add = sole_consumer(model, node.output.first()?).filter(|next| next.is("Add"))?;
            Slot::at(model, add, 1).or_else(|| Slot::at(model, add, 0))
        };
        let bias = Slot::at(model, node, 2).or_else(added).filter(|bias| bias.ty.count() == outputs);
        let is_plain = is_dense && node.is_unscaled() && node.int("transA").unwrap_or(0) == 0;
        Some(Self { weight, bias, output_axis, is_plain })
    }

    /// The layer that computes `value`, looking back through operators for which `passes` holds.
    pub fn before(model: &Model, value: &str, passes: impl Fn(&NodeProto) -> bool) -> Option<Self> {
        let mut node = model.producer(value)?;
        while passes(node) {
            node = model.producer(node.input.first()?)?;
        }
        if !node.is("Add") {
            return Self::of(model, node);
        }
        let mut layers = node.input.iter().filter_map(|input| Self::of(model, model.producer(input)?));
        layers.find(|layer| layer.bias.as_ref().is_some_and(|bias| node.output.contains(&bias.reader)))
    }

    pub fn outputs(&self) -> usize {
        self.weight.ty.shape[self.output_axis]
    }

    pub fn inputs(&self) -> usize {
        self.weight.ty.count() / self.outputs()
    }
}

pub(crate) fn sole_consumer<'a>(model: &'a Model, value: &str) -> Option<&'a NodeProto> {
    let mut consumers = model.consumers(value);
    let is_output = model.graph().output.iter().any(|output| output.name == value);
    consumers.next().filter(|_| consumers.next().is_none() && !is_output)
}

/// Adds a layer of zeros from `features` to `logits`. `sample` is one sample's shape, with the features along `axis`.
fn add_layer(
    editor: &mut Editor,
    (features, sample, axis): (&str, &[usize], usize),
    (logits, outputs): (&str, usize),
    dtype: DType,
) {
    let (width, is_last) = (sample[axis], axis + 1 == sample.len());
    let shape = match sample.len() {
        2.. if is_last => vec![width, outputs],
        rank => [vec![outputs, width], vec![1; rank - 1]].concat(),
    };
    let weight = editor.add_initializer("head.weight", &Tensor::zeros(dtype, shape));
    let bias = editor.add_initializer("head.bias", &Tensor::zeros(dtype, [outputs]));
    let layer = match sample.len() {
        1 => NodeProto::new("Gemm", &[features, &weight, &bias], &[logits]).with("transB", 1),
        _ if is_last => {
            let product = editor.add_value("head/product", NodeProto::new("MatMul", &[features, &weight], &[]));
            NodeProto::new("Add", &[&product, &bias], &[logits])
        }
        _ => NodeProto::new("Conv", &[features, &weight, &bias], &[logits]),
    };
    editor.add_node(layer);
}

/// The last layer before a network's scored output.
#[derive(Clone, Debug)]
pub(crate) struct Head(Layer);

impl Head {
    /// Finds the head, or says that the network does not end in one.
    pub fn find(network: &Network) -> Result<Self> {
        let is_number =
            |name: &String| network.model().stored(name).and_then(|x| x.ty()).is_some_and(|x| x.count() == 1);
        let is_temperature =
            |node: &NodeProto| node.is_any(&["Mul", "Div"]) && node.input.get(1).is_some_and(is_number);
        let passes = |node: &NodeProto| node.is_any(&RELABELLING) || node.is_any(&CLASS_BLIND) || is_temperature(node);
        Layer::before(network.model(), network.logits(), passes).map(Self).ok_or_else(|| {
            let reason = format!(
                "its output `{}` does not come from a Gemm, a MatMul or a Conv with stored weights, \
                 so it cannot be given a new head",
                network.output()
            );
            network.model().refusal(reason)
        })
    }

    /// The heads of branches whose results are joined, as in a wide and deep model, an ensemble or an FCN.
    pub fn of_branches(network: &Network) -> Option<Vec<Self>> {
        let layers = last_layers(network);
        layers.iter().any(|(_, features)| *features != layers[0].1).then_some(())?;
        let heads =
            layers.iter().map(|(node, _)| Layer::of(network.model(), node).map(Self)).collect::<Option<Vec<_>>>()?;
        heads.iter().all(|head| head.outputs() == heads[0].outputs()).then_some(heads)
    }

    /// The head of a network that scores every position and then picks one, as a decoder's classifier does.
    pub fn before_choice(network: &Network) -> Option<Self> {
        let passes = |node: &NodeProto| node.is_any(&RELABELLING) || node.is_any(&PICKING);
        Layer::before(network.model(), network.logits(), passes).map(Self)
    }

    /// The network with a layer after its output, which has the shape `sample` and its features along `axis` of that.
    pub fn append(network: &Network, sample: &[usize], axis: usize, outputs: usize) -> Result<Network> {
        let (spec, mut editor) = (network.output_spec(), network.model().edit());
        let (dtype, logits) = (spec.dtype.unwrap_or(DType::F32), editor.fresh_name("logits"));
        add_layer(&mut editor, (network.output(), sample, axis), (&logits, outputs), dtype);
        let declared = spec.shape.filter(|dims| dims.len() == sample.len() + 1);
        let mut dims = declared.unwrap_or(vec![Dim::Unknown; sample.len() + 1]);
        (dims[0], dims[axis + 1]) = (network.batch_dim(), Dim::Fixed(outputs));
        network.ending_in(editor, ValueSpec::new(logits, dtype, dims))
    }

    /// The network with one plain layer in place of a head that is written another way: with computed weights, a scale
    /// for each class, or two layers that are averaged. It is of the same size, and its weights are zero.
    pub fn simplify(network: &Network, sample: &Batch) -> Result<Option<Network>> {
        let layers = last_layers(network);
        let Some(&(layer, features)) = layers.first().filter(|(_, first)| layers.iter().all(|(_, own)| own == first))
        else {
            return Ok(None);
        };
        let [given, wanted] = network.shapes_of([features, network.logits()], sample)?;
        let ([_, given @ ..], [_, wanted @ ..]) = (&given[..], &wanted[..]) else { return Ok(None) };
        let Some((&outputs, positions)) = wanted.split_last() else { return Ok(None) };
        if given.split_last().is_none_or(|(_, own)| own != positions) {
            return Ok(None);
        }
        let (dtype, mut editor) = (network.output_spec().dtype.unwrap_or(DType::F32), network.model().edit());
        editor.remove_producer(network.logits());
        add_layer(&mut editor, (features, given, positions.len()), (network.logits(), outputs), dtype);
        editor.prune();
        // Another output that still reads the old head would no longer agree with the scored one.
        if layer.writes().any(|name| editor.producer_mut(name).is_some())
            && !layer.writes().any(|name| name == network.logits())
        {
            return Ok(None);
        }
        network.with_model(editor.finish()?).map(Some)
    }

    /// The name of the value that it reads.
    pub fn input(&self, network: &Network) -> String {
        network.model().producer(&self.0.weight.reader).map(|layer| layer.input[0].clone()).unwrap_or_default()
    }

    /// The number of values that each output is made from.
    pub fn inputs(&self) -> usize {
        self.0.inputs()
    }

    pub fn is_convolution(&self) -> bool {
        self.0.weight.ty.shape.len() > 2
    }

    pub fn has_bias(&self) -> bool {
        self.0.bias.is_some()
    }

    /// Its weights, as a row for each output, and its biases.
    pub fn values(&self, network: &Network) -> Result<(Vec<f64>, Vec<f64>)> {
        let (Layer { weight, bias, output_axis, .. }, model) = (&self.0, network.model());
        let (stored, outputs, inputs) = (model.tensor(&weight.name)?.to_vec::<f64>(), self.outputs(), self.inputs());
        let place = |at: usize| if *output_axis == 0 { at } else { at % inputs * outputs + at / inputs };
        let biases = bias.as_ref().map(|bias| model.tensor(&bias.name)).transpose()?;
        Ok(((0..stored.len()).map(|at| stored[place(at)]).collect(), biases.map_or(vec![0.0; outputs], |b| b.to_vec())))
    }

    /// The network that ends in this head, declared as a dense layer.
    pub fn as_end(&self, network: &Network) -> Result<Network> {
        let Layer { weight, bias, .. } = &self.0;
        let (last, dims) = (&bias.as_ref().unwrap_or(weight).reader, [network.batch_dim(), Dim::Fixed(self.outputs())]);
        network.ending_in(network.model().edit(), ValueSpec::new(last, weight.ty.dtype, dims))
    }

    /// The network with this head's weights replaced. `rows` has a row for each output.
    pub fn with_values(&self, network: &Network, rows: &Tensor, biases: &Tensor) -> Result<Network> {
        let Layer { weight, bias, output_axis, .. } = &self.0;
        let (values, (outputs, inputs)) = (rows.to_vec::<f64>(), (self.outputs(), self.0.inputs()));
        let place = |at: usize| if *output_axis == 0 { at } else { at % outputs * inputs + at / outputs };
        let mut weights = vec![(&weight.name, Tensor::from_fn(weight.ty.shape.clone(), |at| values[place(at)]))];
        if let Some(bias) = bias {
            weights.push((&bias.name, biases.reshape(bias.ty.shape.clone())?));
        }
        network.with_model(network.model().with_weights(weights)?)
    }

    /// The number of outputs.
    pub fn outputs(&self) -> usize {
        self.0.outputs()
    }

    pub fn weights(&self) -> Vec<String> {
        std::iter::once(&self.0.weight).chain(&self.0.bias).map(|slot| slot.name.clone()).collect()
    }

    /// The network with a head of this many outputs, initialised as PyTorch does.
    pub fn replace(&self, network: &Network, outputs: usize, seed: u64) -> Result<Network> {
        let (model, Layer { weight, bias, output_axis, .. }) = (network.model(), &self.0);
        let mut editor = model.edit();
        let mut rng = Rng::keyed(&[seed, outputs as u64]);
        let bound = (self.0.inputs() as f64).sqrt().recip();
        let mut renew = |slot: &Slot, axis: usize| {
            let mut shape = slot.ty.shape.clone();
            shape.resize(shape.len().max(1), 1);
            shape[axis] = outputs;
            let tensor = Tensor::from_fn(shape, |_| rng.uniform(-bound, bound));
            slot.assign(model, &mut editor, &tensor.cast(slot.ty.dtype));
        };
        renew(weight, *output_axis);
        if let Some(bias) = bias {
            // A convolution's bias is `[C]` or `[1, C, 1, 1]`, and a dense layer's runs along its last axis.
            let spatial = if bias.reader == weight.reader { 0 } else { weight.ty.shape.len() - 2 };
            renew(bias, bias.ty.shape.len().saturating_sub(1 + spatial));
        }
        self.resize_what_follows(model, &mut editor, outputs)?;
        editor.forget_inner_shapes();
        editor.prune();
        network.with_model(editor.finish()?)
    }

    /// Changes the old number of outputs in later Reshape and TopK nodes, and in the declared outputs.
    fn resize_what_follows(&self, model: &Model, editor: &mut Editor, outputs: usize) -> Result<()> {
        let class_axis = |sizes: &[Option<usize>]| {
            let mut axes = (1..sizes.len()).filter(|&axis| sizes[axis] == Some(self.outputs()));
            if self.0.weight.ty.shape.len() > 2 { axes.next() } else { axes.next_back() }
        };
        let mut later = HashSet::from([self.0.weight.reader.as_str()]);
        // The values that follow a TopK which asks for more classes than there will be, each with its `k`.
        let mut shortened = HashMap::new();
        for node in &model.graph().node {
            if !node.reads().iter().any(|name| later.contains(name)) {
                continue;
            }
            later.extend(node.writes());
            let inherited = node.reads().into_iter().find_map(|name| shortened.get(name).copied());
            if let Some(k) = shorten_top_k(model, editor, node, outputs).or(inherited) {
                shortened.extend(node.writes().map(|name| (name, k)));
            }
            let Some(stored) = node.input.get(1).filter(|name| node.is("Reshape") && model.stored(name).is_some())
            else {
                continue;
            };
            let mut shape = model.tensor(stored)?.to_vec::<i64>();
            if let Some(axis) = class_axis(&Vec::from_iter(shape.iter().map(|&size| size.try_into().ok()))) {
                shape[axis] = outputs as i64;
                let name = editor.add_initializer(stored, &Tensor::vector(shape));
                if let Some(reshape) = node.writes().next().and_then(|value| editor.producer_mut(value)) {
                    reshape.input[1] = name;
                }
            }
        }
        for mut output in model.outputs().into_iter().filter(|output| later.contains(output.name.as_str())) {
            let place = |dims: &[Dim]| match shortened.get(output.name.as_str()) {
                Some(&k) => dims.iter().rposition(|dim| dim.fixed() == Some(k)),
                None => class_axis(&Vec::from_iter(dims.iter().map(Dim::fixed))),
            };
            if let Some(axis) = output.shape.as_deref().and_then(place)
                && let Some(dims) = &mut output.shape
            {
                dims[axis] = Dim::Fixed(outputs);
                editor.set_output(&output);
            }
        }
        Ok(())
    }
}

/// Makes a TopK ask for at most `most` elements. Gives the number that it asked for, if that was more.
fn shorten_top_k(model: &Model, editor: &mut Editor, node: &NodeProto, most: usize) -> Option<usize> {
    node.is("TopK").then_some(())?;
    let stored = || model.tensor(node.input.get(1)?).ok()?.to_vec::<i64>().pop();
    let k = usize::try_from(node.int("k").or_else(stored)?).ok().filter(|&k| k > most)?;
    let input = (node.input.len() > 1).then(|| editor.add_initializer("k", &Tensor::vector(vec![most as i64])));
    let node = editor.producer_mut(node.writes().next()?)?;
    match input {
        Some(input) => node.input[1] = input,
        None => node.set("k", most as i64),
    }
    Some(k)
}
