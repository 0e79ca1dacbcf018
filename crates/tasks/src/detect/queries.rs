//! The convention of the DETR family: logits of `[N, Q, classes]`, and boxes of `[N, Q, 4]` as centres and sides on a
//! scale of 0 to 1.

use onnxfit_graph::{Builder, Value};
use onnxfit_objects::Scoring;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model, Trace, ValueSpec};
use onnxfit_tensor::Tensor;

use super::RawPredictions;
use super::boxes::{around, halves};
use super::surgery::{Sources, origin, set_sizes, sources};
use crate::Result;
use crate::shared::head::Layer;
use crate::shared::network::RELABELLING;

/// Operators that stack the decoder layers' results, and pick the last.
const STACKING: [&str; 3] = ["Concat", "Gather", "Slice"];
/// Every successor of DETR that scores classes apart has one of these: it samples features, picks its queries, or
/// takes the inverse sigmoid of reference points.
const SIGNS_OF_SIGMOID: [&str; 3] = ["GridSample", "TopK", "Log"];

/// An output that a model has only while it trains.
const PROPOSALS: &str = "onnxfit/proposals";

/// The names of the values of a detector with queries.
#[derive(Clone, Debug)]
pub(super) struct Queries {
    pub scoring: Scoring,
    pub class_layers: Vec<Layer>,
    /// The outputs of logits and of boxes.
    outputs: [String; 2],
    /// The same for each earlier layer of the decoder, where the export still computes them.
    earlier: Vec<[String; 2]>,
    proposals: Option<Proposals>,
}

/// The encoder's predictions, of which the best become the queries. Only a loss of their own teaches it to choose.
#[derive(Clone, Debug)]
struct Proposals {
    /// At every cell.
    logits: String,
    /// The chosen cells, and their boxes.
    chosen: String,
    boxes: String,
}

/// One stage's logits, and its boxes as centres and sides.
#[derive(Clone, Copy)]
pub(super) struct Stage {
    pub logits: Value,
    pub boxes: Value,
}

impl Stage {
    pub fn predictions(self, b: &Builder, size: [usize; 2]) -> Result<RawPredictions> {
        let pixels = b.constant(Tensor::from_fn([4], |side| size[1 - side % 2] as f32));
        let [centres, sides] = halves(b, b.mul(self.boxes, pixels)?)?;
        Ok(RawPredictions { logits: self.logits, boxes: around(b, centres, sides)?, masks: None, keypoints: None })
    }
}

fn stages<'a>(model: &'a Model, value: &str) -> Sources<'a> {
    sources(model, value, |node| node.is_any(&RELABELLING) || node.is_any(&STACKING))
}

/// The layers that compute logits, if nothing else does.
fn class_layers(model: &Model, logits: &str) -> Option<Vec<Layer>> {
    let layers = stages(model, logits).ends.into_iter().map(|end| Layer::before(model, &end.output[0], |_| false));
    layers.collect::<Option<Vec<_>>>().filter(|layers| !layers.is_empty())
}

impl Proposals {
    fn find(model: &Model) -> Option<Self> {
        let first_input =
            |node: &NodeProto, op_type: &str| origin(model, node.input.first()?).filter(|x| x.is(op_type));
        let nodes = || model.graph().node.iter();
        let top = nodes().find(|node| node.is("TopK"))?;
        let boxes = nodes().find(|node| node.is("Sigmoid") && first_input(node, "GatherElements").is_some())?;
        let logits = first_input(top, "ReduceMax")?.input.first()?.clone();
        Some(Self { logits, chosen: top.output.get(1)?.clone(), boxes: boxes.output[0].clone() })
    }
}

impl Queries {
    pub fn find(model: &Model) -> Option<Self> {
        let outputs = model.outputs();
        let lists = || outputs.iter().filter_map(|output| Some((&output.name, output.shape.as_ref()?.get(2..)?)));
        let ends = |name: &str| Vec::from_iter(stages(model, name).ends.iter().map(|end| end.output[0].clone()));
        let (boxes, _) = lists().find(|(name, last)| {
            matches!(last, [side] if side.fixed().is_none_or(|side| side == 4))
                && stages(model, name).ends.last().is_some_and(|end| end.is("Sigmoid"))
        })?;
        let (logits, mut class_layers) = lists()
            .filter(|(_, last)| last.len() == 1)
            .find_map(|(name, _)| Some((name, class_layers(model, name)?)))?;

        let (staged_logits, staged_boxes) = (ends(logits), ends(boxes));
        let stages = if staged_logits.len() == staged_boxes.len() { staged_logits.len() - 1 } else { 0 };
        let earlier = staged_logits.into_iter().zip(staged_boxes).take(stages).map(<[String; 2]>::from).collect();
        let proposals = Proposals::find(model).filter(|proposals| {
            let layers = self::class_layers(model, &proposals.logits);
            let alike = layers.filter(|layers| layers[0].outputs() == class_layers[0].outputs());
            alike.map(|layers| class_layers.extend(layers)).is_some()
        });
        let is_apart = model.graph().node.iter().any(|node| node.is_any(&SIGNS_OF_SIGMOID));
        let scoring = if is_apart || class_layers[0].outputs() == 1 { Scoring::Sigmoid } else { Scoring::Softmax };
        Some(Self { scoring, class_layers, outputs: [logits.clone(), boxes.clone()], earlier, proposals })
    }

    /// The model with its proposals' logits as an output. Otherwise no gradient seems to reach their layer, since the
    /// model only ranks by it.
    pub fn exposing_proposals(&self, model: &Model) -> Result<Model> {
        let mut editor = model.edit();
        if let Some(proposals) = &self.proposals {
            editor.add_node(NodeProto::new("Identity", &[&proposals.logits], &[PROPOSALS]));
            editor.set_output(&ValueSpec { name: PROPOSALS.to_owned(), dtype: None, shape: None });
        }
        Ok(editor.finish()?)
    }

    /// Undoes [`exposing_proposals`](Self::exposing_proposals).
    pub fn hiding_proposals(model: &Model) -> Result<Model> {
        let mut editor = model.edit();
        editor.remove_output(PROPOSALS);
        editor.remove_producer(PROPOSALS);
        Ok(editor.finish()?)
    }

    /// The number of queries, if the model declares it.
    pub fn count(&self, model: &Model) -> Option<usize> {
        model.outputs().into_iter().find(|output| output.name == self.outputs[0])?.shape?.get(1)?.fixed()
    }

    /// The last stage for the first `images` of a batch and, if `with_earlier`, those before it.
    pub fn trace(
        &self,
        b: &Builder,
        trace: &Trace<'_>,
        images: usize,
        with_earlier: bool,
    ) -> Result<(Stage, Vec<Stage>)> {
        let (logits, boxes) = (trace.value(&self.outputs[0])?, trace.value(&self.outputs[1])?);
        let like = |value: Value, last: Value| b.narrow(b.reshape(value, b.shape(last))?, 0, 0, images);
        let stage = |own: Value, own_boxes: Value| -> Result<Stage> {
            Ok(Stage { logits: like(own, logits)?, boxes: like(own_boxes, boxes)? })
        };
        let mut earlier = Vec::new();
        for [logits, boxes] in self.earlier.iter().filter(|_| with_earlier) {
            earlier.push(stage(trace.value(logits)?, trace.value(boxes)?)?);
        }
        if let Some(proposals) = self.proposals.as_ref().filter(|_| with_earlier) {
            let chosen = b.broadcast(b.unsqueeze(trace.value(&proposals.chosen)?, 2)?, b.shape(logits))?;
            let own = b.gather_elements(trace.value(&proposals.logits)?, chosen, 1)?;
            earlier.push(stage(own, trace.value(&proposals.boxes)?)?);
        }
        Ok((stage(logits, boxes)?, earlier))
    }

    /// Makes the nodes after the class layers take this many logits.
    pub fn set_logit_count(&self, model: &Model, editor: &mut Editor, count: usize) -> Result<()> {
        let all = [&self.outputs[0]].into_iter().chain(self.proposals.as_ref().map(|proposals| &proposals.logits));
        for node in all.flat_map(|logits| stages(model, logits).passed).filter(|node| node.is("Reshape")) {
            let Some(stored) = node.input.get(1).filter(|name| model.stored(name).is_some()) else { continue };
            let mut sizes = model.tensor(stored)?.to_vec::<i64>();
            sizes.last_mut().into_iter().filter(|last| **last > 0).for_each(|last| *last = count as i64);
            set_sizes(editor, node, sizes);
        }
        for mut output in model.outputs().into_iter().filter(|output| output.name == self.outputs[0]) {
            output.shape.iter_mut().filter_map(|dims| dims.last_mut()).for_each(|last| *last = Dim::Fixed(count));
            editor.set_output(&output);
        }
        Ok(())
    }
}
