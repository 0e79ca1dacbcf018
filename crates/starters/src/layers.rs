//! Writing a graph a layer at a time, with weights named as PyTorch would.

use onnxfit_data::Rng;
use onnxfit_error::Result;
use onnxfit_onnx::proto::{NodeProto, TensorProto};
use onnxfit_onnx::{Dim, Editor, Model, ValueSpec};
use onnxfit_tensor::{DType, Tensor};

const OPSET: i64 = 17;

/// A graph that is being written. Each method adds nodes, and gives the name of their result.
pub(crate) struct Layers {
    editor: Editor,
    rng: Rng,
}

/// How a convolution moves over each of `rank` axes. It is padded to keep the size, but for its stride.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    pub rank: usize,
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
}

impl Window {
    pub fn new(rank: usize, size: usize, stride: usize) -> Self {
        Self { rank, size, stride, dilation: 1 }
    }

    pub fn node(self, op_type: &str, inputs: &[&str]) -> NodeProto {
        let each = |value: usize, times: usize| vec![value as i64; self.rank * times];
        NodeProto::new(op_type, inputs, &[])
            .with("kernel_shape", each(self.size, 1))
            .with("strides", each(self.stride, 1))
            .with("dilations", each(self.dilation, 1))
            .with("pads", each(self.dilation * (self.size - 1) / 2, 2))
    }
}

pub(crate) fn batch_of(name: &str, sample: impl IntoIterator<Item = Dim>) -> ValueSpec {
    ValueSpec::new(name, DType::F32, Vec::from_iter([Dim::Named("batch".into())].into_iter().chain(sample)))
}

impl Layers {
    pub fn new(seed: u64, inputs: &[ValueSpec]) -> Self {
        let mut editor = Editor::new(OPSET);
        inputs.iter().for_each(|input| editor.set_input(input));
        Self { editor, rng: Rng::keyed(&[seed]) }
    }

    pub fn finish(self, result: &str, name: &str, sample: &[usize]) -> Result<Model> {
        self.finish_as(result, name, sample.iter().copied().map(Dim::Fixed))
    }

    pub fn finish_as(mut self, result: &str, name: &str, sample: impl IntoIterator<Item = Dim>) -> Result<Model> {
        let name = self.editor.fresh_name(name);
        self.editor.producer_mut(result).into_iter().for_each(|node| node.output = vec![name.clone()]);
        self.editor.set_output(&batch_of(&name, sample));
        Ok(self.editor.finish()?)
    }

    pub fn add(&mut self, name: &str, mut node: NodeProto) -> String {
        node.name = self.editor.fresh_name(&format!("/{name}/{}", node.op_type));
        self.editor.add_value(&format!("{}_output", node.name), node)
    }

    pub fn apply(&mut self, name: &str, op_type: &str, inputs: &[&str]) -> String {
        self.add(name, NodeProto::new(op_type, inputs, &[]))
    }

    pub fn store(&mut self, name: &str, tensor: &Tensor) -> String {
        let name = self.editor.fresh_name(name);
        self.editor.push_initializer(TensorProto::new(&name, tensor));
        name
    }

    /// A weight and a bias, drawn as PyTorch's are.
    fn draw(&mut self, name: &str, shape: &[usize], has_bias: bool) -> Vec<String> {
        let bound = (shape[1..].iter().product::<usize>() as f64).sqrt().recip();
        let tensors = [("weight", shape), ("bias", &shape[..1])].into_iter().take(1 + usize::from(has_bias));
        let draw = |(role, shape): (&str, &[usize])| {
            let tensor = Tensor::from_fn(shape, |_| self.rng.uniform(-bound, bound) as f32);
            self.store(&format!("{name}.{role}"), &tensor)
        };
        tensors.map(draw).collect()
    }

    pub fn dense(&mut self, name: &str, x: &str, [inputs, outputs]: [usize; 2]) -> String {
        let weights = self.draw(name, &[outputs, inputs], true);
        self.add(name, NodeProto::new("Gemm", &[x, &weights[0], &weights[1]], &[]).with("transB", 1))
    }

    pub fn conv(&mut self, name: &str, x: &str, [inputs, outputs]: [usize; 2], window: Window, bias: bool) -> String {
        let weights = self.draw(name, &[vec![outputs, inputs], vec![window.size; window.rank]].concat(), bias);
        let inputs = Vec::from_iter([x].into_iter().chain(weights.iter().map(String::as_str)));
        self.add(name, window.node("Conv", &inputs))
    }

    /// `tensors` are the scale, the bias, the mean and the variance.
    pub fn batch_norm(&mut self, name: &str, x: &str, tensors: [Tensor; 4]) -> String {
        let [scale, bias, mean, variance] =
            std::array::from_fn(|at| self.store(&format!("{name}.{}", NORM_TENSORS[at]), &tensors[at]));
        let node = NodeProto::new("BatchNormalization", &[x, &scale, &bias, &mean, &variance], &[]);
        self.add(name, node.with("epsilon", 1e-5_f32).with("momentum", 0.9_f32))
    }

    /// A convolution, a BatchNorm and a ReLU.
    pub fn conv_block(&mut self, name: &str, x: &str, channels: [usize; 2], window: Window) -> String {
        let x = self.conv(&format!("{name}.conv"), x, channels, window, false);
        let fresh = [1.0, 0.0, 0.0, 1.0].map(|value| Tensor::full(DType::F32, [channels[1]], value));
        let x = self.batch_norm(&format!("{name}.bn"), &x, fresh);
        self.apply(name, "Relu", &[&x])
    }

    pub fn dropout(&mut self, name: &str, x: &str, ratio: f32) -> String {
        let ratio = self.store(&format!("{name}.dropout"), &Tensor::scalar(ratio));
        self.apply(name, "Dropout", &[x, &ratio])
    }

    /// Gives each sample this shape.
    pub fn reshape(&mut self, name: &str, x: &str, sample: &[usize]) -> String {
        let sizes = Vec::from_iter([-1].into_iter().chain(sample.iter().map(|&size| size as i64)));
        let shape = self.store(&format!("{name}.shape"), &Tensor::vector(sizes));
        self.apply(name, "Reshape", &[x, &shape])
    }

    /// Moves the channels from the last axis to the first after the batch, or else back.
    pub fn move_channels(&mut self, name: &str, x: &str, rank: usize, to_front: bool) -> String {
        let mut order = Vec::from_iter(0..rank as i64 + 2);
        if to_front {
            order[1..].rotate_right(1)
        } else {
            order[1..].rotate_left(1)
        }
        self.add(name, NodeProto::new("Transpose", &[x], &[]).with("perm", order))
    }
}

/// PyTorch's names for a BatchNorm's tensors, in the order of ONNX's inputs.
pub(crate) const NORM_TENSORS: [&str; 4] = ["weight", "bias", "running_mean", "running_var"];
