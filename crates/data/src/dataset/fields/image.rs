//! An image, decoded, augmented and normalised straight into its place in the batch.

use std::sync::Mutex;

use onnxfit_coco::Size;
use onnxfit_tensor::{DType, Tensor};

use super::{Collator, Crop, Field, SampleContext, mosaic};
use crate::format::Value;
use crate::images::{Rules, Transformer, View};
use crate::limits::MAX_BATCH_BYTES;
use crate::loader::lock;
use crate::{Error, ImagePipeline, NamedTensors, Result, Rng, Rows, Samples};

/// The name of the tensor of images.
pub const IMAGE: &str = "image";

pub(in crate::dataset) struct ImageField(pub ImagePipeline, pub Rules);

struct Images<'a> {
    field: &'a ImageField,
    transformer: Transformer<'a>,
    tensor: Tensor,
    each: usize,
}

impl Field for ImageField {
    fn start<'a>(&'a self, samples: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>> {
        let (shape, transformer) = (self.0.shape(), Transformer::new(&self.0, self.1));
        let each = shape.iter().product();
        check_batch_bytes(samples.len(), each * size_of::<f32>())?;
        Ok(Box::new(Images { field: self, transformer, tensor: samples.buffer(DType::F32, &shape), each }))
    }
}

impl Collator for Images<'_> {
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()> {
        let place = &mut self.tensor.values_mut::<f32>()?[sample.index * self.each..][..self.each];
        draw(&self.field.0, &mut self.transformer, sample, place)
    }

    fn push_all(&mut self, samples: &mut [SampleContext<'_, '_>], threads: usize) -> Result<()> {
        let (&ImageField(ref pipeline, rules), helpers) = (self.field, threads.min(samples.len()) - 1);
        let left = Mutex::new(samples.iter_mut().zip(self.tensor.values_mut::<f32>()?.chunks_exact_mut(self.each)));
        let work = || {
            let mut transformer = Transformer::new(pipeline, rules);
            std::iter::from_fn(|| lock(&left).next())
                .try_for_each(|(sample, place)| draw(pipeline, &mut transformer, sample, place))
        };
        std::thread::scope(|scope| {
            // A thread that cannot be started only leaves more to the others.
            let spawn = |_| std::thread::Builder::new().name("onnxfit-loader".into()).spawn_scoped(scope, work).ok();
            let helpers = Vec::from_iter((0..helpers).filter_map(spawn));
            let own = work();
            let joined = helpers.into_iter().map(|helper| helper.join());
            joined
                .map(|outcome| outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .fold(own, Result::and)
        })
    }

    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()> {
        tensors.push((IMAGE.into(), self.tensor));
        Ok(())
    }
}

/// Writes a sample's image, or a mosaic with it, and tells the later fields where it went.
fn draw(
    pipeline: &ImagePipeline,
    transformer: &mut Transformer<'_>,
    sample: &mut SampleContext<'_, '_>,
    place: &mut [f32],
) -> Result<()> {
    let row = sample.split()?;
    let mut rng = row.sample.rng();
    let crop = write(transformer, row, &mut rng, place)?;
    if row.scene().is_some() && pipeline.augment.mosaic > 0.0 && rng.chance(pipeline.augment.mosaic) {
        sample.tiles = mosaic::compose(pipeline, transformer, (row, crop), &mut rng, place).unwrap_or_default();
    }
    (sample.crop, sample.degrees) = (Some(crop), transformer.degrees);
    Ok(())
}

/// Writes the image of a row that has been split into its cells.
pub(super) fn write(
    transformer: &mut Transformer<'_>,
    row: &SampleContext<'_, '_>,
    rng: &mut Rng,
    place: &mut [f32],
) -> Result<Crop> {
    row.scene().map_or(Ok(()), |scene| scene.check_image())?;
    let cell = &row.input_cells()[0];
    let file = || cell.file().map_err(|error| row.input_error(0, error));
    let written = if let Some(view) = raw_image(cell) {
        transformer.write_pixels(view, rng, place)
    } else if row.sample.is_caching() {
        let prepared = row.sample.cached(|| {
            let prepared = transformer.prepare(&file()?).map_err(|cause| row.input_error(0, cause))?;
            let bytes = prepared.bytes();
            Ok((prepared, bytes))
        })?;
        transformer.write_prepared(&prepared, rng, place)
    } else {
        transformer.write_file(&file()?, rng, place)
    };
    let placement = written.map_err(|cause| row.input_error(0, cause))?;
    let size = Size::new(placement.height as u32, placement.width as u32);
    row.scene().map_or(Ok(()), |scene| scene.check_size(size))?;
    Ok(Crop { placement, window: transformer.window })
}

/// Images grow as they are decoded and resized, so a batch of them can be far larger than its files.
fn check_batch_bytes(images: usize, each: usize) -> Result<()> {
    if (images as u64).saturating_mul(each as u64) <= MAX_BATCH_BYTES {
        return Ok(());
    }
    Err(Error::Options(format!(
        "a batch of {images} images of {each} bytes is over the limit of {MAX_BATCH_BYTES}; \
         lower the batch size or the image size"
    )))
}

/// The pixels of a byte array that is shaped like an image.
pub(in crate::dataset) fn raw_image<'a>(cell: &'a Value<'_>) -> Option<View<'a>> {
    let Value::Array(ty, pixels) = cell else { return None };
    let (height, width, channels) = match ty.shape[..] {
        [height, width] => (height, width, 1),
        [height, width, channels @ (1 | 3)] => (height, width, channels),
        _ => return None,
    };
    (ty.dtype == DType::U8 && !pixels.is_empty()).then_some(View { height, width, channels, pixels })
}
