//! Small models, small data, and a folder to run the command in.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use onnxfit::data::{Image, Rng, write_npz};
use onnxfit::{DType, Tensor};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model, ValueSpec};
use serde_json::Value;

/// The options that make a run a plain loop of SGD.
pub const PLAIN: &str =
    "--optimizer sgd --lr 0.1 --momentum 0.9 --schedule constant --no-shuffle --head keep --val none";

/// A model that is built layer by layer, from the input `x` to the output `y`.
pub struct Chain {
    pub editor: Editor,
    last: String,
    batch: Dim,
    rng: Rng,
}

impl Chain {
    pub fn new(sample: &[usize]) -> Self {
        Self::with_batch(Dim::Named("batch".into()), sample)
    }

    pub fn with_batch(batch: Dim, sample: &[usize]) -> Self {
        let mut chain = Self { editor: Editor::new(17), last: "x".into(), batch, rng: Rng::keyed(&[7]) };
        chain.editor.set_input(&chain.spec("x", sample));
        chain
    }

    pub fn spec(&self, name: &str, sample: &[usize]) -> ValueSpec {
        let dims = std::iter::once(self.batch.clone()).chain(sample.iter().map(|&size| Dim::Fixed(size)));
        ValueSpec::new(name, DType::F32, Vec::from_iter(dims))
    }

    /// Adds a node that reads the latest value and then these stored tensors.
    pub fn node(mut self, mut node: NodeProto, stored: &[(&str, Tensor)]) -> Self {
        node.input.insert(0, self.last);
        node.input.extend(stored.iter().map(|(name, tensor)| self.editor.add_initializer(name, tensor)));
        self.last = self.editor.add_value("value", node);
        self
    }

    pub fn then(self, op: &str) -> Self {
        self.node(NodeProto::new(op, &[], &[]), &[])
    }

    fn drawn(&mut self, shape: &[usize], fan_in: usize) -> Tensor {
        let bound = (fan_in as f64).sqrt().recip();
        Tensor::from_fn(shape, |_| self.rng.uniform(-bound, bound) as f32)
    }

    fn layer(mut self, node: NodeProto, name: &str, shape: &[usize]) -> Self {
        let fan_in = shape[1..].iter().product();
        let (weight, bias) = (self.drawn(shape, fan_in), self.drawn(&shape[..1], fan_in));
        self.node(node, &[(&format!("{name}.weight"), weight), (&format!("{name}.bias"), bias)])
    }

    pub fn gemm(self, name: &str, inputs: usize, outputs: usize) -> Self {
        self.layer(NodeProto::new("Gemm", &[], &[]).with("transB", 1), name, &[outputs, inputs])
    }

    pub fn conv(self, name: &str, inputs: usize, outputs: usize, side: usize) -> Self {
        self.layer(NodeProto::new("Conv", &[], &[]), name, &[outputs, inputs, side, side])
    }

    pub fn matmul(mut self, name: &str, inputs: usize, outputs: usize) -> Self {
        let (weight, bias) = (self.drawn(&[inputs, outputs], inputs), self.drawn(&[outputs], inputs));
        let product = self.node(NodeProto::new("MatMul", &[], &[]), &[(&format!("{name}.weight"), weight)]);
        product.node(NodeProto::new("Add", &[], &[]), &[(&format!("{name}.bias"), bias)])
    }

    pub fn batch_norm(self, channels: usize) -> Self {
        let stored = [("bn.weight", 1.0), ("bn.bias", 0.0), ("bn.mean", 0.0), ("bn.var", 1.0)];
        let stored = stored.map(|(name, value)| (name, Tensor::full(DType::F32, [channels], value)));
        self.node(NodeProto::new("BatchNormalization", &[], &[]), &stored)
    }

    pub fn finish(mut self, sample: &[usize]) -> Model {
        self.editor.add_node(NodeProto::new("Identity", &[&self.last], &["y"]));
        self.editor.set_output(&self.spec("y", sample));
        self.editor.finish().unwrap()
    }
}

pub fn mlp(inputs: usize, outputs: usize) -> Chain {
    Chain::new(&[inputs]).gemm("body", inputs, 16).then("Relu").gemm("head", 16, outputs)
}

/// Takes gray images of 8 by 8.
pub fn cnn(classes: usize) -> Model {
    let features = Chain::new(&[1, 8, 8]).conv("body", 1, 4, 3).batch_norm(4).then("Relu").then("Flatten");
    features.gemm("head", 4 * 6 * 6, classes).finish(&[classes])
}

/// Rows of 4 numbers, of which the one at the row's class stands out.
pub fn blobs(samples: usize, classes: usize) -> (Tensor, Tensor) {
    let mut rng = Rng::keyed(&[samples as u64]);
    let value = |at: usize| (rng.uniform(-0.5, 0.5) + if at % 4 == at / 4 % classes { 2.0 } else { 0.0 }) as f32;
    (Tensor::from_fn([samples, 4], value), Tensor::from_fn([samples], |sample| (sample % classes) as i64))
}

/// The 64 pixels of a noisy image with a bright band, whose place tells its class.
pub fn band(class: usize, rng: &mut Rng) -> Vec<u8> {
    (0..64).map(|pixel| rng.below(60) as u8 + if pixel / 16 == class { 180 } else { 0 }).collect()
}

/// A temporary folder, which the command runs in.
pub struct Workspace(tempfile::TempDir);

impl Workspace {
    /// A folder that holds `model.onnx`.
    pub fn new(model: &Model) -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        model.save(workspace.path("model.onnx")).unwrap();
        workspace
    }

    /// A folder that also holds [`blobs`] as `data.npz`.
    pub fn with_blobs(model: &Model, classes: usize) -> Self {
        let (workspace, (x, target)) = (Self::new(model), blobs(90, classes));
        workspace.arrays("data.npz", &[("x", x), ("target", target)]);
        workspace
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn arrays(&self, name: &str, arrays: &[(&str, Tensor)]) {
        let owned = Vec::from_iter(arrays.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())));
        write_npz(self.path(name), &owned).unwrap();
    }

    pub fn images(&self, folder: &str, classes: &[&str], each: usize) {
        let mut rng = Rng::keyed(&[1]);
        for (class, name) in classes.iter().enumerate() {
            for index in 0..each {
                let image = Image::new(8, 8, 1, band(class, &mut rng)).unwrap();
                self.write(&format!("{folder}/{name}/{index}.png"), image.to_png());
            }
        }
    }

    pub fn model(&self, name: &str) -> Model {
        Model::load(self.path(name)).unwrap()
    }

    pub fn weight(&self, model: &str, name: &str) -> Vec<f32> {
        self.model(model).tensor(name).unwrap().to_vec()
    }

    pub fn output(&self, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_onnxfit"));
        command.args(arguments.split_whitespace()).current_dir(self.0.path()).env_remove("COLUMNS").output().unwrap()
    }

    fn success(&self, arguments: &str) -> Output {
        let output = self.output(arguments);
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        output
    }

    /// The standard output of a command that must succeed.
    pub fn ok(&self, arguments: &str) -> String {
        String::from_utf8(self.success(arguments).stdout).unwrap()
    }

    /// Its standard error.
    pub fn messages(&self, arguments: &str) -> String {
        String::from_utf8(self.success(arguments).stderr).unwrap()
    }

    pub fn rows(&self, arguments: &str) -> Vec<Value> {
        self.ok(arguments).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn metric(&self, model: &str, data: &str, name: &str) -> f64 {
        self.rows(&format!("eval {model} {data} --json"))[0][name].as_f64().unwrap()
    }

    /// Checks that a command ends as bad input should: with code 2, one message that has these parts, and no run.
    pub fn refuses(&self, arguments: &str, parts: &[&str]) {
        let output = self.output(arguments);
        let messages = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), messages.matches("error: ").count()), (Some(2), 1), "{messages}");
        let (_, error) = messages.split_once("error: ").unwrap();
        assert!(parts.iter().all(|part| error.contains(part)), "{parts:?} in {error}");
        assert!(output.stdout.is_empty() && !self.path("runs").exists(), "{arguments}");
    }
}

/// A path as this system prints it.
pub fn native(path: &str) -> String {
    path.replace('/', std::path::MAIN_SEPARATOR_STR)
}

pub fn assert_close(left: &[f32], right: &[f32]) {
    assert!(
        left.len() == right.len() && left.iter().zip(right).all(|(a, b)| (a - b).abs() < 1e-4),
        "{left:?} {right:?}"
    );
}
