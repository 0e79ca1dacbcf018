//! A model's training step, with no loader, on made-up data and with a made-up loss.

use onnxfit_cpu::CpuDevice;
use onnxfit_error::Result;
use onnxfit_graph::{Optimizer, RandomStream, UpdateRule, clip_grad_norm, gradients};
use onnxfit_onnx::{Mode, Model, TraceOptions, WeightKind};
use onnxfit_runtime::{Program, Session, SessionOptions};
use onnxfit_tensor::{DType, Tensor};

pub struct Training {
    pub session: Session,
    pub program: Program,
    pub inputs: Vec<(String, Tensor)>,
}

impl Training {
    /// For a model with one input, of a shape such as `8x3x64x64`. The weights whose names hold `part` train, by AdamW with
    /// clipping.
    pub fn new(device: CpuDevice, path: &str, shape: &str, part: &str) -> Result<Self> {
        let (model, mut session) = (Model::load(path)?, Session::new(SessionOptions::new(device)));
        let (optimizer, mut weights) = (Optimizer::new(UpdateRule::Adam { decoupled: true }, 1e-5), model.weights());
        weights.retain(|weight| !matches!(weight.kind, WeightKind::Constant(_)));
        let trained =
            weights.iter().filter(|weight| weight.kind == WeightKind::Trainable && weight.name.contains(part));
        let trained = Vec::from_iter(trained.map(|weight| (weight.name.clone(), weight.ty.clone())));
        for weight in &weights {
            session.parameters_mut().share(&weight.name, model.shared(&weight.name, DType::F32)?);
        }
        for (name, ty) in &trained {
            for state in optimizer.state_names(name) {
                session.parameters_mut().insert_zeros(&state, ty.clone())?;
            }
        }
        let shape =
            Vec::from_iter(shape.split('x').map(|size| size.parse::<usize>().expect("a shape such as 8x3x64x64")));
        let (input, noise) = (model.inputs().remove(0), RandomStream::new(0, 0));
        let x = Tensor::from_fn(shape, |at| noise.uniform(at as u64)).cast(input.dtype.unwrap_or(DType::F32));
        let inputs = [("x", x), ("hyper", optimizer.hyper(0, DType::F32)), ("key", Tensor::scalar(0i64))];
        let program = Program::new(move |b, inputs| {
            let options =
                TraceOptions::new().mode(Mode::Training).parameters(weights.iter().map(|weight| &weight.name));
            let options = options.random(inputs.get("key")?, b.scalar(DType::I64, 0.0));
            let mut loss = b.scalar(DType::F32, 0.0);
            for (_, output) in model.trace(b, [(&input.name, inputs.get("x")?)], &options)?.outputs()? {
                loss = b.add(loss, b.mean_all(b.square(output)?)?)?;
            }
            let values =
                trained.iter().map(|(name, ty)| b.parameter(name, ty.clone())).collect::<Result<Vec<_>, _>>()?;
            let found =
                values.iter().zip(gradients(b, loss, &values)?).filter_map(|(&x, gradient)| Some((x, gradient?)));
            let (values, found): (Vec<_>, Vec<_>) = found.unzip();
            let clipped = clip_grad_norm(b, &found, b.scalar(DType::F32, 1.0))?.0;
            optimizer.apply(b, inputs.get("hyper")?, &Vec::from_iter(values.into_iter().zip(clipped)))?;
            Ok(b.output("loss", loss)?)
        });
        Ok(Self { session, program, inputs: inputs.map(|(name, tensor)| (name.to_owned(), tensor)).into() })
    }

    pub fn step(&mut self) -> Result<()> {
        self.session.run(&self.program, &onnxfit_tensor::borrowed(&self.inputs)).map(drop)
    }

    /// A line for each step of the plan.
    pub fn lines(&mut self) -> Result<Vec<String>> {
        let schedule = self.session.compile(&self.program, &onnxfit_tensor::borrowed(&self.inputs))?;
        let printed = schedule.expect("the CPU has schedules").to_string();
        Ok(printed.lines().filter(|line| line.contains(" -> ")).map(str::to_owned).collect())
    }
}
