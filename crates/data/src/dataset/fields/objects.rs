//! An image's boxes, masks and keypoints, which follow its crop.

use super::{Collator, Field, SampleContext};
use crate::dataset::objects::{ObjectEncoder, Placed};
use crate::{NamedTensors, Result, Rows, Samples};

pub(in crate::dataset) struct ObjectsField(pub ObjectEncoder);

struct Objects<'a> {
    encoder: &'a ObjectEncoder,
    by_image: Vec<Vec<Placed>>,
}

impl Field for ObjectsField {
    fn start<'a>(&'a self, _: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>> {
        Ok(Box::new(Objects { encoder: &self.0, by_image: Vec::new() }))
    }
}

impl Collator for Objects<'_> {
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()> {
        let (scene, crop) = sample.scene().zip(sample.crop).expect("objects follow an annotated image");
        let (whole, mut placed) = ([(scene, crop)], Vec::new());
        for (scene, crop) in if sample.tiles.is_empty() { &whole[..] } else { &sample.tiles } {
            placed.extend(self.encoder.place(scene, &crop.placement, crop.window)?);
        }
        self.by_image.push(placed);
        Ok(())
    }

    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()> {
        tensors.extend(self.encoder.finish(&self.by_image)?);
        Ok(())
    }
}
