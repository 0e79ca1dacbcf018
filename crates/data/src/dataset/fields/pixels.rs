//! A target with a value for each pixel, which goes wherever its image went.

use std::sync::Arc;

use onnxfit_tensor::{DType, Tensor};

use super::{Collator, Crop, Field, SampleContext};
use crate::dataset::pairs::{check_mask_size, check_scale};
use crate::format::Value;
use crate::pixels::{MaskCodes, Picture, VOID};
use crate::{Batch, Error, IGNORED, ImagePipeline, NamedTensors, Result, Rows, Samples, TARGET};

/// The tensor with the weight of each pixel's class.
pub const PIXEL_WEIGHTS: &str = "target/weights";
const FILES: [&str; 2] = ["target/image-files", "target/target-files"];
const LENGTH_BYTES: usize = size_of::<u64>();

/// How the second file of each pair is put into a batch, as [`TARGET`].
#[derive(Clone, Debug)]
pub enum PixelTarget {
    /// `int64` in the input's height and width: classes, or [`IGNORED`].
    Masks {
        /// The masks' coding.
        codes: Arc<MaskCodes>,
        /// For each class. If there are any, the batch has [`PIXEL_WEIGHTS`].
        weights: Vec<f32>,
    },
    /// `float32`, with so many pixels along each side for one of the input's.
    Images {
        /// See above.
        scale: usize,
        /// Its channels, their order and their scaling.
        coding: ImagePipeline,
    },
    /// There is none, and the batch has just [the images' files](whole_files).
    None,
}

/// The contents of a sample's image file and of its target's, where the batch has them. Images differ in size, so that
/// is how they travel whole.
pub fn whole_files(batch: &Batch, sample: usize) -> [Option<&[u8]>; 2] {
    FILES.map(|name| {
        let files = batch.get(name)?;
        let (len, rest) = files.bytes().chunks(files.shape()[1]).nth(sample)?.split_first_chunk::<LENGTH_BYTES>()?;
        rest.get(..u64::from_le_bytes(*len) as usize)
    })
}

pub(in crate::dataset) struct PixelsField {
    pub target: PixelTarget,
    /// The input's height and width.
    pub size: [usize; 2],
    /// Whether whole files are wanted too. Augmented samples are only trained on.
    pub keeps_files: bool,
}

struct Pixels<'a> {
    field: &'a PixelsField,
    tensors: NamedTensors,
    files: [Vec<Vec<u8>>; 2],
}

impl Field for PixelsField {
    fn start<'a>(&'a self, samples: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>> {
        let mut tensors = NamedTensors::new();
        match &self.target {
            PixelTarget::Masks { weights, .. } => {
                tensors.push((TARGET.into(), samples.buffer(DType::I64, &self.size)));
                if !weights.is_empty() {
                    tensors.push((PIXEL_WEIGHTS.into(), samples.buffer(DType::F32, &self.size)));
                }
            }
            PixelTarget::Images { scale, coding } => {
                let mut sized = coding.clone();
                [sized.height, sized.width] = self.size.map(|side| side * scale);
                sized.check()?;
                tensors.push((TARGET.into(), samples.buffer(DType::F32, &sized.shape())));
            }
            PixelTarget::None => {}
        }
        Ok(Box::new(Pixels { field: self, tensors, files: Default::default() }))
    }
}

/// Gives, for a pixel of the input at `scale` times its size, the one of a target that lies under it. The target has
/// this `size`, and `density` pixels for each of its image's.
fn source(
    (Crop { placement, window }, degrees): (Crop, f64),
    ([height, width], scale): ([usize; 2], usize),
    (size, density): ([usize; 2], [f64; 2]),
) -> impl Fn(usize, usize) -> Option<[usize; 2]> {
    let ((sin, cos), centre) = (libm::sincos(degrees.to_radians()), [width as f64 / 2.0, height as f64 / 2.0]);
    let step = (scale as f64).recip();
    let gain = [density[1] / placement.scale[0], density[0] / placement.scale[1]];
    move |row, column| {
        let (dx, dy) = ((column as f64 + 0.5) * step - centre[0], (row as f64 + 0.5) * step - centre[1]);
        let (x, y) = (dx * cos - dy * sin + centre[0], dx * sin + dy * cos + centre[1]);
        let is_inside = window[0] <= x && x < window[2] && window[1] <= y && y < window[3];
        let (x, y) = ((x - placement.offset[0]) * gain[0], (y - placement.offset[1]) * gain[1]);
        is_inside.then_some([(y as usize).min(size[0] - 1), (x as usize).min(size[1] - 1)])
    }
}

impl Collator for Pixels<'_> {
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()> {
        let (row, PixelsField { target, size, keeps_files }) = (sample.split()?, self.field);
        let moved = (row.crop.expect("a target of pixels follows an image"), row.degrees);
        let (own, pixels) = ([moved.0.placement.height, moved.0.placement.width], size[0] * size[1]);
        if *keeps_files {
            self.files[0].push(row.input_cells()[0].file().map_err(|error| row.input_error(0, error))?.into());
        }
        let file = match (target, row.target_cells()) {
            (PixelTarget::None, _) => return Ok(()),
            (_, [Value::File(file)]) => file,
            _ => return Err(Error::input(&row.part.schema.name, "its images are not paired with masks or images")),
        };
        let cell = &row.target_cells()[0];
        let contents = || cell.file().map_err(|error| row.error(file.name(), error));
        let refuse = |cause: String| file.error(cause);
        match target {
            PixelTarget::Masks { codes, weights } => {
                let map = row.sample.cached(|| {
                    let map = codes.read(&contents()?).map_err(refuse)?;
                    let bytes = size_of_val(&map.classes[..]);
                    Ok((map, bytes))
                })?;
                let sides = [map.height, map.width];
                check_mask_size(own, sides).map_err(refuse)?;
                let source = source(moved, (*size, 1), (sides, [0, 1].map(|at| sides[at] as f64 / own[at] as f64)));
                let (classes, others) = self.tensors.split_at_mut(1);
                let classes = &mut classes[0].1.values_mut::<i64>()?[row.index * pixels..][..pixels];
                for (y, line) in classes.chunks_exact_mut(size[1]).enumerate() {
                    for (x, class) in line.iter_mut().enumerate() {
                        let found = source(y, x).map_or(VOID, |[y, x]| map.classes[y * map.width + x]);
                        *class = if found == VOID { IGNORED } else { found.into() };
                    }
                }
                for (_, tensor) in others {
                    for (weight, &class) in tensor.values_mut::<f32>()?[row.index * pixels..].iter_mut().zip(&*classes)
                    {
                        *weight = weights.get(class as usize).copied().unwrap_or(0.0);
                    }
                }
            }
            PixelTarget::Images { scale, coding } => {
                let picture = row.sample.cached(|| {
                    let picture = Picture::decode(&contents()?, coding.channels.count()).map_err(refuse)?;
                    let bytes = size_of_val(&picture.levels[..]);
                    Ok((picture, bytes))
                })?;
                let (sides, each) = ([picture.height, picture.width], pixels * scale * scale * picture.channels);
                check_scale(own, sides, *scale).map_err(refuse)?;
                let out = &mut self.tensors[0].1.values_mut::<f32>()?[row.index * each..][..each];
                let source = source(moved, (*size, *scale), (sides, [*scale as f64; 2]));
                picture.sample(coding, size.map(|side| side * scale), source, out);
            }
            PixelTarget::None => {}
        }
        if *keeps_files {
            self.files[1].push(contents()?.into());
        }
        Ok(())
    }

    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()> {
        tensors.extend(self.tensors);
        for (name, files) in FILES.into_iter().zip(self.files) {
            let Some(longest) = files.iter().map(Vec::len).max() else { continue };
            let mut rows = vec![0; files.len() * (LENGTH_BYTES + longest)];
            for (row, file) in rows.chunks_exact_mut(LENGTH_BYTES + longest).zip(&files) {
                row[..LENGTH_BYTES].copy_from_slice(&(file.len() as u64).to_le_bytes());
                row[LENGTH_BYTES..][..file.len()].copy_from_slice(file);
            }
            tensors.push((name.into(), Tensor::new([files.len(), LENGTH_BYTES + longest], rows)?));
        }
        Ok(())
    }
}
