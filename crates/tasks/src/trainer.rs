//! Optimizer steps on a session.

mod missed;
mod recipe;
mod rows;
mod tables;

use std::collections::BTreeMap;
use std::sync::Arc;

use onnxfit_graph::{Builder, Optimizer, Value};
use onnxfit_runtime::memory::PlanMemory;
use onnxfit_runtime::{BoxedError, Outputs, Parameters, Program, Result, Session};
use onnxfit_tensor::{DType, Tensor, TensorType};
use onnxfit_train::SharedFloats;

use recipe::{Recipe, add_probes, changed};
use tables::Tables;

const HYPER: &str = "trainer/hyper";
const SCALE: &str = "trainer/scale";

/// Trains `float32` parameters of a session to lower a loss.
///
/// ```
/// use onnxfit_graph::{Optimizer, UpdateRule};
/// use onnxfit_runtime::{Session, SessionOptions};
/// use onnxfit_tasks::Trainer;
/// use onnxfit_tensor::Tensor;
///
/// let mut session = Session::new(SessionOptions::default())?;
/// session.parameters_mut().insert("w", &Tensor::vector(vec![0.0f32]))?;
/// let inputs = [("goal", &Tensor::vector(vec![3.0f32]))];
/// let sgd = Optimizer::new(UpdateRule::Sgd, 0.5);
/// let mut trainer = Trainer::new(session, &["w"], sgd, None, &inputs, |b, inputs| {
///     let goal = inputs[0].1;
///     Ok(b.mean_squared_error(b.parameter("w", b.ty(goal))?, goal)?)
/// })?;
/// assert_eq!(trainer.step(&inputs)?[Trainer::LOSS].to_vec::<f32>(), [9.0]);
/// assert_eq!(trainer.parameters().get("w")?.to_vec::<f32>(), [3.0]);
/// # Ok::<(), onnxfit_runtime::Error>(())
/// ```
pub struct Trainer {
    session: Session,
    optimizer: Optimizer,
    recipe: Arc<Recipe>,
    fused: Program,
    /// For the first part of a batch, which saves clearing the sums and adding to zeros.
    store: Program,
    accumulate: Program,
    apply: Program,
    steps: u64,
    /// Whether the sums hold gradients that are yet to be applied, rather than stale ones.
    has_gathered: bool,
    /// The names of the sums.
    sums: Vec<String>,
    /// The parameters that the loss itself updates, such as BatchNorm's statistics.
    running: Vec<String>,
    /// The number of Hogwild's workers, each of whose optimizers sees only its share of the steps.
    workers: u64,
    tables: Option<Box<Tables>>,
}

impl Trainer {
    /// The name of the loss among a step's outputs.
    pub const LOSS: &str = "loss";

    /// A trainer of those of the session's `trainable` parameters that the loss of the `example` inputs depends on.
    ///
    /// `loss` builds one `float32` number from a step's inputs, and may add outputs and updates of its own.
    /// `clip_norm` bounds the joint norm of the gradients.
    pub fn new(
        session: Session,
        trainable: &[impl AsRef<str>],
        optimizer: Optimizer,
        clip_norm: Option<f64>,
        example: &[(&str, &Tensor)],
        loss: impl Fn(&Builder, &[(&str, Value)]) -> Result<Value, BoxedError> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (trained, running) = changed(session.parameters(), trainable, example, &loss)?;
        Ok(Self { running, ..Self::of_all(session, &trained, optimizer, clip_norm, loss)? })
    }

    /// Like [`new`](Self::new), for all of `trained`. One that the loss does not depend on gets a gradient of zero.
    pub fn of_all(
        session: Session,
        trained: &[String],
        optimizer: Optimizer,
        clip_norm: Option<f64>,
        loss: impl Fn(&Builder, &[(&str, Value)]) -> Result<Value, BoxedError> + Send + Sync + 'static,
    ) -> Result<Self> {
        let trained = trained.iter().map(|name| Ok((name.clone(), type_of(session.parameters(), name)?)));
        let trained = trained.collect::<Result<_>>()?;
        let recipe =
            Arc::new(Recipe { loss: Arc::new(loss), trained, optimizer, clip_norm, hastened: (Vec::new(), 1.0) });
        let [fused, store, accumulate, apply] = recipe.programs();
        let mut trainer = Self {
            sums: recipe.sums().map(|(name, _)| name).collect(),
            steps: 0,
            has_gathered: false,
            running: Vec::new(),
            workers: 1,
            tables: None,
            session,
            optimizer,
            recipe,
            fused,
            store,
            accumulate,
            apply,
        };
        trainer.restart()?;
        Ok(trainer)
    }

    /// Sets the optimizer's state and the number of updates to zero.
    pub fn restart(&mut self) -> Result<()> {
        self.steps = 0;
        for (name, ty) in &self.recipe.trained {
            for state in self.optimizer.state_names(name) {
                self.session.parameters_mut().insert_zeros(&state, ty.clone())?;
            }
        }
        Ok(())
    }

    /// Sets the hyperparameters of later updates. Another rule needs new plans, and [restarts](Self::restart).
    pub fn set_optimizer(&mut self, optimizer: Optimizer) -> Result<()> {
        if std::mem::replace(&mut self.optimizer, optimizer).rule == optimizer.rule {
            return Ok(());
        }
        self.recipe = Arc::new(Recipe { optimizer, ..Recipe::clone(&self.recipe) });
        [self.fused, self.store, self.accumulate, self.apply] = self.recipe.programs();
        self.restart()
    }

    /// Multiplies the learning rate of these parameters by `factor`, which needs new plans.
    pub(crate) fn hasten(&mut self, names: Vec<String>, factor: f64) {
        self.recipe = Arc::new(Recipe { hastened: (names, factor), ..Recipe::clone(&self.recipe) });
        [self.fused, self.store, self.accumulate, self.apply] = self.recipe.programs();
    }

    /// Replaces the loss, and so the plans. The optimizer's state and any gathered gradients stay.
    pub fn set_loss(
        &mut self,
        loss: impl Fn(&Builder, &[(&str, Value)]) -> Result<Value, BoxedError> + Send + Sync + 'static,
    ) {
        self.recipe = Arc::new(Recipe { loss: Arc::new(loss), ..Recipe::clone(&self.recipe) });
        [self.fused, self.store, self.accumulate, _] = self.recipe.programs();
    }

    /// The names of the parameters that updates change.
    pub fn trained(&self) -> impl Iterator<Item = &str> {
        self.recipe.trained.iter().map(|(name, _)| name.as_str())
    }

    /// The weights and the optimizer's state.
    pub fn parameters(&self) -> &Parameters {
        self.session.parameters()
    }

    /// The weights and the optimizer's state, for writing.
    pub fn parameters_mut(&mut self) -> &mut Parameters {
        self.session.parameters_mut()
    }

    /// Sets the learning rate of later updates.
    pub fn set_lr(&mut self, lr: f64) {
        self.optimizer.lr = lr;
    }

    /// Sets the number of updates so far, on which Adam's bias correction depends.
    pub fn set_steps(&mut self, steps: u64) {
        self.steps = steps;
    }

    fn hyper(&self) -> Tensor {
        self.optimizer.hyper(self.steps / self.workers, DType::F32)
    }

    /// Compiles [`step`](Self::step) for inputs of these types, which also settles the parameters' layout.
    pub fn prepare(&mut self, inputs: &[(&str, &Tensor)]) -> Result<()> {
        let hyper = self.hyper();
        self.session.prepare(&self.fused, &[&[(HYPER, &hyper)], inputs].concat())
    }

    /// The forward pass, the backward pass and the update, as one plan. A loss that is not finite updates nothing.
    pub fn step(&mut self, inputs: &[(&str, &Tensor)]) -> Result<&Outputs> {
        let hyper = self.hyper();
        let inputs = [&[(HYPER, &hyper)], inputs].concat();
        let outputs = match &mut self.tables {
            Some(tables) => tables.step(&mut self.session, &self.optimizer, &inputs),
            None => self.session.run(&self.fused, &inputs),
        };
        outputs.inspect(|_| self.steps += 1)
    }

    /// Compiles [`accumulate`](Self::accumulate) for inputs of these types.
    pub fn prepare_accumulation(&mut self, inputs: &[(&str, &Tensor)]) -> Result<()> {
        self.make_sums()?;
        self.session.prepare(&self.store, inputs)
    }

    /// Adds the gradients of these inputs to those gathered since the last [`apply`](Self::apply).
    pub fn accumulate(&mut self, inputs: &[(&str, &Tensor)]) -> Result<&Outputs> {
        self.make_sums()?;
        if let Some(tables) = self.tables.as_mut().filter(|_| !self.has_gathered) {
            tables.fetch_whole(self.session.parameters_mut(), &self.optimizer)?;
        }
        let program = if self.has_gathered { &self.accumulate } else { &self.store };
        self.session.run(program, inputs).inspect(|_| self.has_gathered = true)
    }

    /// Updates the parameters with `scale` times the gathered gradients, and clears those.
    pub fn apply(&mut self, scale: f64) -> Result<()> {
        self.gradients()?;
        let (hyper, scale) = (self.hyper(), Tensor::scalar(scale as f32));
        (self.steps, self.has_gathered) = (self.steps + 1, false);
        self.session.run(&self.apply, &[(HYPER, &hyper), (SCALE, &scale)])?;
        self.tables.as_mut().map_or(Ok(()), |tables| tables.return_whole(self.session.parameters_mut()))
    }

    /// Clears the gathered gradients, with no update.
    pub fn discard(&mut self) {
        self.has_gathered = false;
    }

    /// The sums are as large as the model, and a run of fused steps never needs them.
    fn make_sums(&mut self) -> Result<()> {
        if self.sums.last().is_some_and(|last| self.parameters().ty(last).is_none()) {
            self.recipe.sums().try_for_each(|(name, ty)| self.session.parameters_mut().insert_zeros(&name, ty))?;
        }
        Ok(())
    }

    /// The gathered gradients, which may be changed before they are applied.
    pub(crate) fn gradients(&mut self) -> Result<Vec<&mut [f32]>> {
        self.make_sums()?;
        let mut sums = self.session.parameters_mut().flats_mut(&self.sums)?;
        if !std::mem::replace(&mut self.has_gathered, true) {
            sums.iter_mut().for_each(|sum| sum.fill(0.0));
        }
        Ok(sums)
    }

    /// Keeps [`gradients`](Self::gradients) in the layout that the `example` gives them, whatever inputs come later.
    pub(crate) fn pin_gradients(&mut self, example: &[(&str, &Tensor)]) -> Result<()> {
        self.discard();
        self.prepare_accumulation(example)?;
        self.sums.iter().try_for_each(|sum| self.session.parameters_mut().pin(sum))
    }

    /// The `float32` parameters that the loss updates by itself.
    pub(crate) fn running(&mut self) -> Result<Vec<&mut [f32]>> {
        self.session.parameters_mut().flats_mut(&self.running)
    }

    /// Becomes one of so many Hogwild `workers`, with a twin for each [trained](Self::trained) parameter. Gives the
    /// positions of the embedding tables, whose twins steps now read and update a row at a time.
    pub(crate) fn share(
        &mut self,
        example: &[(&str, &Tensor)],
        twins: &[SharedFloats],
        workers: usize,
    ) -> Result<Vec<usize>> {
        self.prepare(example)?;
        self.recipe.trained.iter().try_for_each(|(name, _)| self.session.parameters_mut().pin(name))?;
        self.workers = workers as u64;
        let positions = rows::find_tables(&self.recipe, example)?;
        self.tables = (!positions.is_empty()).then(|| Box::new(Tables::new(&self.recipe, &positions, twins)));
        Ok(positions)
    }

    /// Gives each row of the shared tables the updates that it has missed.
    pub(crate) fn catch_up(&mut self) -> Result<()> {
        self.tables.as_mut().map_or(Ok(()), |tables| tables.catch_up(self.session.parameters_mut(), &self.optimizer))
    }

    pub(crate) fn stop_sharing(&mut self) {
        (self.workers, self.tables) = (1, None);
    }

    /// A copy of the optimizer's state.
    pub fn state(&self) -> Result<BTreeMap<String, Tensor>> {
        self.state_names().into_iter().map(|name| self.parameters().get(&name).map(|tensor| (name, tensor))).collect()
    }

    pub(crate) fn state_names(&self) -> Vec<String> {
        self.trained().flat_map(|name| self.optimizer.state_names(name)).collect()
    }

    /// Replaces weights, or what [`state`](Self::state) gave. Each tensor must have the type of the one it replaces.
    pub fn load(&mut self, tensors: BTreeMap<String, Tensor>) -> Result<()> {
        for (name, tensor) in tensors {
            match self.parameters().ty(&name).cloned() {
                Some(ty) if ty == tensor.ty() => self.parameters_mut().insert(&name, &tensor)?,
                Some(expected) => Err(onnxfit_graph::Error::Mismatch { name, expected, got: tensor.ty() })?,
                None => Err(onnxfit_graph::Error::Missing { name })?,
            }
        }
        Ok(())
    }

    /// What a [`step`](Self::step), or one that `accumulates`, would take on these inputs, given so many bytes.
    pub(crate) fn memory(
        &mut self,
        inputs: &[(&str, &Tensor)],
        accumulates: bool,
        budget: usize,
    ) -> Result<PlanMemory> {
        if accumulates {
            self.make_sums()?;
            return self.session.memory(&self.store, inputs, budget);
        }
        let hyper = self.hyper();
        self.session.memory(&self.fused, &[&[(HYPER, &hyper)], inputs].concat(), budget)
    }

    /// Gives back the memory that only steps need.
    pub fn free_workspace(&mut self) {
        self.session.free_workspace();
    }

    /// Where the time of the steps went.
    pub fn profile(&self) -> onnxfit_runtime::Profile {
        self.session.profile()
    }

    /// Names the first input, weight or node that gives an infinity or a NaN on the way to the loss. Updates nothing.
    pub fn find_non_finite(&mut self, inputs: &[(&str, &Tensor)]) -> Result<Option<String>> {
        let recipe = self.recipe.clone();
        let probe = Program::new(move |b, inputs| add_probes(&recipe, b, inputs));
        let outputs = self.session.run(&probe, inputs)?;
        let first = outputs.iter().find(|(_, probe)| probe.to_vec::<f32>()[0].is_nan());
        Ok(first.and_then(|(name, _)| Some(name.split_once(' ')?.1.to_owned())))
    }
}

fn type_of(store: &Parameters, name: &str) -> Result<TensorType> {
    Ok(store.ty(name).cloned().ok_or_else(|| onnxfit_graph::Error::Missing { name: name.into() })?)
}

#[cfg(test)]
mod tests {
    use onnxfit_graph::UpdateRule;
    use onnxfit_runtime::SessionOptions;

    use super::*;

    fn rows(range: std::ops::Range<usize>) -> Tensor {
        Tensor::from_fn([range.len(), 3], |index| (range.start * 3 + index) as f32 / 7.0)
    }

    fn trainer(clip_norm: Option<f64>) -> Trainer {
        let mut session = Session::new(SessionOptions::default()).unwrap();
        let weight = Tensor::from_fn([3, 2], |index| 0.5 + index as f32);
        ["w", "unused"].iter().for_each(|name| session.parameters_mut().insert(name, &weight).unwrap());
        let adamw = Optimizer::new(UpdateRule::Adam { decoupled: true }, 0.1);
        Trainer::new(session, &["w", "unused"], adamw, clip_norm, &[("x", &rows(0..4))], move |b, inputs| {
            let y = b.matmul(inputs[0].1, b.parameter("w", weight.ty())?)?;
            Ok(b.mean_all(b.named("root", || b.sqrt(y))?)?)
        })
        .unwrap()
    }

    #[test]
    fn parts_add_up_to_the_fused_step() {
        for clip_norm in [None, Some(0.01)] {
            let (mut whole, mut parts) = (trainer(clip_norm), trainer(clip_norm));
            for _ in 0..3 {
                whole.step(&[("x", &rows(0..4))]).unwrap();
                parts.accumulate(&[("x", &rows(0..2))]).unwrap();
                parts.accumulate(&[("x", &rows(2..4))]).unwrap();
                parts.apply(0.5).unwrap();
            }
            assert_eq!(Vec::from_iter(whole.trained()), ["w"]);
            for name in ["w", "optimizer/exp_avg/w"] {
                let [left, right] = [&whole, &parts].map(|one| one.parameters().get(name).unwrap().to_vec::<f32>());
                assert!(left.iter().zip(&right).all(|(a, b)| (a / b - 1.0).abs() < 1e-5), "{left:?} {right:?}");
            }
        }
    }

    #[test]
    fn a_loss_that_is_not_finite_is_traced_to_its_node() {
        let mut trainer = trainer(None);
        assert_eq!(trainer.find_non_finite(&[("x", &rows(0..4))]).unwrap(), None);
        let negative = Tensor::full(DType::F32, [4, 3], -1.0);
        assert!(trainer.step(&[("x", &negative)]).unwrap()[Trainer::LOSS].to_vec::<f32>()[0].is_nan());
        assert_eq!(trainer.find_non_finite(&[("x", &negative)]).unwrap().unwrap(), "node `root` (Sqrt)");
    }
}
