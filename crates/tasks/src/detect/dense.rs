//! Detectors that predict at every cell of a few feature maps.

use onnxfit_graph::{Builder, Value};
use onnxfit_objects::Grid;
use onnxfit_tensor::Tensor;

use super::boxes::{around, halves};
use super::{MaskPredictions, RawPredictions};
use crate::Result;
use crate::shared::head::Layer;

/// The side of the box that a cell of a new pyramid predicts, in cells. It decides which level first learns which size.
pub(super) const PRIOR_SIDE: f32 = 4.0;
/// The most that the logarithm of a side may exceed the prior's, which keeps areas finite.
pub(super) const MOST_GROWTH: f32 = 6.0;

/// How a cell's numbers describe a box.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Coding {
    /// The shift of its centre in cells, and the logarithms of its sides over [`PRIOR_SIDE`].
    Offsets,
    /// For each side, the logits of its distance being 0, 1, 2... cells.
    Bins,
    /// For each side, its distance in cells.
    Distances,
}

/// The names of a dense head's maps, with one of each kind for each level.
#[derive(Clone, Debug)]
pub(super) struct Dense {
    pub classes: Vec<String>,
    pub boxes: Vec<String>,
    pub masks: Option<MaskMaps>,
    pub keypoints: Option<KeypointMaps>,
    pub coding: Coding,
    pub class_layers: Vec<Layer>,
}

#[derive(Clone, Debug)]
pub(super) struct MaskMaps {
    pub coefficients: Vec<String>,
    pub prototypes: String,
}

/// Each map has the `numbers` of its first point, then those of the second, and so on.
#[derive(Clone, Debug)]
pub(super) struct KeypointMaps {
    pub maps: Vec<String>,
    pub layers: Vec<Layer>,
    /// 2 for x and y, or 3 with the logit of a score.
    pub numbers: usize,
    /// The cells by which a point moves for each unit. At 0, it is half a cell before the centre for each beyond 1.
    pub gain: f32,
}

impl KeypointMaps {
    pub fn count(&self) -> usize {
        self.layers[0].outputs() / self.numbers
    }

    /// From rows of `[N, A, channels]` to [`RawPredictions::keypoints`].
    fn placed(&self, b: &Builder, raw: Value, [centres, strides]: [Value; 2]) -> Result<Value> {
        let (shape, numbers) = (b.shape(raw), self.numbers);
        let pattern = |each: [f32; 3]| b.constant(Tensor::from_fn([shape[2]], |channel| each[channel % numbers]));
        let factors = b.add(b.mul(strides, pattern([self.gain, self.gain, 0.0]))?, pattern([0.0, 0.0, 1.0]))?;
        let [x, y] = halves(b, b.sub(centres, b.mul_scalar(strides, f64::from(self.gain - 1.0) / 2.0)?)?)?;
        let origins = b.add(b.mul(x, pattern([1.0, 0.0, 0.0]))?, b.mul(y, pattern([0.0, 1.0, 0.0]))?)?;
        Ok(b.reshape(b.add(b.mul(raw, factors)?, origins)?, [shape[0], shape[1], self.count(), numbers])?)
    }
}

/// A dense head's predictions, with what its loss needs besides.
pub(super) struct Cells {
    pub predictions: RawPredictions,
    pub grid: Grid,
    /// `[A, 2]` and `[A, 1]`.
    pub centres: Value,
    pub strides: Value,
    /// `[N, A, 4, bins]`: the logarithms of the probabilities of [`Coding::Bins`].
    pub bins: Option<Value>,
}

/// The centres of a grid's cells as `[A, 2]`, and their strides as `[A, 1]`.
pub(super) fn tables(grid: &Grid) -> [Tensor; 2] {
    let cells = Vec::from_iter(grid.cells());
    [
        Tensor::from_fn([cells.len(), 2], |at| cells[at / 2][at % 2]),
        Tensor::from_fn([cells.len(), 1], |at| cells[at][2]),
    ]
}

impl Dense {
    /// Every map, with or without those of masks.
    pub fn maps(&self, masks: bool) -> impl Iterator<Item = &String> {
        let masks = self.masks.iter().filter(move |_| masks);
        let masks = masks.flat_map(|masks| masks.coefficients.iter().chain([&masks.prototypes]));
        self.classes.iter().chain(&self.boxes).chain(masks).chain(self.keypoints.iter().flat_map(|points| &points.maps))
    }

    pub fn grid(&self, b: &Builder, value: &dyn Fn(&str) -> Result<Value>, size: [usize; 2]) -> Result<Grid> {
        let sides = self.classes.iter().map(|name| Ok(sides(b, value(name)?)));
        Ok(Grid::new(size, sides.collect::<Result<Vec<_>>>()?))
    }

    /// `value` traces the model's values by name, for an input of `size`.
    pub fn trace(
        &self,
        b: &Builder,
        value: &dyn Fn(&str) -> Result<Value>,
        size: [usize; 2],
        with_masks: bool,
    ) -> Result<Cells> {
        // Maps are channels-last inside a plan, so this moves nothing until the levels are joined.
        let rows = |name: &String| -> Result<Value> {
            let map = value(name)?;
            let (shape, [rows, columns]) = (b.shape(map), sides(b, map));
            Ok(b.reshape(b.transpose(map, [0, 2, 3, 1])?, [shape[0], rows * columns, shape[1]])?)
        };
        let joined = |names: &[String]| -> Result<Value> {
            Ok(b.concat(&names.iter().map(rows).collect::<Result<Vec<_>>>()?, 1)?)
        };
        let grid = self.grid(b, value, size)?;
        let [centres, strides] = tables(&grid).map(|table| b.constant(table));
        let (logits, raw) = (joined(&self.classes)?, joined(&self.boxes)?);
        let reaching = |distances: Value| {
            let [before, after] = halves(b, b.mul(distances, strides)?)?;
            b.concat(&[b.sub(centres, before)?, b.add(centres, after)?], 2)
        };
        let (boxes, bins) = match self.coding {
            Coding::Offsets => {
                let [shift, growth] = halves(b, raw)?;
                let sides = b.exp(b.min(growth, b.scalar_like(growth, MOST_GROWTH.into()))?)?;
                let sides = b.mul(sides, b.mul_scalar(strides, PRIOR_SIDE.into())?)?;
                (around(b, b.add(b.mul(shift, strides)?, centres)?, sides)?, None)
            }
            Coding::Bins => {
                let shape = b.shape(raw);
                let bins = b.log_softmax(b.reshape(raw, [shape[0], shape[1], 4, shape[2] / 4])?, 3)?;
                let expected = b.squeeze(b.sum(b.mul(b.exp(bins)?, bin_places(b, bins))?, &[3])?, &[3])?;
                (reaching(expected)?, Some(bins))
            }
            Coding::Distances => (reaching(raw)?, None),
        };
        let masks = self.masks.as_ref().filter(|_| with_masks).map(|maps| -> Result<_> {
            Ok(MaskPredictions { coefficients: joined(&maps.coefficients)?, prototypes: value(&maps.prototypes)? })
        });
        let keypoints =
            self.keypoints.as_ref().map(|points| points.placed(b, joined(&points.maps)?, [centres, strides]));
        Ok(Cells {
            predictions: RawPredictions { logits, boxes, masks: masks.transpose()?, keypoints: keypoints.transpose()? },
            grid,
            centres,
            strides,
            bins,
        })
    }
}

/// A map's height and width.
pub(crate) fn sides(b: &Builder, map: Value) -> [usize; 2] {
    b.shape(map).last_chunk().copied().unwrap_or_default()
}

/// 0, 1, 2... along the last axis of `bins`.
pub(super) fn bin_places(b: &Builder, bins: Value) -> Value {
    b.constant(Tensor::from_fn([b.shape(bins)[3]], |place| place as f32))
}
