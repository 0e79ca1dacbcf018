//! What some samples, spread evenly over a part, show of its inputs.

use super::fields::{TextCells, TextEncoder};
use super::{Input, Part};
use crate::Result;
use crate::error::guarded;
use crate::format::Value;
use crate::images::Encoded;

const IMAGES: u64 = 32;
const TEXTS: u64 = 1000;

impl Part {
    fn spread(&self, count: u64) -> Self {
        let step = self.len().div_ceil(count).max(1);
        if step == 1 { self.clone() } else { self.those((0..).map(|sample: u64| sample.is_multiple_of(step))) }
    }

    /// Whether the first image has more than 8 bits, if it opens.
    fn first_image_is_deep(&self) -> Option<bool> {
        let piece = self.pieces.first().filter(|_| matches!(self.schema.input, Input::Images { .. }))?;
        let block = self.read(piece, false).ok()?;
        let cells = block.row(self.rows(piece).next()?).ok()?;
        let file = cells[0].file().ok()?;
        let is_deep = || Encoded::open(&file, self.schema.image_rules).ok().map(|own| matches!(own, Encoded::Deep(_)));
        guarded(|| Ok(is_deep())).ok()?
    }

    /// Where the first input is from, if it is an image file of up to 8 bits.
    #[doc(hidden)]
    pub fn shallow_first_image(&self) -> Option<crate::Origin> {
        self.first_image_is_deep().filter(|is_deep| !is_deep).and_then(|_| self.origin(0).ok())
    }

    /// The darkest and the brightest level of most images, where white is 1, if they have more than 8 bits.
    #[doc(hidden)]
    pub fn deep_levels(&self) -> Result<Option<[f32; 2]>> {
        if self.first_image_is_deep() != Some(true) {
            return Ok(None);
        }
        let range = |cells: &[Value<'_>]| {
            let file = cells[0].file().ok()?;
            let range = || match Encoded::open(&file, self.schema.image_rules) {
                Ok(Encoded::Deep(image)) => {
                    let levels = image.levels.iter().map(|level| level / 255.0);
                    Ok(Some([levels.clone().fold(f32::MAX, f32::min), levels.fold(f32::MIN, f32::max)]))
                }
                other => Ok(other.ok().map(|_| [0.0, 1.0])),
            };
            guarded(range).ok()?
        };
        let mut ranges = Vec::new();
        self.spread(IMAGES).map_rows(
            None,
            1,
            || (),
            |(), row| Ok(row.cells.and_then(range)),
            |own| ranges.extend(own),
        )?;
        // A few images may have dead or hot pixels.
        let end = |end: usize, at: usize| {
            let mut levels = Vec::from_iter(ranges.iter().map(|range| range[end]));
            *levels.select_nth_unstable_by(at, f32::total_cmp).1
        };
        Ok(ranges.len().checked_sub(1).map(|last| [end(0, last / 8), end(1, last - last / 8)]))
    }

    /// How many samples have a text that the `encoder` cuts, and of how many that were looked at.
    #[doc(hidden)]
    pub fn cut_texts(&self, encoder: &dyn TextEncoder) -> Result<(u64, u64)> {
        let (some, mut count) = (self.spread(TEXTS), 0);
        let is_cut = |cells: &[Value<'_>]| {
            let texts = encoder.encode(TextCells { cells, inputs: cells.len() });
            texts.is_ok_and(|texts| texts.iter().any(|text| text.is_cut))
        };
        some.map_rows(None, 1, || (), |(), row| Ok(row.cells.is_some_and(is_cut)), |is| count += u64::from(is))?;
        Ok((count, some.len()))
    }
}
