//! A sample's classes or numbers.

use std::sync::Arc;

use super::{Collator, Field, SampleContext};
use crate::dataset::target::{TargetEncoder, Targets};
use crate::{NamedTensors, Result, Rows, Samples, TARGET};

pub(in crate::dataset) struct TargetField(pub Arc<TargetEncoder>);

impl TargetField {
    /// `row` has been split.
    pub(super) fn push(&self, row: &SampleContext<'_, '_>, targets: &mut Targets) -> Result<()> {
        self.0.push(row.target_cells(), targets).map_err(|cause| row.target_error(&cause))
    }

    pub(super) fn finish(&self, samples: usize, targets: Targets, tensors: &mut NamedTensors) -> Result<()> {
        tensors.push((TARGET.into(), self.0.finish(samples, targets)?));
        Ok(())
    }
}

struct Column<'a> {
    field: &'a TargetField,
    targets: Targets,
    samples: usize,
}

impl Field for TargetField {
    fn start<'a>(&'a self, samples: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>> {
        Ok(Box::new(Column { field: self, targets: Targets::default(), samples: samples.len() }))
    }
}

impl Collator for Column<'_> {
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()> {
        self.field.push(sample.split()?, &mut self.targets)
    }

    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()> {
        self.field.finish(self.samples, self.targets, tensors)
    }
}
