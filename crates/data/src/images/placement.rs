//! Where an image lies in a model's input, so that boxes can follow it there and predictions can come back.

use onnxfit_tensor::Tensor;

use crate::Batch;

/// The name of the tensor that [`Placement::of`] reads.
pub const PLACEMENTS: &str = "target/placements";

const NUMBERS: usize = 7;

/// How an image was moved into the input: `input = original * scale + offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Placement {
    /// The sample's position in its [`Part`](crate::Part), and so in [`Part::truth`](crate::Part::truth).
    pub index: usize,
    /// The upright image's height.
    pub height: usize,
    /// The upright image's width.
    pub width: usize,
    /// For x and y. Each is negative if the image was mirrored along that axis.
    pub scale: [f64; 2],
    /// For x and y.
    pub offset: [f64; 2],
}

impl Placement {
    /// The placement of one sample, if the batch was made with [`Encoding::placements`](crate::Encoding::placements)
    /// or [`Target::Objects`](crate::Target::Objects).
    pub fn of(batch: &Batch, sample: usize) -> Option<Self> {
        let rows = batch.get(PLACEMENTS)?.values::<f64>().ok()?.as_chunks::<NUMBERS>().0;
        let &[index, height, width, scale_x, scale_y, left, top] = rows.get(sample)?;
        let (index, height, width) = (index as usize, height as usize, width as usize);
        Some(Self { index, height, width, scale: [scale_x, scale_y], offset: [left, top] })
    }

    pub(crate) fn tensor(placements: &[Self]) -> Tensor {
        Tensor::from_fn([placements.len(), NUMBERS], |at| {
            let Self { index, height, width, scale, offset } = placements[at / NUMBERS];
            [index as f64, height as f64, width as f64, scale[0], scale[1], offset[0], offset[1]][at % NUMBERS]
        })
    }

    /// A box of the image, as x1, y1, x2 and y2, in the input's pixels.
    pub fn to_input(&self, corners: [f64; 4]) -> [f64; 4] {
        self.ordered(std::array::from_fn(|at| corners[at] * self.scale[at % 2] + self.offset[at % 2]))
    }

    /// A box of the input in the image's pixels, clipped to the image.
    pub fn to_original(&self, corners: [f64; 4]) -> [f64; 4] {
        let sides = [self.width as f64, self.height as f64];
        let back = |at: usize| ((corners[at] - self.offset[at % 2]) / self.scale[at % 2]).clamp(0.0, sides[at % 2]);
        self.ordered(std::array::from_fn(back))
    }

    fn ordered(&self, [x1, y1, x2, y2]: [f64; 4]) -> [f64; 4] {
        let (x1, x2) = if self.scale[0] < 0.0 { (x2, x1) } else { (x1, x2) };
        if self.scale[1] < 0.0 { [x1, y2, x2, y1] } else { [x1, y1, x2, y2] }
    }
}
