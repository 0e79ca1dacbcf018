//! Running a model whose shapes or branches depend on the data, on the fast kernels.
//!
//! A plan needs fixed shapes, so each node such as NonZero, NonMaxSuppression, If or Loop ends one stage and starts the
//! next. The first stage holds for all inputs of one shape, and is kept. The later ones are planned for each run.

use std::sync::Arc;

use onnxfit_graph::Value;
use onnxfit_onnx::{Model, TraceOptions, WeightKind};
use onnxfit_runtime::{Parameters, Program, Session, SessionOptions};
use onnxfit_tensor::Tensor;

use crate::Result;

type Named = Vec<(String, Tensor)>;

/// Runs any model as it is written, and keeps its weights and its first plans between runs.
pub struct StagedRunner {
    stages: Stages,
    parameters: Parameters,
}

impl StagedRunner {
    /// Copies the model's weights in.
    pub fn new(model: &Model, options: &SessionOptions) -> Result<Self> {
        model.check_operators()?;
        let mut parameters = Parameters::new();
        for weight in model.weights().iter().filter(|weight| !matches!(weight.kind, WeightKind::Constant(_))) {
            let tensor = model.tensor(&weight.name)?.cast(TraceOptions::new().computed(weight.ty.dtype));
            parameters.insert(&weight.name, &tensor)?;
        }
        let tracing = TraceOptions::new().parameters(parameters.names());
        let (outputs, strings) = (model.outputs().into_iter().map(|output| output.name), model.string_values());
        let wanted = outputs.filter(|name| !strings.contains(name.as_str())).collect();
        Ok(Self { stages: Stages::new(model, wanted, tracing, options)?, parameters })
    }

    /// The weights, by their names in the model.
    pub fn parameters_mut(&mut self) -> &mut Parameters {
        &mut self.parameters
    }

    /// Every output that does not hold strings, in order and in its declared type.
    pub fn run(&mut self, inputs: &[(&str, &Tensor)]) -> Result<Named> {
        let computed = self.stages.run(&mut self.parameters, inputs)?;
        Ok(self.stages.outputs(inputs, &computed))
    }
}

/// What a stage may look at while it is planned.
#[derive(Clone, Copy, PartialEq)]
enum Sight {
    Types,
    /// The inputs, and the results of earlier stages.
    Values,
    /// The weights too. Only a loop or a branch that decides on what it computes with them needs that, and that part
    /// of it runs on the reference interpreter.
    Weights,
}

struct Recipe {
    model: Model,
    wanted: Vec<String>,
    tracing: TraceOptions,
}

/// Computes some of a model's values, with weights that are kept elsewhere.
pub struct Stages {
    recipe: Arc<Recipe>,
    options: SessionOptions,
    session: Session,
    first: Program,
}

impl Stages {
    /// If a run's inputs end with these two, they are the sources that [`TraceOptions::random`] takes.
    pub const RANDOM_INPUTS: [&str; 2] = ["onnxfit/random-key", "onnxfit/first-sample"];

    /// Whatever the mode of `tracing`, no run changes a running statistic.
    pub fn new(model: &Model, wanted: Vec<String>, tracing: TraceOptions, options: &SessionOptions) -> Result<Self> {
        let recipe = Arc::new(Recipe { model: model.clone(), wanted, tracing: tracing.without_updates() });
        let first = recipe.program(Sight::Types, Vec::new(), Vec::new());
        Ok(Self { recipe, options: options.clone(), session: Session::new(options.clone())?, first })
    }

    /// The wanted values that are not inputs, and those that passed from stage to stage, in the order of the stages.
    pub fn run(&mut self, parameters: &mut Parameters, inputs: &[(&str, &Tensor)]) -> Result<Named> {
        let mut computed = run_on(&mut self.session, parameters, &self.first, inputs)?;
        // A plan that serves once must neither push out those that are kept nor hold on to its results.
        let mut later = None;
        let mut sight = Sight::Values;
        loop {
            let known = with_inputs(&computed, inputs);
            if self.recipe.wanted.iter().all(|name| known.iter().any(|(known, _)| known == name)) {
                return Ok(computed);
            }
            let weights = parameters.names().filter(|_| sight == Sight::Weights);
            let weights = weights.map(|name| Ok((name.to_owned(), parameters.get(name)?))).collect::<Result<_>>()?;
            let program = self.recipe.program(sight, known.iter().map(|&(_, value)| value.clone()).collect(), weights);
            let session = match &mut later {
                Some(session) => session,
                None => later.insert(Session::new(self.options.clone())?),
            };
            let results = run_on(session, parameters, &program, &known)?;
            sight = if results.is_empty() { Sight::Weights } else { Sight::Values };
            computed.extend(results);
        }
    }

    /// Picks the wanted values from a run's inputs and results. An output of the model gets its declared type.
    pub fn outputs(&self, inputs: &[(&str, &Tensor)], computed: &[(String, Tensor)]) -> Named {
        let (known, declared) = (with_inputs(computed, inputs), self.recipe.model.outputs());
        let output = |name: &String| {
            let (_, tensor) = known.iter().find(|(known, _)| known == name)?;
            let dtype = declared.iter().find(|output| output.name == *name).and_then(|output| output.dtype);
            let dtype = dtype.filter(|dtype| dtype.is_float() && tensor.dtype().is_float());
            Some((name.clone(), tensor.cast(dtype.unwrap_or(tensor.dtype()))))
        };
        self.recipe.wanted.iter().filter_map(output).collect()
    }
}

fn with_inputs<'a>(computed: &'a [(String, Tensor)], inputs: &[(&'a str, &'a Tensor)]) -> Vec<(&'a str, &'a Tensor)> {
    computed.iter().map(|(name, tensor)| (name.as_str(), tensor)).chain(inputs.iter().copied()).collect()
}

/// Lends the parameters to a session for one run.
fn run_on(
    session: &mut Session,
    parameters: &mut Parameters,
    program: &Program,
    inputs: &[(&str, &Tensor)],
) -> Result<Named> {
    std::mem::swap(session.parameters_mut(), parameters);
    let outputs = session.run(program, inputs).cloned();
    std::mem::swap(session.parameters_mut(), parameters);
    Ok(outputs?.iter().map(|(name, tensor)| (name.to_owned(), tensor.clone())).collect())
}

impl Recipe {
    /// A stage whose outputs are the new values that it can reach. `values` are those of its inputs, or none.
    fn program(self: &Arc<Self>, sight: Sight, values: Vec<Tensor>, weights: Named) -> Program {
        let recipe = self.clone();
        Program::new(move |b, inputs| {
            for (&(_, input), value) in inputs.iter().zip(&values) {
                b.assume(input, value.clone())?;
            }
            for (name, weight) in &weights {
                b.assume(b.parameter(name, weight.ty())?, weight.clone())?;
            }
            let (inputs, tracing) = match inputs {
                [own @ .., (name, key), (_, first_sample)] if *name == Stages::RANDOM_INPUTS[0] => {
                    (own, recipe.tracing.clone().random(*key, *first_sample))
                }
                _ => (inputs, recipe.tracing.clone()),
            };
            let trace = recipe.model.trace(b, inputs.iter().copied(), &tracing)?;
            let is_new = |(name, _): &(String, Value)| inputs.iter().all(|(given, _)| given != name);
            let mut reached = Vec::from_iter(trace.frontier(&recipe.wanted)?.into_iter().filter(is_new));
            if sight == Sight::Weights && reached.is_empty() {
                // There is nothing more to know, so this names the node that cannot go on.
                recipe.wanted.iter().try_for_each(|name| trace.value(name).map(drop))?;
            }
            reached.sort();
            reached.dedup();
            Ok(reached.iter().try_for_each(|(name, value)| b.output(name, *value))?)
        })
    }
}
