//! Boxes, masks, keypoints and captions on an image.

use std::ops::Range;

use onnxfit_coco::{Rle, Size};

use unifont::get_glyph;

use crate::Corners;

type Colour = [u8; 3];

/// Bright enough for black text.
const COLOURS: [Colour; 10] = [
    [255, 196, 0],
    [0, 208, 255],
    [110, 235, 80],
    [255, 120, 200],
    [255, 130, 70],
    [170, 160, 255],
    [0, 230, 180],
    [235, 235, 130],
    [255, 175, 175],
    [200, 220, 235],
];
/// A line gains a pixel of width for so many pixels of the image's longer side.
const SIDE_PER_DOT: usize = 320;
/// A caption's glyphs grow by their own size for so many pixels of it.
const SIDE_PER_GLYPH_SCALE: usize = 1280;
/// The rows of every glyph of GNU Unifont.
const GLYPH_HEIGHT: usize = 16;
const MAX_CAPTION: usize = 40;

/// An RGB image to draw on.
#[derive(Clone, Debug)]
pub struct Canvas {
    height: usize,
    width: usize,
    pixels: Vec<Colour>,
}

impl Canvas {
    /// A copy of gray or RGB pixels, which are row by row.
    pub fn new(height: usize, width: usize, values: &[u8]) -> Self {
        let channels = (values.len() / (height * width).max(1)).max(1);
        let colour = |pixel: &[u8]| std::array::from_fn(|channel| pixel[channel % pixel.len()]);
        let mut pixels = Vec::from_iter(values.chunks(channels).map(colour));
        pixels.resize(height * width, [0; 3]);
        Self { height, width, pixels }
    }

    /// The RGB values, row by row.
    pub fn into_values(self) -> Vec<u8> {
        self.pixels.into_flattened()
    }

    /// Tints a mask in the colour of its class. One of another size is left out.
    pub fn tint(&mut self, class: usize, mask: &Rle) {
        if mask.size() != Size::new(self.height as u32, self.width as u32) {
            return;
        }
        let colour = COLOURS[class % COLOURS.len()];
        for place in mask.spans().iter().flat_map(|&[start, end]| start as usize..end as usize) {
            let pixel = &mut self.pixels[place % self.height * self.width + place / self.height];
            *pixel = std::array::from_fn(|channel| pixel[channel].midpoint(colour[channel]));
        }
    }

    /// Draws a box in the colour of its class, with a caption at its top.
    pub fn frame(&mut self, class: usize, corners: Corners, caption: &str) {
        let (colour, dot) = (COLOURS[class % COLOURS.len()], self.height.max(self.width).div_ceil(SIDE_PER_DOT));
        let ends = [self.width, self.height, self.width, self.height];
        let [left, top, right, bottom] = std::array::from_fn(|side| (corners[side].round() as usize).min(ends[side]));
        self.fill(top..top + dot, left..right, colour);
        self.fill(bottom.saturating_sub(dot)..bottom, left..right, colour);
        self.fill(top..bottom, left..left + dot, colour);
        self.fill(top..bottom, right.saturating_sub(dot)..right, colour);

        self.caption(caption, [top, left], colour);
    }

    /// Draws an object's keypoint, in a colour that goes by its number.
    pub fn mark(&mut self, number: usize, [x, y]: [f32; 2]) {
        let dot = self.height.max(self.width).div_ceil(SIDE_PER_DOT);
        let [x, y] = [(x, self.width), (y, self.height)].map(|(at, length)| (at as usize).min(length));
        for (reach, colour) in [(dot + dot.div_ceil(2), [0; 3]), (dot, COLOURS[number % COLOURS.len()])] {
            self.fill(y.saturating_sub(reach)..y + reach + 1, x.saturating_sub(reach)..x + reach + 1, colour);
        }
    }

    /// Writes above a box's corner, or inside it where there is no room.
    fn caption(&mut self, text: &str, [top, left]: [usize; 2], colour: Colour) {
        let glyphs = Vec::from_iter(
            text.chars().take(MAX_CAPTION).filter_map(|letter| get_glyph(letter).or(get_glyph('\u{fffd}'))),
        );
        let dot = self.height.max(self.width).div_ceil(SIDE_PER_GLYPH_SCALE);
        let (tall, wide) = (GLYPH_HEIGHT * dot, glyphs.iter().map(|glyph| glyph.get_width() * dot).sum());
        let (top, mut left) = (top.checked_sub(tall).unwrap_or(top), left.min(self.width.saturating_sub(wide)));
        self.fill(top..top + tall, left..left + wide, colour);
        for glyph in glyphs {
            let places = (0..GLYPH_HEIGHT).flat_map(|row| (0..glyph.get_width()).map(move |column| (row, column)));
            for (row, column) in places.filter(|&(row, column)| glyph.get_pixel(column, row)) {
                let (y, x) = (top + row * dot, left + column * dot);
                self.fill(y..y + dot, x..x + dot, [0; 3]);
            }
            left += glyph.get_width() * dot;
        }
    }

    fn fill(&mut self, rows: Range<usize>, columns: Range<usize>, colour: Colour) {
        for row in self.pixels.chunks_mut(self.width.max(1)).take(rows.end).skip(rows.start) {
            row.iter_mut().take(columns.end).skip(columns.start).for_each(|pixel| *pixel = colour);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_leaves_its_inside_alone_and_any_box_fits() {
        let mut canvas = Canvas::new(30, 40, &[9; 30 * 40]);
        canvas.frame(0, [5.0, 17.0, 25.0, 27.0], "A");
        let at = |row: usize, column: usize| canvas.pixels[row * 40 + column];
        assert_eq!([at(22, 5), at(26, 24), at(22, 15)], [COLOURS[0], COLOURS[0], [9; 3]]);
        canvas.frame(13, [f32::NAN, -1e30, f32::INFINITY, 1e30], &"é".repeat(99));
        assert_eq!(canvas.pixels[29 * 40], COLOURS[3]);
    }

    #[test]
    fn each_script_has_glyphs_of_its_own() {
        let drawn = ["a", "A", "é", "ж", "猫", "犬", "?", " "].map(|caption| {
            let mut canvas = Canvas::new(30, 40, &[9; 30 * 40]);
            canvas.frame(0, [5.0, 17.0, 25.0, 27.0], caption);
            canvas.into_values()
        });
        assert_eq!(std::collections::HashSet::from(drawn).len(), 8);
    }
}
