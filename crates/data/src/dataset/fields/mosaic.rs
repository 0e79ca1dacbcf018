//! Mosaics: one input put together from parts of four annotated images.

use super::{Crop, SampleContext, image};
use crate::dataset::objects::Scene;
use crate::images::{Planes, Transformer};
use crate::{Chunk, ImagePipeline, Rng, Rows, Sample, SampleId};

/// `place` holds a sample's own image, and becomes the mosaic. Gives each tile's annotations, and where its image went.
///
/// The other three come from anywhere in the part, so the result depends on neither the batch nor the workers. If one of
/// them is bad, `place` stays as it is: that sample is reported when its own turn comes.
pub(super) fn compose<'a>(
    pipeline: &ImagePipeline,
    transformer: &mut Transformer<'_>,
    (own, crop): (&SampleContext<'a, '_>, Crop),
    rng: &mut Rng,
    place: &mut [f32],
) -> Option<Vec<(&'a Scene, Crop)>> {
    let mut images = vec![(own.scene()?, crop, place.to_vec())];
    for _ in 1..4 {
        let chunk = rng.below(own.part.pieces.len());
        let rows = Rows::read(own.part, chunk, false).ok()?;
        let id = SampleId { chunk, record: rng.below(rows.records()) };
        let sample = Sample { chunk: &rows, id, key: own.sample.key, cache: own.sample.cache };
        let (mut cells, mut pixels) = (Vec::new(), vec![0.0; place.len()]);
        let crop = image::write(
            transformer,
            SampleContext::new(own.part, &sample, 0, &mut cells).split().ok()?,
            rng,
            &mut pixels,
        );
        let scene = own.part.scene(chunk, rows.row(id.record)).filter(|scene| scene.usable().is_ok())?;
        images.push((scene, crop.ok()?, pixels));
    }
    rng.shuffle(&mut images);

    let planes @ Planes { height, width, .. } = Planes::of(pipeline);
    let [x, y] = [width, height].map(|side| (side as f64 * rng.uniform(0.25, 0.75)) as usize);
    let quadrants = [[0, 0, x, y], [x, 0, width, y], [0, y, x, height], [x, y, width, height]];
    let lay = |((scene, mut crop, pixels), quadrant): ((_, Crop, Vec<f32>), [usize; 4])| {
        let from = [0, 1].map(|axis| rng.below([width, height][axis] - (quadrant[axis + 2] - quadrant[axis]) + 1));
        planes.copy(&pixels, from, place, quadrant);
        for axis in 0..2 {
            let (start, end) = (quadrant[axis] as f64, quadrant[axis + 2] as f64);
            let shift = start - from[axis] as f64;
            crop.placement.offset[axis] += shift;
            for edge in [axis, axis + 2] {
                crop.window[edge] = (crop.window[edge] + shift).clamp(start, end);
            }
        }
        (scene, crop)
    };
    Some(images.into_iter().zip(quadrants).map(lay).collect())
}
