//! Where each image went, so that answers can be mapped back onto the original.

use super::{Collator, Field, SampleContext};
use crate::{NamedTensors, PLACEMENTS, Part, Placement, Result, Rows, Samples};

pub(in crate::dataset) struct PlacementsField {
    /// The position in the part at which each chunk starts.
    starts: Vec<usize>,
}

impl PlacementsField {
    pub fn new(part: &Part) -> Self {
        let starts = part.pieces.iter().scan(0, |next, piece| Some(std::mem::replace(next, *next + piece.kept)));
        Self { starts: starts.collect() }
    }
}

struct Placements<'a> {
    starts: &'a [usize],
    found: Vec<Placement>,
}

impl Field for PlacementsField {
    fn start<'a>(&'a self, _: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>> {
        Ok(Box::new(Placements { starts: &self.starts, found: Vec::new() }))
    }
}

impl Collator for Placements<'_> {
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()> {
        let (id, crop) = (sample.sample.id, sample.crop.expect("a placement follows an image"));
        self.found.push(Placement { index: self.starts[id.chunk] + id.record, ..crop.placement });
        Ok(())
    }

    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()> {
        tensors.push((PLACEMENTS.into(), Placement::tensor(&self.found)));
        Ok(())
    }
}
