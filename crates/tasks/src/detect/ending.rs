//! The nodes by which some of Ultralytics' exports choose their own detections.
//!
//! They are made for one number of classes, and often for one batch size, and no gradient passes them. So they are
//! taken off when a model is opened, and built anew when it is saved. In between, its metadata describes them.

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Model, ValueSpec, dtype_code};
use onnxfit_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::dense::Dense;
use super::surgery::{Nodes, origin};
use super::yolo;
use crate::Result;

const KEY: &str = "onnxfit.ending";
/// Ultralytics' defaults, for what a graph does not show.
const USUAL_LIMIT: usize = 300;
const USUAL_SUPPRESSION: Suppression = Suppression { least_score: 0.25, most_overlap: 0.7 };
/// A larger count stands for no limit.
const MOST_ROWS: usize = 1 << 20;

/// It gives `[N, rows, 6 + extra]`: corners, a score, a class, and keypoints or a mask's coefficients.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Ending {
    /// The output's name.
    pub output: String,
    /// The most detections in an image.
    pub limit: usize,
    /// With none, the model is end to end: its head gives each object once.
    pub suppression: Option<Suppression>,
    /// Whether objects of different classes cannot share a place.
    pub is_agnostic: bool,
    dtype: i32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Suppression {
    pub least_score: f32,
    pub most_overlap: f32,
}

impl Ending {
    /// The one that was taken off a model, if any.
    pub fn of(model: &Model) -> Option<Self> {
        serde_json::from_str(model.metadata(KEY)?).ok()
    }

    /// Reads the nodes that follow the raw output.
    fn find(model: &Model, joining: &NodeProto, output: &ValueSpec) -> Self {
        let nodes = yolo::following(model, joining);
        let first = |op_type: &str| nodes.iter().copied().find(|node| node.is(op_type));
        let number = |node: &NodeProto, input: usize| {
            let name = node.input.get(input)?;
            let stored = |name: &str| model.tensor(name).ok()?.to_vec::<f64>().first().copied();
            stored(name).or_else(|| {
                model.upstream(name).take_while(|node| node.is("Identity")).find_map(|node| stored(&node.input[0]))
            })
        };
        let count = |node: &NodeProto, input: usize| {
            number(node, input).map(|count| count as usize).filter(|count| (1..MOST_ROWS).contains(count))
        };
        let (limit, suppression, is_agnostic) = if let Some(nms) = first("NonMaxSuppression") {
            let cut = || {
                yolo::following(model, nms).into_iter().find(|node| node.is("Slice")).and_then(|node| count(node, 2))
            };
            let least = first("Greater").and_then(|node| number(node, 1)).or_else(|| number(nms, 4));
            let suppression = Suppression {
                least_score: least.map_or(USUAL_SUPPRESSION.least_score, |score| score as f32),
                most_overlap: number(nms, 3).map_or(USUAL_SUPPRESSION.most_overlap, |overlap| overlap as f32),
            };
            let reads_classes = |classes| yolo::following(model, classes).iter().any(|node| node.output == nms.output);
            (count(nms, 2).or_else(cut), Some(suppression), first("ArgMax").is_some_and(|node| !reads_classes(node)))
        } else {
            // A small image has fewer cells than the limit, and the graph then shows only their number.
            let strides =
                origin(model, &joining.input[0]).and_then(|scaling| model.stored(scaling.input.get(1)?)?.ty());
            let is_all = |count: usize| strides.as_ref().is_some_and(|ty| ty.count() == count);
            let limit = first("TopK").and_then(|top| {
                let bound =
                    || origin(model, top.input.get(1)?).filter(|node| node.is("Min")).and_then(|min| count(min, 1));
                count(top, 1).map(|count| if is_all(count) { count.max(USUAL_LIMIT) } else { count }).or_else(bound)
            });
            (limit, None, first("ArgMax").is_some())
        };
        let dtype = dtype_code(output.dtype.unwrap_or(DType::F32));
        Self { output: output.name.clone(), limit: limit.unwrap_or(USUAL_LIMIT), suppression, is_agnostic, dtype }
    }

    /// Puts it back on a model whose `head` has so many `cells` for the images that it was trained on.
    pub fn append(&self, model: &Model, head: &Dense, cells: usize) -> Result<Model> {
        let joining = yolo::joining(model).ok_or_else(|| model.refusal("it is no longer a YOLO"))?;
        let (classes, extra) = (head.class_layers[0].outputs() as i64, yolo::extra_channels(model, head) as i64);
        let dims = model.inputs().swap_remove(0).shape.unwrap_or_default();
        let cells = Some(cells).filter(|_| !dims.is_empty() && dims[1..].iter().all(|dim| dim.fixed().is_some()));

        let mut n = Nodes::new(model.edit(), "ending");
        let raw = n.cast(&joining.output[0]);
        let raw = n.transposed(&raw);
        let mut boxes = n.slice(&raw, 2, 0, 4);
        if yolo::gives_centres(model, joining) {
            let [centres, sides] = [0, 2].map(|start| n.slice(&boxes, 2, start, start + 2));
            let reach = n.with("Mul", &sides, Tensor::scalar(0.5f32));
            let [low, high] = ["Sub", "Add"].map(|op_type| n.op(op_type, &[&centres, &reach]));
            boxes = n.along("Concat", &[&low, &high], 2);
        }
        let scores = n.slice(&raw, 2, 4, 4 + classes);
        let count = self.count(&mut n, &scores, cells);
        let [best, chosen, labels] = self.choose(&mut n, [&boxes, &scores, &count], classes);

        let [best, chosen, labels] = [best, chosen, labels].map(|value| n.reshape(&value, &[0, 0, 1]));
        let mut parts = vec![n.pick(&boxes, &chosen, 4), best.clone(), n.cast(&labels)];
        if extra > 0 {
            let rest = n.slice(&raw, 2, 4 + classes, 4 + classes + extra);
            parts.push(n.pick(&rest, &chosen, extra as usize));
        }
        let mut rows = n.along("Concat", &Vec::from_iter(parts.iter().map(String::as_str)), 2);
        let mut length = cells.map_or(Dim::Unknown, |cells| Dim::Fixed(cells.min(self.limit)));
        if self.suppression.is_some() {
            (rows, length) = (self.filled_up(&mut n, [&rows, &best, &count]), Dim::Fixed(self.limit));
        }

        let mut editor = n.editor;
        editor.add_node(NodeProto::new("Cast", &[&rows], &[&self.output]).with("to", i64::from(self.dtype)));
        editor.graph_mut().output.remove(0);
        let shape = vec![dims.first().cloned().unwrap_or(Dim::Unknown), length, Dim::Fixed(6 + extra as usize)];
        editor.set_output(&ValueSpec::new(
            &self.output,
            onnxfit_onnx::dtype_from_code(self.dtype.into()).unwrap_or(DType::F32),
            shape,
        ));
        editor.graph_mut().output.rotate_right(1);
        editor.proto_mut().metadata_props.retain(|entry| entry.key != KEY);
        Ok(editor.finish()?)
    }

    /// The number of rows that are chosen, as a vector of one.
    fn count(&self, n: &mut Nodes, scores: &str, cells: Option<usize>) -> String {
        if let Some(cells) = cells {
            return n.constant(&Tensor::vector(vec![cells.min(self.limit) as i64]));
        }
        let shape = n.op("Shape", &[scores]);
        let cells = n.slice(&shape, 0, 1, 2);
        let cells = n.cast(&cells);
        let count = n.with("Min", &cells, Tensor::vector(vec![self.limit as f32]));
        n.add(NodeProto::new("Cast", &[&count], &[]).with("to", i64::from(dtype_code(DType::I64))))
    }

    /// The score, the cell and the class of each row. `boxes` and `scores` have a row for each cell.
    fn choose(&self, n: &mut Nodes, [boxes, scores, count]: [&str; 3], classes: i64) -> [String; 3] {
        let mut best = n.largest(scores, 2);
        if self.suppression.is_none() && !self.is_agnostic {
            // The best pairs of a cell and a class all lie in the best cells.
            let [_, cells] = n.top_k(&best, count);
            let places = n.reshape(&cells, &[0, 0, 1]);
            let pairs = n.pick(scores, &places, classes as usize);
            let pairs = n.reshape(&pairs, &[0, -1]);
            let [scores, places] = n.top_k(&pairs, count);
            let [rows, labels] = ["Div", "Mod"].map(|op_type| n.with(op_type, &places, Tensor::scalar(classes)));
            return [scores, n.along("GatherElements", &[&cells, &rows], 1), labels];
        }
        let likeliest = n.add(NodeProto::new("ArgMax", &[scores], &[]).with("axis", 2).with("keepdims", 0));
        if let Some(Suppression { least_score, most_overlap }) = self.suppression {
            let mut by_class = n.reshape(&best, &[0, 1, -1]);
            if !self.is_agnostic {
                let own = n.reshape(&likeliest, &[0, 1, -1]);
                let is_own = n.with("Equal", &own, Tensor::from_fn([classes as usize, 1], |class| class as i64));
                let is_own = n.cast(&is_own);
                by_class = n.op("Mul", &[&by_class, &is_own]);
            }
            let surviving = n.suppressed(boxes, &by_class, self.limit, [most_overlap, least_score]);
            best = n.largest(&surviving, 1);
        }
        let [scores, cells] = n.top_k(&best, count);
        let labels = n.along("GatherElements", &[&likeliest, &cells], 1);
        [scores, cells, labels]
    }

    /// As many rows as the limit, with zeros in those that hold no detection.
    fn filled_up(&self, n: &mut Nodes, [rows, scores, count]: [&str; 3]) -> String {
        let is_found = n.op("Sign", &[scores]);
        let rows = n.op("Mul", &[rows, &is_found]);
        let [before, limit, after] =
            [vec![0; 4], vec![self.limit as i64], vec![0]].map(|sizes| n.constant(&Tensor::vector(sizes)));
        let missing = n.op("Sub", &[&limit, count]);
        let pads = n.along("Concat", &[&before, &missing, &after], 0);
        n.op("Pad", &[&rows, &pads])
    }
}

/// A YOLO with its raw output in place of any ending. Other models stay as they are.
pub(super) fn removed(model: &Model) -> Result<Model> {
    let is_last = |joining: &NodeProto| {
        origin(model, &model.graph().output[0].name).is_some_and(|last| last.output == joining.output)
    };
    let found = yolo::joining(model).filter(|joining| !is_last(joining));
    let Some((joining, head)) = found.and_then(|joining| Some((joining, yolo::find(model)?))) else {
        return Ok(model.clone());
    };
    let (mut editor, output) = (model.edit(), model.outputs().swap_remove(0));
    editor.set_metadata(KEY, &serde_json::json!(Ending::find(model, joining, &output)).to_string());
    let batch = model.inputs().first().and_then(|input| input.shape.as_ref()?.first().cloned());
    let shape = [batch.unwrap_or(Dim::Unknown), Dim::Unknown, Dim::Unknown];
    editor.graph_mut().output.remove(0);
    editor.set_output(&ValueSpec::new(&joining.output[0], head.class_layers[0].weight.ty.dtype, shape));
    editor.graph_mut().output.rotate_right(1);
    editor.prune();
    Ok(editor.finish()?)
}
