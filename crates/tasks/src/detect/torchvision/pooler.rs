//! MultiScaleRoIAlign: each region is pooled from the one level of a pyramid that suits its size.

use onnxfit_graph::{Builder, Op, RoiGrid, Value};
use onnxfit_objects::Corners;
use onnxfit_onnx::Model;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_tensor::{DType, Tensor, TensorType};

use super::parts::{Found, lacks};
use super::walk::{ancestors, input, number, output, readers, source};
use crate::Result;

/// What puts the levels' results back in the regions' order.
const MERGING: [&str; 2] = ["Cast", "ScatterElements"];

#[derive(Clone, Debug)]
pub struct Pooler {
    /// Each level's features, finest first.
    pub levels: Vec<(String, RoiGrid)>,
    /// A region with this side belongs to this level, as the logarithm of its stride. Twice the side is one more.
    canonical: (f32, f32),
    /// The features of all regions.
    pub pooled: String,
}

impl Pooler {
    /// `nodes` are its RoiAlign nodes.
    pub fn find(model: &Model, nodes: &[&NodeProto]) -> Found<Self> {
        let last = nodes.last().ok_or_else(|| lacks("the RoiAlign of its regions"))?;
        let level = |node: &&NodeProto| {
            let size = |name, default| usize::try_from(node.int(name).unwrap_or(default)).ok();
            let grid = RoiGrid {
                bins: [size("output_height", 1)?, size("output_width", 1)?],
                scale: node.float("spatial_scale").unwrap_or(1.0).into(),
                samples: size("sampling_ratio", 0)?,
                is_aligned: node
                    .text("coordinate_transformation_mode")
                    .map_or(model.opset() >= 16, |mode| mode == "half_pixel"),
            };
            (node.text("mode").is_none_or(|mode| mode == "avg") && grid.scale > 0.0)
                .then(|| (input(node, 0).to_owned(), grid))
        };
        let levels = nodes.iter().map(level).collect::<Option<_>>().ok_or("its RoiAlign is not torchvision's")?;
        let merging = readers(model, output(last), &MERGING).into_iter().rfind(|node| node.is_any(&MERGING));
        let canonical = if nodes.len() > 1 { canonical(model, last) } else { Some((1.0, 0.0)) };
        let canonical = canonical.ok_or_else(|| lacks("the rule that gives each region its level"))?;
        Ok(Self { levels, canonical, pooled: output(merging.unwrap_or(last)).to_owned() })
    }

    /// The types of what [`regions`](Self::regions) gives.
    pub fn types(&self, count: usize) -> [TensorType; 2] {
        [TensorType::new(DType::F32, [count, 4]), TensorType::new(DType::I64, [self.levels.len(), count])]
    }

    /// The corners of `count` regions, and for each level their images, or -1. Those beyond the given ones are empty.
    pub fn regions(&self, regions: &[(usize, Corners)], count: usize) -> [Tensor; 2] {
        let [first, last] = [0, self.levels.len() - 1].map(|at| -self.levels[at].1.scale.log2().round() as f32);
        let (mut corners, mut images) = (vec![0.0; 4 * count], vec![-1; self.levels.len() * count]);
        for (at, &(image, own @ [left, top, right, bottom])) in regions.iter().enumerate() {
            let side = ((right - left) * (bottom - top)).sqrt();
            let level = (self.canonical.1 + (side / self.canonical.0).log2()).floor().min(last) - first;
            images[(level as usize).min(self.levels.len() - 1) * count + at] = image as i64;
            corners[4 * at..][..4].copy_from_slice(&own);
        }
        let [corner_type, image_type] = self.types(count);
        [Tensor::from_fn(corner_type.shape, |at| corners[at]), Tensor::from_fn(image_type.shape, |at| images[at])]
    }

    /// Pools [`regions`](Self::regions) from each level's `features`.
    pub fn pool(&self, b: &Builder, features: &[Value], [corners, images]: [Value; 2]) -> Result<Value> {
        let of_level = |level: usize| {
            let images = b.squeeze(b.narrow(images, 0, level, 1)?, &[0])?;
            b.op(Op::RoiAlign(self.levels[level].1), &[features[level], corners, images])
        };
        Ok((1..self.levels.len()).try_fold(of_level(0)?, |sum, level| b.add(sum, of_level(level)?))?)
    }
}

/// Reads `floor(level + log2(sqrt(area) / side) + epsilon)`.
fn canonical(model: &Model, pool: &NodeProto) -> Option<(f32, f32)> {
    let log = ancestors(model, [input(pool, 1)]).into_iter().rfind(|node| node.is("Log"))?;
    let side = number(model, input(source(model, input(log, 0), &["Cast"]).filter(|node| node.is("Div"))?, 1))?;
    let sums = std::iter::successors(Some(log), |node| model.consumers(output(node)).next()).take(6);
    let sums = sums.take_while(|node| !node.is("Floor")).filter(|node| node.is("Add"));
    let level: f64 = sums.flat_map(|node| &node.input).filter_map(|name| number(model, name)).sum();
    Some((side as f32, level as f32))
}
