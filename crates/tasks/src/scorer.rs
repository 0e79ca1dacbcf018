//! Running a network for its metrics and its predictions.

use std::sync::Arc;

use onnxfit_data::{Batch, ImagePipeline};
use onnxfit_graph::{Builder, IGNORED_TARGET, Value};
use onnxfit_onnx::{Mode, TraceOptions};
use onnxfit_runtime::{Parameters, Program, Session, SessionOptions};
use onnxfit_tensor::{Tensor, borrowed};
use onnxfit_train::Mistake;

use crate::network::refusal;
use crate::prediction::likeliest;
use crate::stats::{MAX_CONFUSED_CLASSES, label};
use crate::{Answer, Criterion, Metadata, Network, Result, Stats};

pub(crate) const TARGETS: &str = "onnxfit/targets";
const SCORES: &str = "scores";
const LOSSES: &str = "losses";
/// How many of a sample's targets the report shows.
const SHOWN_TARGETS: usize = 8;

/// A network in inference mode, on a session of its own.
pub struct Scorer {
    network: Arc<Network>,
    criterion: Criterion,
    labels: Arc<[String]>,
    pipeline: Option<ImagePipeline>,
    session: Session,
    score: Program,
    predict: Program,
}

impl Scorer {
    /// A scorer with the network's own weights, and the criterion, labels and preprocessing of `metadata`.
    pub fn new(network: Network, metadata: &Metadata, options: SessionOptions) -> Result<Self> {
        let (network, criterion) = (Arc::new(network), metadata.criterion);
        let mut session = Session::new(options)?;
        *session.parameters_mut() = network.parameters()?;
        let program = |has_targets: bool| {
            let network = network.clone();
            Program::new(move |b, inputs| Ok(build(&network, criterion, b, inputs, has_targets)?))
        };
        let (score, predict) = (program(true), program(false));
        let (labels, pipeline) = (metadata.labels.as_slice().into(), metadata.image.clone());
        Ok(Self { network, criterion, labels, pipeline, session, score, predict })
    }

    pub(crate) fn set_weights(&mut self, weights: Parameters) {
        self.session.parameters_mut().append(weights);
    }

    /// The statistics of all the samples of `batches`.
    pub fn score(&mut self, batches: impl Iterator<Item = Result<Batch>>) -> Result<Stats> {
        let mut stats = Stats::new(self.criterion, 0, 0.0);
        stats.labels = self.labels.clone();
        for batch in batches {
            self.network.parts(&batch?).try_for_each(|part| self.score_part(&part, &mut stats))?;
        }
        Ok(stats)
    }

    fn score_part(&mut self, part: &Batch, stats: &mut Stats) -> Result<()> {
        let mut inputs = self.network.feed(part)?;
        let shape = self.network.output_shape_for(&inputs)?;
        let targets = self.criterion.targets(part, self.network.output(), &shape)?;
        let expected = targets.tensor.to_vec::<f32>();
        inputs.push((TARGETS.into(), targets.tensor));
        let outputs = self.session.run(&self.score, &borrowed(&inputs))?;
        let (scores, losses) = (outputs[SCORES].values::<f32>()?, outputs[LOSSES].values::<f32>()?);
        stats.count += targets.count as f64;
        stats.loss_sum += losses.iter().copied().map(f64::from).sum::<f64>();
        if self.criterion == Criterion::Own {
            return Ok(());
        }
        let (width, classes) = (expected.len() / part.len(), self.criterion.classes(&shape));
        let predict = |scores: &[f32]| match self.criterion {
            Criterion::SquaredError => scores[0],
            _ if scores.iter().any(|score| score.is_nan()) => f32::NAN,
            Criterion::Binary => f32::from(scores[0] > 0.0),
            _ => likeliest(scores) as f32,
        };
        let predicted = Vec::from_iter(scores.chunks(scores.len() / expected.len()).map(predict));
        if self.criterion == Criterion::SquaredError {
            tally_numbers(stats, &expected, &predicted, width);
        } else {
            tally_classes(stats, &expected, &predicted, classes);
        }
        let samples = losses.chunks(width).zip(expected.chunks(width).zip(predicted.chunks(width)));
        for (sample, (losses, (expected, predicted))) in samples.enumerate().filter(|(_, (_, (e, p)))| e != p) {
            let loss = losses.iter().copied().map(f64::from).sum::<f64>() / width as f64;
            let names = classes.map(|_| &*self.labels);
            stats.offer(loss, || Mistake {
                input: part.origin(sample).to_string(),
                expected: shown(expected, names),
                predicted: shown(predicted, names),
                loss,
                png: self.pipeline.as_ref().and_then(|pipeline| thumbnail(pipeline, &inputs[0].1, sample)),
            });
        }
        Ok(())
    }

    /// The output for each sample of a batch, flattened.
    pub(crate) fn outputs(&mut self, batch: &Batch) -> Result<Vec<Vec<f32>>> {
        self.each_output(batch, |scores, _| scores.to_vec())
    }

    /// The answer for each sample of a batch.
    pub fn predict(&mut self, batch: &Batch) -> Result<Vec<Answer>> {
        let (criterion, labels) = (self.criterion, self.labels.clone());
        self.each_output(batch, |scores, shape| Answer::new(criterion, scores, shape, &labels))
    }

    /// An answer for each token leaves out the padding, which depends on the rest of the batch.
    fn each_output<T>(&mut self, batch: &Batch, read: impl Fn(&[f32], &[usize]) -> T) -> Result<Vec<T>> {
        let mut answers = Vec::with_capacity(batch.len());
        for part in self.network.parts(batch) {
            let inputs = self.network.feed(&part)?;
            let scores = &self.session.run(&self.predict, &borrowed(&inputs))?[SCORES];
            let shape = &scores.shape()[1..];
            let samples = scores.values::<f32>()?.chunks(shape.iter().product()).take(part.len());
            let mask = part.get("attention_mask").filter(|mask| shape.len() == 2 && mask.shape()[1..] == shape[..1]);
            let Some(mask) = mask.map(Tensor::to_vec::<bool>) else {
                answers.extend(samples.map(|scores| read(scores, shape)));
                continue;
            };
            for (scores, mask) in samples.zip(mask.chunks(shape[0])) {
                let tokens = scores.chunks(shape[1]).zip(mask).filter(|(_, is_token)| **is_token);
                let scores = Vec::from_iter(tokens.flat_map(|(scores, _)| scores).copied());
                answers.push(read(&scores, &[scores.len() / shape[1], shape[1]]));
            }
        }
        Ok(answers)
    }
}

fn build(
    network: &Network,
    criterion: Criterion,
    b: &Builder,
    inputs: &[(&str, Value)],
    has_targets: bool,
) -> Result<()> {
    let (inputs, targets) = inputs.split_at(inputs.len() - usize::from(has_targets));
    let rows = b.shape(targets.first().unwrap_or(&inputs[0]).1)[0];
    let options = TraceOptions::new().mode(Mode::Inference);
    let mut output = network.forward(b, inputs, rows, criterion.takes_logits(), options)?;
    if matches!(criterion, Criterion::CrossEntropy { .. })
        && criterion.classes(&b.shape(output)[1..]).is_none_or(|classes| classes < 2)
    {
        let reason = format!("its output `{}` has no classes where its metadata says", network.output());
        return Err(refusal(network.model(), &reason));
    }
    if let Some(&(_, targets)) = targets.first() {
        b.output(LOSSES, criterion.terms(b, output, targets, 0.0)?)?;
    }
    if let Criterion::CrossEntropy { axis } = criterion {
        output = b.move_axis(output, axis, b.rank(output) - 1)?;
    }
    Ok(b.output(SCORES, output)?)
}

fn tally_numbers(stats: &mut Stats, expected: &[f32], predicted: &[f32], width: usize) {
    stats.target_sums.resize(width, [0.0; 2]);
    for (index, (&expected, &predicted)) in expected.iter().zip(predicted).enumerate() {
        let ([sum, squares], expected) = (&mut stats.target_sums[index % width], f64::from(expected));
        *sum += expected;
        *squares += expected * expected;
        stats.absolute_error += (expected - f64::from(predicted)).abs();
    }
}

fn tally_classes(stats: &mut Stats, expected: &[f32], predicted: &[f32], classes: Option<usize>) {
    let classes = classes.filter(|&classes| classes <= MAX_CONFUSED_CLASSES).unwrap_or(0);
    stats.confusion.resize(classes * classes, 0);
    let is_answered = |(expected, predicted): &(&f32, &f32)| **expected != IGNORED_TARGET as f32 && !predicted.is_nan();
    for (&expected, &predicted) in expected.iter().zip(predicted).filter(is_answered) {
        let (truth, guess) = (expected.round() as usize, predicted as usize);
        stats.correct += f64::from(truth == guess);
        stats.true_positives += f64::from(truth == 1 && guess == 1);
        if let Some(count) = stats.confusion.get_mut(truth * classes + guess) {
            *count += 1;
        }
    }
}

fn shown(values: &[f32], labels: Option<&[String]>) -> String {
    let text = |&value: &f32| match labels {
        Some(labels) if value >= 0.0 => label(labels, value.round() as usize),
        _ => value.to_string(),
    };
    let more = (values.len() > SHOWN_TARGETS).then(|| "…".to_owned());
    values.iter().take(SHOWN_TARGETS).map(text).chain(more).collect::<Vec<_>>().join(", ")
}

fn thumbnail(pipeline: &ImagePipeline, input: &Tensor, sample: usize) -> Option<Vec<u8>> {
    let pixels = input.values::<f32>().ok()?.chunks(pipeline.shape().iter().product()).nth(sample)?;
    Some(pipeline.image(pixels)?.to_png())
}
