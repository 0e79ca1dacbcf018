//! Optimizer steps on a session.

mod average;
mod cross_check;
mod non_finite;
pub(crate) mod step_graphs;
mod workers;

use std::collections::BTreeMap;
use std::sync::Arc;

use onnxfit_error::{Error, Result};
use onnxfit_graph::{Optimizer, Value, gradients};
use onnxfit_runtime::memory::Footprint;
use onnxfit_runtime::{Outputs, Parameters, Profile, Program, Session};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::computation::Given;
use crate::tables::{HogwildTables, SparseTables};
use crate::{Computation, Scope};
use step_graphs::{GRADIENT_SCALE, HYPER, Loss, StepGraphs, StepSpec};

/// How embedding tables are updated.
enum TableUpdates {
    /// Whole, like any other weight.
    Dense,
    Sparse(Box<SparseTables>),
    Hogwild(Box<HogwildTables>),
}

/// Trains `float32` parameters of a session to lower a loss.
///
/// ```
/// use onnxfit_engine::Trainer;
/// use onnxfit_graph::{Optimizer, UpdateRule};
/// use onnxfit_runtime::{Reference, Session, SessionOptions};
/// use onnxfit_tensor::Tensor;
///
/// let mut session = Session::new(SessionOptions::new(Reference::default()));
/// session.parameters_mut().insert("w", &Tensor::vector(vec![0.0f32]))?;
/// let inputs = [("goal", &Tensor::vector(vec![3.0f32]))];
/// let sgd = Optimizer::new(UpdateRule::Sgd, 0.5);
/// let mut trainer = Trainer::new(session, &["w".into()], sgd, None, |scope| {
///     let (b, goal) = (scope.b, scope.input("goal")?);
///     Ok(b.mean_squared_error(b.parameter("w", b.ty(goal))?, goal)?)
/// })?;
/// assert_eq!(trainer.step(&inputs)?[Trainer::LOSS].to_vec::<f32>(), [9.0]);
/// assert_eq!(trainer.parameters_mut()?.get("w")?.to_vec::<f32>(), [3.0]);
/// # Ok::<(), onnxfit_error::Error>(())
/// ```
pub struct Trainer {
    session: Session,
    optimizer: Optimizer,
    graphs: StepGraphs,
    average_update: Program,
    weight_check: Program,
    steps: u64,
    /// Whether the sums hold gradients that are yet to be applied, rather than stale ones.
    has_gathered: bool,
    /// The names of the gradient sums.
    sums: Vec<String>,
    /// The parameters that the loss itself updates, such as BatchNorm's statistics.
    running: Vec<String>,
    /// The number of Hogwild's workers, each of whose optimizers sees only its share of the steps.
    workers: u64,
    tables: TableUpdates,
}

impl Trainer {
    /// The name of the loss among a step's outputs.
    pub const LOSS: &str = "loss";

    /// A trainer of the session's `trained` parameters. One that the loss does not depend on gets a gradient of zero.
    ///
    /// `loss` builds one `float32` number from a step's inputs, and may add outputs and updates of its own.
    /// `clip_norm` bounds the joint norm of the gradients.
    pub fn new(
        session: Session,
        trained: &[String],
        optimizer: Optimizer,
        clip_norm: Option<f64>,
        loss: impl Fn(&Scope) -> Result<Value> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::with_loss(session, trained, optimizer, clip_norm, Arc::new(loss))
    }

    /// Like [`new`](Self::new), for those of the `trainable` parameters that the loss of the `example` inputs depends on.
    /// If its branches depend on the data, other inputs may need other weights, so all of them train.
    pub fn for_example(
        mut session: Session,
        trainable: &[String],
        optimizer: Optimizer,
        clip_norm: Option<f64>,
        example: &Given,
        loss: impl Fn(&Scope) -> Result<Value> + Send + Sync + 'static,
    ) -> Result<Self> {
        let loss: Arc<Loss> = Arc::new(loss);
        let (types, built) = (types_of(session.parameters(), trainable)?, loss.clone());
        let mut probe = Computation::new(move |scope| built(scope).map(drop));
        let (trained, running) = probe.inspect(&mut session, example, |scope| {
            let (b, loss) = (scope.b, loss(scope)?);
            let values = types.iter().map(|(name, ty)| b.parameter(name, ty.clone())).collect::<Result<Vec<_>, _>>()?;
            let found = trainable.iter().zip(gradients(b, loss, &values)?);
            let trained = found.filter(|(_, gradient)| gradient.is_some() || scope.is_staged());
            Ok((Vec::from_iter(trained.map(|(name, _)| name.clone())), updated_floats(b)))
        })?;
        if probe.is_staged() {
            tracing::info!("the model's shapes or branches depend on the data, so each batch is planned anew");
        }
        Ok(Self { running, ..Self::with_loss(session, &trained, optimizer, clip_norm, loss)? })
    }

    /// Finds the [running statistics](Self::running_statistics), as [`for_example`](Self::for_example) does.
    pub fn find_running_statistics(&mut self, example: &Given) -> Result<()> {
        let (loss, built) = (self.graphs.spec.loss.clone(), self.graphs.spec.loss.clone());
        let mut probe = Computation::new(move |scope| built(scope).map(drop));
        self.running =
            probe.inspect(&mut self.session, example, |scope| loss(scope).map(|_| updated_floats(scope.b)))?;
        Ok(())
    }

    fn with_loss(
        session: Session,
        trained: &[String],
        optimizer: Optimizer,
        clip_norm: Option<f64>,
        loss: Arc<Loss>,
    ) -> Result<Self> {
        let trained = types_of(session.parameters(), trained)?;
        let spec = StepSpec { loss, trained, optimizer, clip_norm, lr_factors: BTreeMap::new() };
        let mut trainer = Self {
            sums: spec.sums().map(|(name, _)| name).collect(),
            average_update: average::average_update(&spec),
            weight_check: non_finite::weight_check(&spec),
            graphs: StepGraphs::new(spec),
            steps: 0,
            has_gathered: false,
            running: Vec::new(),
            workers: 1,
            tables: TableUpdates::Dense,
            session,
            optimizer,
        };
        trainer.restart()?;
        Ok(trainer)
    }

    /// Sets the optimizer's state and the number of updates to zero.
    pub fn restart(&mut self) -> Result<()> {
        self.settle()?;
        self.steps = 0;
        for (name, ty) in &self.graphs.spec.trained {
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
        self.respecify(|spec| spec.optimizer = optimizer)?;
        self.restart()
    }

    /// Multiplies the learning rate of each of these parameters, which needs new plans.
    pub fn set_lr_factors(&mut self, factors: BTreeMap<String, f64>) -> Result<()> {
        self.respecify(|spec| spec.lr_factors = factors)
    }

    fn respecify(&mut self, change: impl FnOnce(&mut StepSpec)) -> Result<()> {
        self.stop_sparse_updates()?;
        let mut spec = StepSpec::clone(&self.graphs.spec);
        change(&mut spec);
        self.graphs = StepGraphs::new(spec);
        Ok(())
    }

    /// Has each [`step`](Self::step) update only the rows that it looks up in any large embedding table, with the very
    /// result that updating them all would have. Gives the names of those tables.
    pub fn start_sparse_updates(&mut self, example: &Given) -> Result<Vec<String>> {
        self.stop_sparse_updates()?;
        // The host moves the rows, and so would fetch whole tables from a GPU in every step.
        if !self.session.options().device().is_host() {
            return Ok(Vec::new());
        }
        let Some(tables) = SparseTables::find(&self.graphs.spec, &self.session, example)? else {
            return Ok(Vec::new());
        };
        let names = tables.names();
        self.tables = TableUpdates::Sparse(tables.into());
        Ok(names)
    }

    fn stop_sparse_updates(&mut self) -> Result<()> {
        self.settle()?;
        if let TableUpdates::Sparse(_) = self.tables {
            self.tables = TableUpdates::Dense;
        }
        Ok(())
    }

    /// Gives the rows of sparsely updated tables the steps that they have missed. All that reads them starts with this.
    fn settle(&mut self) -> Result<()> {
        if let TableUpdates::Sparse(tables) = &mut self.tables { tables.catch_up(&mut self.session) } else { Ok(()) }
    }

    /// The names of the parameters that updates change.
    pub fn trained(&self) -> impl Iterator<Item = &str> {
        self.graphs.spec.trained.iter().map(|(name, _)| name.as_str())
    }

    /// The weights and the optimizer's state. Under [sparse updates](Self::start_sparse_updates), rows may lag behind.
    pub fn parameters(&self) -> &Parameters {
        self.session.parameters()
    }

    /// The weights and the optimizer's state, all up to date.
    pub fn parameters_mut(&mut self) -> Result<&mut Parameters> {
        self.settle()?;
        Ok(self.session.parameters_mut())
    }

    /// Sets the learning rate of later updates.
    pub fn set_lr(&mut self, lr: f64) {
        self.optimizer.lr = lr;
    }

    /// The number of updates so far.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Sets the number of updates so far, on which Adam's bias correction depends.
    pub fn set_steps(&mut self, steps: u64) {
        self.steps = steps;
    }

    fn hyper(&self) -> Tensor {
        self.optimizer.hyper(self.steps / self.workers, DType::F32)
    }

    /// Compiles [`step`](Self::step) for inputs of these types, which also settles the parameters' layout.
    pub fn prepare(&mut self, inputs: &Given) -> Result<()> {
        let hyper = self.hyper();
        self.graphs.fused.prepare(&mut self.session, &[&[(HYPER, &hyper)], inputs].concat())
    }

    /// The forward pass, the backward pass and the update, as one plan. A loss that is not finite updates nothing.
    pub fn step(&mut self, inputs: &Given) -> Result<Outputs> {
        let hyper = self.hyper();
        let inputs = [&[(HYPER, &hyper)], inputs].concat();
        let by_rows = match &mut self.tables {
            TableUpdates::Dense => None,
            TableUpdates::Sparse(tables) => tables.step(&mut self.session, &hyper, &inputs)?,
            TableUpdates::Hogwild(tables) => Some(tables.step(&mut self.session, &self.optimizer, &hyper, &inputs)?),
        };
        let outputs = match by_rows {
            Some(outputs) => outputs,
            None => {
                self.stop_sparse_updates()?;
                self.graphs.fused.run(&mut self.session, &inputs)?
            }
        };
        self.steps += 1;
        Ok(outputs)
    }

    /// Compiles [`accumulate`](Self::accumulate) for inputs of these types.
    pub fn prepare_accumulation(&mut self, inputs: &Given) -> Result<()> {
        self.make_sums()?;
        self.graphs.store.prepare(&mut self.session, inputs)
    }

    /// Adds the gradients of these inputs to those gathered since the last [`apply`](Self::apply).
    pub fn accumulate(&mut self, inputs: &Given) -> Result<Outputs> {
        self.settle()?;
        self.make_sums()?;
        if let (TableUpdates::Hogwild(tables), false) = (&mut self.tables, self.has_gathered) {
            tables.fetch_whole(self.session.parameters_mut(), &self.optimizer)?;
        }
        let computation = if self.has_gathered { &mut self.graphs.accumulate } else { &mut self.graphs.store };
        computation.run(&mut self.session, inputs).inspect(|_| self.has_gathered = true)
    }

    /// Updates the parameters with `scale` times the gathered gradients, and clears those.
    pub fn apply(&mut self, scale: f64) -> Result<()> {
        self.settle()?;
        if !self.has_gathered {
            self.gradients()?;
        }
        let (hyper, scale) = (self.hyper(), Tensor::scalar(scale as f32));
        (self.steps, self.has_gathered) = (self.steps + 1, false);
        self.session.run(&self.graphs.apply, &[(HYPER, &hyper), (GRADIENT_SCALE, &scale)])?;
        let TableUpdates::Hogwild(tables) = &mut self.tables else { return Ok(()) };
        tables.return_whole(self.session.parameters_mut())
    }

    /// Runs another graph on the weights as they are now.
    pub fn run(&mut self, computation: &mut Computation, inputs: &Given) -> Result<Outputs> {
        self.settle()?;
        computation.run(&mut self.session, inputs)
    }

    /// Clears the gathered gradients, with no update.
    pub fn discard(&mut self) {
        self.has_gathered = false;
    }

    /// The sums are as large as the model, and a run of fused steps never needs them.
    fn make_sums(&mut self) -> Result<()> {
        if self.sums.last().is_some_and(|last| self.parameters().ty(last).is_none()) {
            self.graphs.spec.sums().try_for_each(|(name, ty)| self.session.parameters_mut().insert_zeros(&name, ty))?;
        }
        Ok(())
    }

    /// A copy of the optimizer's state.
    pub fn state(&mut self) -> Result<BTreeMap<String, Tensor>> {
        self.settle()?;
        self.state_names().into_iter().map(|name| self.parameters().get(&name).map(|tensor| (name, tensor))).collect()
    }

    /// The names of the parameters that hold it.
    pub fn state_names(&self) -> Vec<String> {
        self.trained().flat_map(|name| self.optimizer.state_names(name)).collect()
    }

    /// Replaces weights, or what [`state`](Self::state) gave. Each tensor must have the type of the one it replaces.
    pub fn load(&mut self, tensors: BTreeMap<String, Tensor>) -> Result<()> {
        let store = self.parameters_mut()?;
        for (name, tensor) in tensors {
            match store.ty(&name) {
                Some(ty) if *ty == tensor.ty() => store.insert(&name, &tensor)?,
                Some(ty) => return Err(Error::input(format!("`{name}` must be {ty}, got {}", tensor.ty()))),
                None => return Err(Error::input(format!("the model has no weight `{name}`"))),
            }
        }
        Ok(())
    }

    /// What a [`step`](Self::step), or one that `accumulates`, would take on these inputs, given so many bytes.
    pub fn footprint(&mut self, inputs: &Given, accumulates: bool, budget: usize) -> Result<Footprint> {
        if accumulates {
            self.make_sums()?;
            return self.graphs.store.footprint(&mut self.session, inputs, budget);
        }
        let hyper = self.hyper();
        self.graphs.fused.footprint(&mut self.session, &[&[(HYPER, &hyper)], inputs].concat(), budget)
    }

    /// Gives back the memory that only steps need.
    pub fn free_workspace(&mut self) {
        self.session.free_workspace();
    }

    /// Where the time of the steps went.
    pub fn profile(&self) -> Profile {
        self.session.profile()
    }
}

fn updated_floats(b: &onnxfit_graph::Builder) -> Vec<String> {
    b.with_graph(|graph| {
        let floats = graph.updates().iter().filter(|(_, value)| graph.dtype(*value) == DType::F32);
        floats.map(|(name, _)| name.clone()).collect()
    })
}

fn types_of(store: &Parameters, names: &[String]) -> Result<Vec<(String, TensorType)>> {
    let missing = |name: &String| onnxfit_graph::Error::Missing { name: name.clone() };
    names.iter().map(|name| Ok((name.clone(), store.ty(name).cloned().ok_or_else(|| missing(name))?))).collect()
}
