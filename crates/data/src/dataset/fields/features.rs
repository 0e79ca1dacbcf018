//! A table's numbers, as one row of `float32` for each sample.

use std::sync::Arc;

use onnxfit_tensor::{DType, Tensor};

use super::{Collator, Field, SampleContext, TargetField};
use crate::dataset::target::Targets;
use crate::{Features, NamedTensors, Result, Rows, Samples};

/// The name of the tensor of a table's numbers.
pub const FEATURES: &str = "features";

/// Narrower rows of text are parsed again in less time than a model takes over them.
const CACHED_WIDTH: usize = 64;

/// It holds the target too, so that a wide row of text is cached whole, and is not even split after the first epoch.
pub(in crate::dataset) struct FeaturesField {
    pub width: usize,
    pub encoding: Option<Arc<Features>>,
    pub target: Option<TargetField>,
}

struct Table<'a> {
    field: &'a FeaturesField,
    features: Tensor,
    targets: Targets,
}

impl Field for FeaturesField {
    fn start<'a>(&'a self, samples: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>> {
        Ok(Box::new(Table {
            field: self,
            features: samples.buffer(DType::F32, &[self.width]),
            targets: Targets::default(),
        }))
    }
}

impl FeaturesField {
    fn write(&self, sample: &mut SampleContext<'_, '_>, place: &mut [f32], targets: &mut Targets) -> Result<()> {
        let (row, mut count, mut all_finite) = (sample.split()?, 0, true);
        self.target.iter().try_for_each(|target| target.push(row, targets))?;
        if let Some(encoding) = &self.encoding {
            return encoding.write(row.input_cells(), place).map_err(|(at, cause)| row.input_error(at, cause));
        }
        for (at, cell) in row.input_cells().iter().enumerate() {
            let write = |number: f64| {
                if let Some(value) = place.get_mut(count) {
                    *value = number as f32;
                    all_finite &= value.is_finite();
                }
                count += 1;
            };
            cell.numbers(write).map_err(|cause| row.input_error(at, cause))?;
            if !all_finite {
                return Err(row.input_error(at, "the value is too large for float32".to_owned()));
            }
        }
        match place.len() {
            width if width == count => Ok(()),
            width => Err(row.error(FEATURES, format!("the row has {count} numbers, but the first has {width}"))),
        }
    }
}

impl Collator for Table<'_> {
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()> {
        let (width, record) = (self.field.width, sample.sample);
        let place = &mut self.features.values_mut::<f32>()?[sample.index * width..][..width];
        if !(sample.part.schema.is_text && width >= CACHED_WIDTH && record.is_caching()) {
            return self.field.write(sample, place, &mut self.targets);
        }
        let cached = record.cached(|| {
            let (mut features, mut target) = (vec![0.0; width], Targets::default());
            self.field.write(sample, &mut features, &mut target)?;
            Ok(((features, target), width * size_of::<f32>()))
        })?;
        place.copy_from_slice(&cached.0);
        self.targets.append(&cached.1);
        Ok(())
    }

    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()> {
        let Self { field, features, targets } = *self;
        let samples = features.shape()[0];
        tensors.push((FEATURES.into(), features));
        field.target.as_ref().map_or(Ok(()), |target| target.finish(samples, targets, tensors))
    }
}
