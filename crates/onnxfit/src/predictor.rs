//! A model that is loaded once, and answers many calls.

use std::mem::discriminant;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use onnxfit_data::{Batch, Dataset, Encoding, Input, Location, Part};
use onnxfit_onnx::{Dim, ValueSpec};
use onnxfit_tasks::shared::opened::Opened;
use onnxfit_tasks::{Answer, Evaluator, Job, Purpose, Request, Task, registry};

use crate::device::cores;
use crate::paths::check_order;
use crate::{Data, Error, EvalOptions, Predictions, Result};

/// A model that keeps its weights and plans from one call to the next. Several threads may call it at once, and each
/// then computes in memory of its own.
///
/// ```no_run
/// use onnxfit::{Data, EvalOptions, Predictor};
///
/// let predictor = Predictor::load("runs/reviews/best.onnx", &EvalOptions::new())?;
/// for prediction in predictor.predict([Data::texts(["Arrived late, and broken"])]) {
///     println!("{:?}", prediction?.answer);
/// }
/// # Ok::<(), onnxfit::Error>(())
/// ```
#[derive(Clone)]
pub struct Predictor(Arc<Loaded>);

impl std::fmt::Debug for Predictor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Predictor").field(self.0.opened.network.model()).finish()
    }
}

impl Predictor {
    /// Reads an ONNX file, or fetches one from `hf://OWNER/NAME[/FILE]`.
    pub fn load(model: impl AsRef<Path>, options: &EvalOptions) -> Result<Self> {
        options.check()?;
        check_order(model.as_ref(), Path::new(""))?;
        let (model, request) = (crate::model_files::load(model.as_ref())?, options.request()?);
        let opened = Opened::for_inference(&model, &request)?;
        registry::check(&opened, &request, false)?;
        if opened.network.computes_loss() {
            let loss = opened.network.output();
            return Err(Error::input(format!(
                "the output `{loss}` is a loss; name the one that predicts with --output"
            )));
        }
        Ok(Self(Loaded { opened, request, options: options.clone(), idle: Mutex::default() }.into()))
    }

    /// What [`predict`](crate::predict) gives for these inputs.
    pub fn predict(&self, inputs: impl IntoIterator<Item = impl Into<Data>>) -> Predictions {
        Predictions::new(self.0.clone(), inputs.into_iter().map(|input| input.into().0).collect())
    }
}

pub(crate) struct Loaded {
    pub opened: Opened,
    pub request: Request,
    options: EvalOptions,
    /// What earlier calls have left, the latest last.
    idle: Mutex<Vec<Fitted>>,
}

impl Loaded {
    fn idle(&self) -> MutexGuard<'_, Vec<Fitted>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The model, adapted to this data.
    pub fn fit(&self, data: &Dataset, input: &Location, part: &Part) -> Result<Fitted> {
        let wanted = &data.description().input;
        let mut idle = self.idle();
        if let Some(position) = idle.iter().rposition(|fitted| self.adapts_alike(&fitted.input, wanted)) {
            return Ok(idle.remove(position));
        }
        drop(idle);
        let mut opened = self.opened.clone();
        opened.learn_from(data, &self.request)?;
        let adapted = Job::new(&opened, (data, input, part), &self.request, Purpose::Predict)?.adapt()?;
        onnxfit_tasks::measure::warn_of_losses(part, &adapted)?;
        Ok(Fitted {
            input: wanted.clone(),
            task: adapted.metadata.task,
            batch_size: self.options.inference_batch_size(&adapted),
            encoding: adapted.encoding,
            evaluator: Evaluator::new(adapted.network, adapted.model, self.request.main_session())?,
            opened,
        })
    }

    /// Whether two inputs lead to the same preprocessing. No call may depend on those before it.
    fn adapts_alike(&self, one: &Input, other: &Input) -> bool {
        let is_fixed = |input: &ValueSpec| {
            input.shape.as_ref().is_some_and(|dims| dims.iter().skip(1).map(Dim::fixed).all(|size| size.is_some()))
        };
        let has_own_size = || match &self.opened.stored {
            Some(stored) => stored.image.is_some(),
            None => self.opened.network.model().inputs().iter().all(is_fixed),
        };
        one == other
            || (matches!(one, Input::Images { .. }) && discriminant(one) == discriminant(other) && has_own_size())
    }

    pub fn keep(&self, fitted: Fitted) {
        let mut idle = self.idle();
        if idle.len() > cores() {
            idle.remove(0);
        }
        idle.push(fitted);
    }
}

/// The model, adapted to one kind of input. Within a call, the first such input decides its preprocessing.
pub(crate) struct Fitted {
    pub opened: Opened,
    pub input: Input,
    pub encoding: Encoding,
    pub batch_size: usize,
    task: Task,
    evaluator: Evaluator,
}

impl Fitted {
    pub fn answers(&mut self, batch: &Batch, min_score: f64, top_k: Option<usize>) -> Result<Vec<Answer>> {
        if top_k == Some(0) {
            return Err(Error::input("--top-k must be at least 1"));
        }
        self.evaluator.set_top_k(top_k);
        let answers = self.evaluator.predict(batch, min_score)?;
        if top_k.is_some() && !answers.iter().all(|answer| matches!(answer, Answer::Class { .. })) {
            let task = self.task;
            return Err(Error::input(format!(
                "--top-k lists a sample's likeliest classes, but the model's task is {task}, which has none"
            )));
        }
        Ok(answers)
    }

    pub fn embeddings(&mut self, batch: &Batch) -> Result<Vec<Vec<f32>>> {
        match self.task {
            Task::Classify | Task::Regress => self.evaluator.embed(batch),
            // Its answers are those.
            Task::Embed => Ok(Vec::new()),
            task => Err(Error::input(format!(
                "--embeddings gives one vector for a sample, but the model's task is {task}, which has none"
            ))),
        }
    }
}
