//! Finding a detector's heads and settings in its graph. Nothing here goes by a name.

use std::fmt;

use onnxfit_objects::{BoxCoding, Decoder};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Model, visit_nodes};

use super::pooler::Pooler;
use super::transform::Transform;
use super::walk::{MOVING, ancestors, descendants, holds, input, number, output, readers, source};
use crate::shared::head::Layer;

/// A part, or what is wrong with the model.
pub type Found<T> = Result<T, String>;

/// How each head turns `[N, anchors, width, H, W]` into a row for each anchor.
const BY_ANCHOR: [i64; 5] = [0, 3, 4, 1, 2];

/// What is in the place of a part that was not found.
pub fn lacks(what: &str) -> String {
    format!("{what} cannot be found in its graph. Export it again, with no simplifier or optimiser")
}

/// The detectors of `torchvision.models.detection` that can train.
#[derive(Clone, Debug)]
pub enum Family {
    Rcnn(Box<RoiHeads>),
    /// The second version has GroupNorm in its head, and learns its boxes by GIoU.
    RetinaNet {
        is_second_version: bool,
    },
    Fcos {
        centreness: Maps,
    },
    Ssd,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rcnn(heads) if heads.masks.is_some() => "Mask R-CNN",
            Self::Rcnn(_) => "Faster R-CNN",
            Self::RetinaNet { .. } => "RetinaNet",
            Self::Fcos { .. } => "FCOS",
            Self::Ssd => "SSD",
        })
    }
}

/// One kind of prediction for each anchor.
#[derive(Clone, Debug)]
pub struct Maps {
    /// `[N, anchors * width, H, W]` at each level.
    pub values: Vec<String>,
    /// The layer that computes each. Levels may share its weights.
    pub layers: Vec<Layer>,
    /// For each level, the outputs of the Reshape nodes before and after its Transpose.
    pub reshapes: Vec<[String; 2]>,
    /// All levels' rows.
    pub joined: String,
}

/// The second stage of an R-CNN.
#[derive(Clone, Debug)]
pub struct RoiHeads {
    pub pooler: Pooler,
    /// `[regions, classes]` and `[regions, 4 * classes]`, each with its layer.
    pub logits: (String, Layer),
    pub boxes: (String, Layer),
    pub decoder: Decoder,
    pub masks: Option<MaskHead>,
}

#[derive(Clone, Debug)]
pub struct MaskHead {
    pub pooler: Pooler,
    /// `[regions, classes, side, side]`, with its layer.
    pub logits: (String, Layer),
}

#[derive(Clone, Debug)]
pub struct Parts {
    pub family: Family,
    pub transform: Transform,
    /// Of the head that looks at anchors, which in an R-CNN is the proposal network.
    pub logits: Maps,
    pub boxes: Maps,
    pub decoder: Decoder,
    /// The positions of the detections that are kept, among the candidates.
    pub kept: String,
}

fn is_by_anchor(node: &NodeProto) -> bool {
    node.is("Transpose") && node.ints("perm") == Some(&BY_ANCHOR)
}

/// Whether a model that gives final detections lays its predictions out as torchvision does.
pub fn is_torchvision(model: &Model) -> bool {
    model.graph().node.iter().any(is_by_anchor)
}

impl Parts {
    pub fn find(model: &Model) -> Found<Self> {
        let transform = Transform::find(model)?;
        let stages = Vec::from_iter(model.graph().node.iter().filter_map(|node| Suppression::of(model, node)));
        let (Some(first), Some(last), ..=2) = (stages.first(), stages.last(), stages.len()) else {
            return Err(format!("it has {} steps of non-maximum suppression, and not one or two", stages.len()));
        };
        check_outputs(model, last.kept)?;

        let activation = |maps: &Maps| activation_of(model, &maps.joined);
        let (mut scored, mut boxes): (Vec<_>, Vec<_>) =
            all_maps(model)?.into_iter().partition(|maps| activation(maps).is_some());
        let boxes = boxes.pop().filter(|_| boxes.is_empty()).ok_or_else(|| lacks("the layer that gives its boxes"))?;
        // FCOS computes centreness from the same features as its boxes.
        let features = |maps: &Maps| model.producer(&maps.layers[0].weight.reader).map(|node| input(node, 0));
        let centreness = scored.iter().position(|maps| scored.len() == 2 && features(maps) == features(&boxes));
        let centreness = centreness.map(|at| scored.remove(at));
        let logits =
            scored.pop().filter(|_| scored.is_empty()).ok_or_else(|| lacks("the layer that gives its scores"))?;
        let scores = activation(&logits).ok_or_else(|| lacks("its scores"))?;

        let coding = if centreness.is_some() { BoxCoding::Distances } else { offsets(model, &boxes.joined)? };
        let counts = model.graph().node.iter().filter(|node| node.is("TopK")).filter_map(|node| top_count(model, node));
        let candidates = counts.max().ok_or_else(|| lacks("the number of its candidates"))?;
        let decoder = first.decoder(model, scores, coding, candidates)?;
        let family = match centreness {
            _ if stages.len() == 2 => Family::Rcnn(RoiHeads::find(model, last)?.into()),
            Some(centreness) => Family::Fcos { centreness },
            None if scores.is("Softmax") => Family::Ssd,
            None => {
                let layer = &logits.layers[0].weight.reader;
                let mut before = model.upstream(layer).skip(1).take_while(|node| !node.is("Conv"));
                Family::RetinaNet { is_second_version: before.any(|node| node.op_type.ends_with("Normalization")) }
            }
        };
        let parts = Self { family, transform, logits, boxes, decoder, kept: last.kept.to_owned() };
        parts.check_widths().then_some(parts).ok_or_else(|| "its layers for scores and for boxes do not match".into())
    }

    /// The number of anchors at each cell of a level.
    pub fn anchors_per_cell(&self, level: usize) -> usize {
        self.boxes.layers[level].outputs() / 4
    }

    /// The number of its labels, with that of the background.
    pub fn classes(&self) -> usize {
        match &self.family {
            Family::Rcnn(heads) => heads.logits.1.outputs(),
            _ => self.logits.layers[0].outputs() / self.anchors_per_cell(0).max(1),
        }
    }

    /// Whether the label 0 can only be the background.
    pub fn has_softmax(&self) -> bool {
        matches!(self.family, Family::Rcnn(_) | Family::Ssd)
    }

    pub fn heads(&self) -> Option<&RoiHeads> {
        if let Family::Rcnn(heads) = &self.family { Some(heads) } else { None }
    }

    pub fn mask_head(&self) -> Option<&MaskHead> {
        self.heads()?.masks.as_ref()
    }

    /// The maps of all its heads that look at anchors.
    pub fn maps(&self) -> impl Iterator<Item = &Maps> {
        let centreness = if let Family::Fcos { centreness } = &self.family { Some(centreness) } else { None };
        [&self.logits, &self.boxes].into_iter().chain(centreness)
    }

    fn check_widths(&self) -> bool {
        let (classes, levels) = (self.classes(), self.boxes.layers.len());
        let widths = [if self.heads().is_some() { 1 } else { classes }, 4, 1];
        let fits = |(maps, width): (&Maps, usize)| {
            maps.layers.len() == levels
                && (0..levels).all(|level| maps.layers[level].outputs() == width * self.anchors_per_cell(level))
        };
        self.maps().zip(widths).all(fits)
            && classes > usize::from(self.has_softmax())
            && self.heads().is_none_or(|heads| heads.boxes.1.outputs() == 4 * classes)
            && self.mask_head().is_none_or(|head| head.logits.1.outputs() == classes)
    }
}

impl RoiHeads {
    fn find(model: &Model, stage: &Suppression) -> Found<Self> {
        let before = ancestors(model, [stage.kept]);
        let pools = model.graph().node.iter().filter(|node| node.is("RoiAlign"));
        let (for_boxes, for_masks): (Vec<_>, Vec<_>) = pools.partition(|node| holds(&before, node));
        let (pooler, after) = (Pooler::find(model, &for_boxes)?, descendants(model, |node| holds(&for_boxes, node)));
        let first = |op_type: &str| after.iter().copied().rfind(|node| node.is(op_type) && holds(&before, node));
        let softmax = first("Softmax").ok_or_else(|| lacks("the scores of its regions"))?;
        let logits =
            with_layer(model, input(softmax, 0)).ok_or_else(|| lacks("the layer that classifies its regions"))?;
        let boxes =
            first("Exp").and_then(|exp| model.upstream(input(exp, 0)).find_map(|node| with_layer(model, output(node))));
        let boxes = boxes.ok_or_else(|| lacks("the layer that refines its regions"))?;
        let decoder = stage.decoder(model, softmax, offsets(model, &boxes.0)?, usize::MAX)?;
        let masks = (!for_masks.is_empty()).then(|| MaskHead::find(model, &for_masks)).transpose()?;
        Ok(Self { pooler, logits, boxes, decoder, masks })
    }
}

impl MaskHead {
    fn find(model: &Model, pools: &[&NodeProto]) -> Found<Self> {
        let after = descendants(model, |node| holds(pools, node));
        let logits = after.iter().rfind(|node| node.is("Sigmoid")).and_then(|node| with_layer(model, input(node, 0)));
        let logits = logits.ok_or_else(|| lacks("the layer that gives its masks"))?;
        Ok(Self { pooler: Pooler::find(model, pools)?, logits })
    }
}

fn with_layer(model: &Model, value: &str) -> Option<(String, Layer)> {
    Some((value.to_owned(), Layer::before(model, value, |_| false)?))
}

/// A step of non-maximum suppression.
struct Suppression<'a> {
    most_overlap: Option<f64>,
    limit: Option<f64>,
    /// The positions of what it keeps, after the limit.
    kept: &'a str,
}

impl<'a> Suppression<'a> {
    /// The operator itself lies in a branch, which is taken if there are any boxes.
    fn of(model: &'a Model, node: &'a NodeProto) -> Option<Self> {
        let mut inner = Vec::new();
        visit_nodes(std::slice::from_ref(node), &mut |node| inner.push(node));
        let threshold = input(inner.iter().find(|node| node.is("NonMaxSuppression"))?, 3);
        let mut stored = node.subgraphs().flat_map(|graph| &graph.initializer);
        let stored = stored.find(|tensor| tensor.name == threshold);
        let stored = stored.or_else(|| inner.iter().find(|node| output(node) == threshold)?.constant_tensor());
        let most_overlap =
            stored.and_then(|stored| stored.leading(1).ok()?.to_vec().pop()).or(number(model, threshold));
        let cut = readers(model, output(node), &["Gather", "Squeeze"]).into_iter().find(|node| node.is("Slice"));
        let limit = cut.and_then(|cut| number(model, input(cut, 2)));
        Some(Self { most_overlap, limit, kept: output(cut.unwrap_or(node)) })
    }

    /// `scores` is the activation whose results it goes by.
    fn decoder(&self, model: &Model, scores: &NodeProto, coding: BoxCoding, candidates: usize) -> Found<Decoder> {
        let tests = readers(model, output(scores), &[&MOVING[..], &["Mul", "Sqrt"]].concat()).into_iter();
        let mut tests = tests.filter(|node| node.is_any(&["Greater", "GreaterOrEqual", "Less"]));
        let least_score = tests.find_map(|test| number(model, input(test, 1)));
        Ok(Decoder {
            coding,
            least_score: least_score.ok_or_else(|| lacks("its threshold on scores"))? as f32,
            candidates,
            most_overlap: self.most_overlap.ok_or_else(|| lacks("its threshold on overlaps"))? as f32,
            limit: self.limit.filter(|&limit| limit >= 1.0).ok_or_else(|| lacks("its limit on detections"))? as usize,
        })
    }
}

/// A run is scored on torchvision's own results, so the saved model must give those.
fn check_outputs(model: &Model, kept: &str) -> Found<()> {
    let outputs = &model.graph().output;
    if model.graph().node.iter().any(|node| node.is("Loop"))
        && !descendants(model, |node| output(node) == kept).iter().any(|node| node.is("Sigmoid"))
    {
        return Err("it is a Keypoint R-CNN, whose head for keypoints onnxfit cannot train".into());
    }
    let is_plain = |value: &str| {
        let pass = ["Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze"];
        // Boxes are scaled back to the input's size, a column at a time.
        let column = source(model, value, &pass).filter(|node| node.is("Concat") && node.input.len() == 4);
        let scaled = column.and_then(|node| source(model, input(node, 0), &pass)).filter(|node| node.is("Mul"));
        let picked = match scaled.or(column) {
            Some(node) => source(model, input(node, 0), &[&pass[..], &["Split"]].concat()),
            None => source(model, value, &pass),
        };
        picked.is_some_and(|node| node.is("Loop") || (node.is("Gather") && input(node, 1) == kept))
    };
    match outputs.iter().find(|output| !is_plain(&output.name)) {
        Some(changed) => Err(format!(
            "its output `{}` is not torchvision's own boxes, labels, scores or masks. Export those as they are",
            changed.name
        )),
        None => Ok(()),
    }
}

/// The maps that are laid out by anchor, grouped by the node that joins their levels.
fn all_maps(model: &Model) -> Found<Vec<Maps>> {
    let rows = |value: &str| model.consumers(value).find(|node| node.is("Reshape") && input(node, 0) == value);
    let mut all = Vec::<Maps>::new();
    for transpose in model.graph().node.iter().filter(|node| is_by_anchor(node)) {
        let own = rows(output(transpose)).map(output).ok_or_else(|| lacks("the rows of its predictions"))?;
        let joining = model.consumers(own).find(|node| node.is("Concat"));
        let joined = joining.map_or(own, output);
        if all.iter().any(|maps| maps.joined == joined) {
            continue;
        }
        let mut maps = Maps { values: Vec::new(), layers: Vec::new(), reshapes: Vec::new(), joined: joined.to_owned() };
        for level in joining.map_or(vec![own], NodeProto::reads) {
            let chain = Vec::from_iter(model.upstream(level).take(3));
            let before = chain.get(2).filter(|node| node.is("Reshape") && is_by_anchor(chain[1]));
            let before = before.ok_or_else(|| lacks("a level of its predictions"))?;
            let layer = Layer::before(model, input(before, 0), |node| node.is("Relu"));
            maps.layers.push(layer.ok_or_else(|| lacks("the last layer of a head"))?);
            maps.values.push(input(before, 0).to_owned());
            maps.reshapes.push([output(before).to_owned(), level.to_owned()]);
        }
        all.push(maps);
    }
    Ok(all)
}

/// The node that turns these logits into scores.
pub fn activation_of<'a>(model: &'a Model, logits: &str) -> Option<&'a NodeProto> {
    readers(model, logits, &MOVING).into_iter().find(|node| node.is_any(&["Sigmoid", "Softmax"]))
}

/// R-CNN's coding, whose decoder takes every fourth column and divides it by its weight.
fn offsets(model: &Model, numbers: &str) -> Found<BoxCoding> {
    let after = readers(model, numbers, &MOVING);
    let weight = |column: usize| {
        let is_column = |node: &&&NodeProto| {
            node.is("Slice") && [1, 4].map(|at| number(model, input(node, at))) == [Some(column as f64), Some(4.0)]
        };
        let division = model.consumers(output(after.iter().find(is_column)?)).find(|node| node.is("Div"));
        Some(division.map_or(Some(1.0), |node| number(model, input(node, 1)))? as f32).filter(|&weight| weight > 0.0)
    };
    let [Some(x), Some(y), Some(width), Some(height)] = [0, 1, 2, 3].map(weight) else {
        return Err(lacks("the coding of its boxes"));
    };
    Ok(BoxCoding::Offsets([x, y, width, height]))
}

/// A TopK takes the lesser of a fixed number and its input's length.
fn top_count(model: &Model, top: &NodeProto) -> Option<usize> {
    let behind = model.upstream(input(top, 1)).take(6).map(|node| input(node, 0));
    [input(top, 1)].into_iter().chain(behind).find_map(|name| number(model, name)).map(|count| count as usize)
}
