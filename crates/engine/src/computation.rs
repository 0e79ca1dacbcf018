//! Running a graph as one plan, or in stages if its shapes or branches depend on the data.
//!
//! A plan needs fixed shapes, so each node such as NonZero, NonMaxSuppression, If or Loop ends one stage and starts the
//! next. The first stage holds for all inputs of one shape, and is kept. The later ones are planned for each run.

use std::sync::Arc;

use onnxfit_error::{Error, Result};
use onnxfit_graph::{Builder, Problem};
use onnxfit_runtime::memory::Footprint;
use onnxfit_runtime::{Inputs, Outputs, Program, Session};
use onnxfit_tensor::Tensor;

use crate::scope::{Knowledge, Scope, Stage, Stop};

pub(crate) type Given<'a> = [(&'a str, &'a Tensor)];
type Build = dyn Fn(&Scope) -> Result<()> + Send + Sync;

/// Whether a graph could not be built for want of the data's values. That includes a gradient that would have to cross a
/// dynamic region, which [bridging](onnxfit_onnx::TraceOptions::bridging) makes opaque.
pub fn needs_stages(error: &Error) -> bool {
    matches!(error.cause(), Some(onnxfit_onnx::Error::DataDependent { .. }))
        || error.cause().and_then(onnxfit_graph::Error::problem) == Some(&Problem::NoGradient)
}

/// A graph for inputs of any shape and any values.
pub struct Computation {
    build: Arc<Build>,
    whole: Program,
    first_stage: Program,
    /// Whether the last stage can start from the earlier ones' results, which no gradient can cross.
    is_forward_only: bool,
    is_staged: bool,
}

impl Computation {
    /// A graph that takes no gradients and updates nothing. `build` may be called several times for one run.
    pub fn forward(build: impl Fn(&Scope) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { is_forward_only: true, ..Self::new(build) }
    }

    /// Any graph. If it runs in stages, those only settle its shapes and branches, and then all of it is planned anew.
    pub fn new(build: impl Fn(&Scope) -> Result<()> + Send + Sync + 'static) -> Self {
        let build: Arc<Build> = Arc::new(build);
        let program = |stage: fn() -> Stage<'static>| {
            let build = build.clone();
            Program::new(move |b, inputs| build_stage(&*build, stage(), b, inputs).map(drop))
        };
        Self {
            whole: program(|| Stage::Whole),
            first_stage: program(|| Stage::First),
            build,
            is_forward_only: false,
            is_staged: false,
        }
    }

    /// Whether it has turned out that no one plan holds.
    pub fn is_staged(&self) -> bool {
        self.is_staged
    }

    /// Compiles it for inputs of these types, unless its plans depend on their values too.
    pub fn prepare(&mut self, session: &mut Session, inputs: &Given) -> Result<()> {
        self.as_one_plan(|whole| session.prepare(whole, inputs)).map(drop)
    }

    /// What a run would take, given so many bytes. Of a staged one, only the first stage can be known ahead.
    pub fn footprint(&mut self, session: &mut Session, inputs: &Given, budget: usize) -> Result<Footprint> {
        let whole = self.as_one_plan(|whole| session.footprint(whole, inputs, budget))?;
        whole.map_or_else(|| session.footprint(&self.first_stage, inputs, budget), Ok)
    }

    /// Runs it, and applies its updates to the session's parameters.
    pub fn run(&mut self, session: &mut Session, inputs: &Given) -> Result<Outputs> {
        if let Some(outputs) = self.as_one_plan(|whole| session.run(whole, inputs).cloned())? {
            return Ok(outputs);
        }
        match self.run_stages(session, inputs, self.is_forward_only)? {
            Ending::Finished(outputs) => Ok(outputs),
            Ending::Settled(known) => session.run_once(inputs, |b, declared| {
                assume(b, declared, inputs)?;
                (self.build)(&Scope::at(Stage::Again(&known), b, declared))
            }),
        }
    }

    /// Lets `look` build on a scope in which the graph of these very inputs can be traced. That graph is not run.
    pub(crate) fn inspect<T>(
        &mut self,
        session: &mut Session,
        inputs: &Given,
        look: impl Fn(&Scope) -> Result<T>,
    ) -> Result<T> {
        let look_at = |stage: Stage| {
            let b = Builder::new();
            let declared = Inputs::declare(&b, inputs)?;
            if !matches!(stage, Stage::Whole) {
                assume(&b, &declared, inputs)?;
            }
            look(&Scope::at(stage, &b, &declared))
        };
        if let Some(found) = self.as_one_plan(|_| look_at(Stage::Whole))? {
            return Ok(found);
        }
        match self.run_stages(session, inputs, false)? {
            Ending::Settled(known) => look_at(Stage::Again(&known)),
            Ending::Finished(_) => look_at(Stage::Whole),
        }
    }

    fn as_one_plan<T>(&mut self, attempt: impl FnOnce(&Program) -> Result<T>) -> Result<Option<T>> {
        match (!self.is_staged).then(|| attempt(&self.whole)).transpose() {
            Err(error) if needs_stages(&error) => {
                tracing::debug!("{error}, so each batch is planned anew");
                self.is_staged = true;
                Ok(None)
            }
            result => result,
        }
    }

    fn run_stages(&self, session: &mut Session, inputs: &Given, may_finish: bool) -> Result<Ending> {
        let owned = |outputs: &Outputs| Vec::from_iter(outputs.iter().map(|(name, x)| (name.to_owned(), x.clone())));
        let mut known = Knowledge { values: owned(session.run(&self.first_stage, inputs)?), weights: None };
        let mut needed_weights = None;
        loop {
            let names = Vec::from_iter(known.values.iter().map(|(name, _)| Knowledge::input_name(name)));
            let earlier = names.iter().zip(&known.values).map(|(name, (_, value))| (name.as_str(), value));
            let (all, mut stop) = (Vec::from_iter(inputs.iter().copied().chain(earlier)), None);
            let outputs = session.run_once(&all, |b, declared| {
                assume(b, declared, &all)?;
                stop = build_stage(&*self.build, Stage::Later { known: &known, may_finish }, b, declared)?;
                Ok(())
            })?;
            needed_weights = known.weights.take().or(needed_weights);
            match stop {
                None => return Ok(Ending::Finished(outputs)),
                Some(Stop::Settled) => return Ok(Ending::Settled(Knowledge { weights: needed_weights, ..known })),
                Some(Stop::Waiting) if outputs.iter().next().is_none() => {
                    known.weights = Some(session.parameters().clone())
                }
                Some(Stop::Waiting) => known.values.extend(owned(&outputs)),
            }
        }
    }
}

enum Ending {
    Finished(Outputs),
    Settled(Knowledge),
}

fn build_stage(build: &Build, stage: Stage, b: &Builder, inputs: &Inputs) -> Result<Option<Stop>> {
    let scope = Scope::at(stage, b, inputs);
    let built = build(&scope);
    scope.stop.get().map_or(built.map(|()| None), |stop| Ok(Some(stop)))
}

/// Lets shapes and branches follow from the inputs' values. The graph then holds for those alone.
fn assume(b: &Builder, declared: &Inputs, inputs: &Given) -> Result<()> {
    Ok(declared.iter().zip(inputs).try_for_each(|((_, value), &(_, tensor))| b.assume(value, tensor.clone()))?)
}
