//! A detector's sizes and anchors, for images of one size.

use onnxfit_data::ImagePipeline;
use onnxfit_graph::Builder;
use onnxfit_objects::{Anchors, Corners};
use onnxfit_onnx::{Model, TraceOptions};
use onnxfit_tensor::{DType, TensorType};

use super::parts::{Parts, lacks};
use super::walk::{ancestors, descendants, holds, output};
use super::{STEM_STRIDE, cannot_train};
use crate::Result;

#[derive(Clone, Debug)]
pub struct Geometry {
    /// The height and the width of the model's input, and of the batch that its first layer reads.
    pub input: [usize; 2],
    pub padded: [usize; 2],
    /// They and their size are in the pixels of the resized image.
    pub anchors: Anchors,
    /// The outputs of the body's convolutions that have little to learn, if it is a deep one.
    pub stem: Vec<String>,
}

impl Geometry {
    pub fn measure(model: &Model, parts: &Parts, pipeline: &ImagePipeline) -> Result<Self> {
        let (b, image) = (Builder::new(), model.inputs().swap_remove(0));
        let batch = image.shape.iter().filter(|dims| dims.len() == 4).map(|_| 1);
        let dtype = image.dtype.filter(|dtype| !dtype.is_float()).unwrap_or(DType::F32);
        let value = b.input(&image.name, TensorType::new(dtype, Vec::from_iter(batch.chain(pipeline.shape()))))?;
        // As constants, the layers' weights would be copied.
        let layers =
            model.graph().node.iter().filter(|node| node.is("Conv")).flat_map(|node| node.input.iter().skip(1));
        let trace =
            model.trace(&b, [(&image.name, value)], &TraceOptions::new().parameters(layers).float_type(DType::F32))?;
        let sides = |name: &str| match b.shape(trace.value(name)?)[..] {
            [_, _, height, width] if height * width > 0 => Ok([height, width]),
            _ => Err(cannot_train(model, &format!("its value `{name}` is not a batch of images"))),
        };

        let (mut levels, mut count) = (Vec::new(), 0);
        for (level, map) in parts.boxes.values.iter().enumerate() {
            let own = sides(map)?.iter().product::<usize>() * parts.anchors_per_cell(level);
            levels.push(count..count + own);
            count += own;
        }
        // The last table of four columns that follows from shapes alone: SSD first has one of centres and sides.
        let varying = descendants(model, |node| node.is_any(&["NonZero", "TopK"]));
        let tables = ancestors(model, [&*parts.kept]).into_iter().rev();
        let mut tables = tables.filter(|node| node.is_any(&["Concat", "Reshape"]) && !holds(&varying, node));
        let table = tables.find_map(|node| {
            let value = trace.value(output(node)).ok().filter(|&value| b.shape(value) == [count, 4])?;
            b.constant_value(value).filter(|table| table.dtype().is_float())
        });
        let boxes = table.map(|table| table.to_vec::<f32>().as_chunks().0.to_vec());
        let boxes = boxes.filter(|boxes: &Vec<Corners>| boxes.iter().all(|one| one[2] > one[0] && one[3] > one[1]));
        let boxes = boxes.ok_or_else(|| cannot_train(model, &lacks("its anchors")))?;

        let (size, padded) = (sides(&parts.transform.resized)?, sides(&parts.transform.batch)?);
        let coarsest = parts.boxes.values.last().map_or("", String::as_str);
        let is_deep = sides(coarsest)?[0] * 4 * STEM_STRIDE <= padded[0];
        let body = ancestors(model, [coarsest]).into_iter().filter(|node| is_deep && node.is("Conv")).map(output);
        let stem = body.filter(|name| sides(name).is_ok_and(|[rows, _]| rows * STEM_STRIDE >= padded[0]));
        let (input, stem) = ([pipeline.height, pipeline.width], stem.map(str::to_owned).collect());
        Ok(Self { input, padded, anchors: Anchors { boxes, levels, size }, stem })
    }

    /// The input's pixels for each of the resized image's, in x and y.
    pub fn ratios(&self) -> [f32; 2] {
        [1, 0].map(|axis| self.input[axis] as f32 / self.anchors.size[axis] as f32)
    }

    pub fn to_input(&self, corners: Corners) -> Corners {
        let ratios = self.ratios();
        std::array::from_fn(|at| corners[at] * ratios[at % 2])
    }

    pub fn to_resized(&self, corners: Corners) -> Corners {
        let ratios = self.ratios();
        std::array::from_fn(|at| corners[at] / ratios[at % 2])
    }
}
