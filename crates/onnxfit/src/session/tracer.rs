//! Turning a builder's graph into primitives, with the anchors as outputs.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use onnxfit_engine::Scope;
use onnxfit_graph::{Value, gradients};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Mode, Model, Trace, TraceOptions};

use super::Builder;
use super::anchors::differentiated;
use super::builder::computing;
use crate::{Error, Result};

/// The input by which the loss is multiplied, where that is a mean over only a share of a batch.
pub(super) const SHARE: &str = "onnxfit::share";

/// The name of the graph's output for the anchor at this position.
pub(super) fn output_name(position: usize) -> String {
    format!("anchor {position}")
}

enum Anchored {
    Value(String),
    /// The gradient of the value `of`, which its readers get as `read_as`.
    Gradient {
        of: String,
        read_as: String,
    },
}

impl Anchored {
    fn value(&self) -> &str {
        let (Self::Value(name) | Self::Gradient { read_as: name, .. }) = self;
        name
    }
}

pub(super) struct Tracer {
    /// The part of the graph that the anchors and the loss need.
    pub model: Model,
    pub options: TraceOptions,
    anchors: Vec<Anchored>,
    loss: Option<String>,
    compared: Vec<[String; 2]>,
    traces: AtomicUsize,
}

impl Tracer {
    /// `whole` is the builder's finished graph. There is a `loss` only in training.
    pub fn new(
        builder: &Builder,
        whole: &Model,
        anchors: &[&str],
        loss: Option<&str>,
        options: TraceOptions,
    ) -> Result<Self> {
        let mut editor = whole.edit();
        let mut taps = HashMap::new();
        let mut anchored = Vec::new();
        for &anchor in anchors {
            let Some(of) = differentiated(anchor).filter(|_| !has_value(whole, anchor)) else {
                require_value(whole, anchor, "to anchor")?;
                anchored.push(Anchored::Value(anchor.to_owned()));
                continue;
            };
            require_value(whole, of, "to take a gradient for")?;
            if loss.is_none() {
                return Err(Error::input(format!("the anchor `{anchor}` needs a training session")));
            }
            let mut read_as = of.to_owned();
            if whole.producer(of).is_some() && whole.stored(of).is_none() {
                // A node that does nothing, such as an Identity, is traced as its operand, whose gradient also comes
                // from other readers. Two negations give the value a node of its own, and change no bit.
                read_as = editor.fresh_name(of);
                editor.replace_uses(of, &read_as);
                let negated = editor.add_value(of, NodeProto::new("Neg", &[of], &[]));
                editor.add_node(NodeProto::new("Neg", &[&negated], &[&read_as]));
                taps.insert(of, read_as.clone());
            }
            anchored.push(Anchored::Gradient { of: of.to_owned(), read_as });
        }
        let loss = loss.map(|loss| taps.get(loss).map_or(loss, String::as_str));
        let wanted = anchored.iter().map(Anchored::value);
        let model = computing(editor, wanted.chain(loss))?;
        model.check_operators()?;
        let strings = model.string_values();
        if let Some(name) = anchors.iter().find(|name| strings.contains(**name)) {
            return Err(Error::input(format!("the anchor `{name}` holds strings, which no tensor can")));
        }
        let compared = builder.compared.iter().filter(|(loss, _)| model.producer(loss).is_some());
        Ok(Self {
            compared: compared.map(|(_, pair)| pair.clone()).collect(),
            options: options.mode(if loss.is_some() { Mode::Training } else { Mode::Inference }),
            loss: loss.map(str::to_owned),
            anchors: anchored,
            traces: AtomicUsize::new(0),
            model,
        })
    }

    /// The values that the anchors are, or are the gradients of, and then any loss.
    fn wanted(&self) -> Vec<String> {
        self.anchors.iter().map(Anchored::value).chain(self.loss.as_deref()).map(str::to_owned).collect()
    }

    /// How many traces have succeeded.
    pub fn traces(&self) -> usize {
        self.traces.load(Ordering::Relaxed)
    }

    /// Adds the graph with an output for each anchor, and gives the loss, which in inference is zero.
    pub fn trace(&self, scope: &Scope) -> Result<Value> {
        let (b, inputs) = (scope.b, Vec::from_iter(scope.model_inputs()));
        let trace = scope.trace(&self.model, &inputs, self.options.clone(), &self.wanted())?;
        self.check_types(b, &trace)?;
        let loss = match &self.loss {
            Some(name) => {
                let sum = b.sum_all(floats(b, &trace, name, "be a loss")?)?;
                scope.find(SHARE).map_or(Ok(sum), |share| b.mul(sum, share))?
            }
            None => b.scalar(crate::DType::F32, 0.0),
        };
        self.add_anchors(b, &trace, loss)?;
        self.traces.fetch_add(1, Ordering::Relaxed);
        Ok(loss)
    }

    fn check_types(&self, b: &onnxfit_graph::Builder, trace: &Trace) -> Result<()> {
        for anchor in &self.anchors {
            if let Anchored::Gradient { of, .. } = anchor {
                floats(b, trace, of, "have a gradient")?;
            }
        }
        for [prediction, target] in &self.compared {
            let (left, right) = (b.ty(trace.value(prediction)?), b.ty(trace.value(target)?));
            if left != right {
                return Err(Error::input(format!(
                    "a loss compares `{prediction}`, which is {left}, with `{target}`, which is {right}"
                )));
            }
        }
        Ok(())
    }

    fn add_anchors(&self, b: &onnxfit_graph::Builder, trace: &Trace, loss: Value) -> Result<()> {
        let outputs: HashMap<String, Value> = trace.outputs()?.into_iter().collect();
        let (mut positions, mut sources) = (Vec::new(), Vec::new());
        for (position, anchor) in self.anchors.iter().enumerate() {
            match anchor {
                Anchored::Value(name) => b.output(&output_name(position), outputs[name])?,
                Anchored::Gradient { read_as, .. } => {
                    positions.push(position);
                    sources.push(trace.value(read_as)?);
                }
            }
        }
        // The update takes its own gradients, and a pass merges the two backward passes.
        for ((position, &source), gradient) in positions.into_iter().zip(&sources).zip(gradients(b, loss, &sources)?) {
            b.output(&output_name(position), gradient.map_or_else(|| b.full_like(source, 0.0), Ok)?)?;
        }
        Ok(())
    }
}

fn floats(b: &onnxfit_graph::Builder, trace: &Trace, name: &str, purpose: &str) -> Result<Value> {
    let value = trace.value(name)?;
    if !b.dtype(value).is_float() {
        return Err(Error::input(format!("`{name}` is {}, and only floats can {purpose}", b.ty(value))));
    }
    Ok(value)
}

fn has_value(model: &Model, name: &str) -> bool {
    let is_input = || model.graph().input.iter().any(|input| input.name == name);
    model.producer(name).is_some() || model.stored(name).is_some() || is_input()
}

pub(super) fn require_value(model: &Model, name: &str, purpose: &str) -> Result<()> {
    if has_value(model, name) {
        Ok(())
    } else {
        Err(Error::input(format!("the model has no value `{name}` {purpose}")))
    }
}
