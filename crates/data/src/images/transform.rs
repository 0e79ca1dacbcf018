//! Crops, resizes, augments and normalises one image, straight into its place in a batch.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{F32, F32x3, U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use onnxfit_jpeg::Decoder;

use super::augment::{deep_luma, luma};
use super::bilinear::{self, Plane};
use super::decode::Encoded;
use super::deep::DeepImage;
use super::photo::{Photo, Reduction};
use super::plan::Plan;
use super::{Channels, Filter, Image, ImagePipeline, Layout, Placement, Planes, Rules};
use crate::Rng;

const LETTERBOX_GREY: u8 = 114;

/// Borrowed gray or RGB pixels.
#[derive(Clone, Copy)]
pub(crate) struct View<'a, T = u8> {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    pub pixels: &'a [T],
}

/// Applies a pipeline to image after image, reusing its buffers.
pub(crate) struct Transformer<'a> {
    pipeline: &'a ImagePipeline,
    rules: Rules,
    /// For each of the input's channels, the normalised value of each byte.
    levels: Vec<[f32; 256]>,
    decoder: Decoder,
    resizer: Resizer,
    decoded: Vec<u8>,
    resized: Vec<u8>,
    canvas: Vec<u8>,
    /// The part of the input that the last image fills, as x1, y1, x2 and y2.
    pub window: [f64; 4],
    /// By how much the last image was turned, after all else.
    pub degrees: f64,
}

impl<'a> Transformer<'a> {
    pub fn new(pipeline: &'a ImagePipeline, rules: Rules) -> Self {
        let levels = |channel| {
            let (mean, std) = pipeline.statistics(channel);
            let is_raw = mean == 0.0 && std == 1.0 / 255.0;
            std::array::from_fn(|byte| if is_raw { byte as f32 } else { (byte as f32 / 255.0 - mean) / std })
        };
        let levels = (0..pipeline.channels.count()).map(levels).collect();
        Self {
            pipeline,
            rules,
            levels,
            decoder: Decoder::default(),
            resizer: Resizer::new(),
            decoded: vec![],
            resized: vec![],
            canvas: vec![],
            window: [0.0; 4],
            degrees: 0.0,
        }
    }

    /// Decodes no more of the file than the crop needs.
    pub fn write_file(&mut self, file: &[u8], rng: &mut Rng, out: &mut [f32]) -> Result<Placement, String> {
        let mut decoded = std::mem::take(&mut self.decoded);
        let placement = self.write_encoded(Encoded::open(file, self.rules)?, &mut decoded, rng, out);
        self.decoded = decoded;
        placement
    }

    fn write_encoded(
        &mut self,
        encoded: Encoded<'_>,
        decoded: &mut Vec<u8>,
        rng: &mut Rng,
        out: &mut [f32],
    ) -> Result<Placement, String> {
        match encoded {
            Encoded::Deep(image) => self.write_deep(&image, rng, out),
            Encoded::Decoded(image) => self.write_pixels(image.view(), rng, out),
            Encoded::Rows(mut jpeg) => {
                let (plan, placement) = self.plan(&Reduction::none(jpeg.height, jpeg.width), rng);
                let pixels = jpeg.read_rows(plan.rows.clone(), decoded)?;
                let rows = View { height: plan.rows.len(), width: jpeg.width, channels: jpeg.channels, pixels };
                self.write_rows(rows, &plan, placement, rng, out)
            }
            Encoded::Photo(photo) => {
                let (reduction, undrawn) = (self.reduction(&photo), rng.clone());
                let (plan, placement) = self.plan(&reduction, rng);
                let (height, width, channels) = (plan.rows.len(), reduction.reduced_size()[1], photo.channels());
                if decoded.len() < height * width * channels {
                    *decoded = vec![0; height * width * channels];
                }
                // What the filter does not reach stays as an earlier image left it.
                let [rows, columns] = plan.reach(self.pipeline.filter, width);
                let part = [plan.rows.start + rows.start..plan.rows.start + rows.end, columns];
                if photo
                    .read(&mut self.decoder, &reduction, part, &mut decoded[rows.start * width * channels..])
                    .is_none()
                {
                    *rng = undrawn;
                    return self.write_encoded(Encoded::declined(&photo)?, decoded, rng, out);
                }
                let pixels = &decoded[..height * width * channels];
                self.write_rows(View { height, width, channels, pixels }, &plan, placement, rng, out)
            }
        }
    }

    fn reduction(&self, photo: &Photo<'_>) -> Reduction {
        photo.reduced_by(Plan::reduction(self.pipeline, photo.size()))
    }

    /// A plan for the reduced image, and how the original maps to its result.
    fn plan(&self, reduction: &Reduction, rng: &mut Rng) -> (Plan, Placement) {
        let [height, width] = reduction.size;
        let plan = Plan::new(self.pipeline, height, width, rng);
        let placement = plan.placement(height, width);
        (reduction.apply(plan), placement)
    }

    /// What is worth keeping of a file for later epochs. Writing it gives the same bits as writing the file.
    pub fn prepare(&mut self, file: &[u8]) -> Result<Prepared, String> {
        let (image, reduction) = match Encoded::open(file, self.rules)? {
            Encoded::Deep(image) => return Ok(Prepared(Kept::Deep(image))),
            Encoded::Photo(photo) => {
                let reduction = self.reduction(&photo);
                match photo.read_whole(&mut self.decoder, &reduction) {
                    Some(image) => (image, reduction),
                    None => return Encoded::declined(&photo)?.into_image().map(|_| Prepared(Kept::File(file.into()))),
                }
            }
            other => {
                let image = other.into_image()?;
                let reduction = Reduction::none(image.height(), image.width());
                (image, reduction)
            }
        };
        let is_small = image.height() * image.width() <= self.pipeline.height * self.pipeline.width;
        if is_small || self.pipeline.augment.crops() {
            return Ok(Prepared(Kept::Whole(image, reduction)));
        }
        let (plan, placement) = self.plan(&reduction, &mut Rng::keyed(&[]));
        let resized = resize(&mut self.resizer, self.pipeline.filter, image.view(), &plan, &mut self.resized)?;
        let image = Image::new(resized.height, resized.width, resized.channels, resized.pixels.into());
        Ok(Prepared(Kept::Resized(image.ok_or("the image is empty")?, placement)))
    }

    pub fn write_prepared(&mut self, prepared: &Prepared, rng: &mut Rng, out: &mut [f32]) -> Result<Placement, String> {
        match &prepared.0 {
            Kept::Resized(image, placement) => {
                self.write_rows(image.view(), &Plan::unchanged(image.height(), image.width()), *placement, rng, out)
            }
            Kept::Whole(image, reduction) => self.write_reduced(image.view(), reduction, rng, out),
            Kept::Deep(image) => self.write_deep(image, rng, out),
            Kept::File(file) => self.write_file(file, rng, out),
        }
    }

    pub fn write_pixels(&mut self, image: View<'_>, rng: &mut Rng, out: &mut [f32]) -> Result<Placement, String> {
        self.write_reduced(image, &Reduction::none(image.height, image.width), rng, out)
    }

    fn write_reduced(
        &mut self,
        image: View<'_>,
        reduction: &Reduction,
        rng: &mut Rng,
        out: &mut [f32],
    ) -> Result<Placement, String> {
        let ((plan, placement), stride) = (self.plan(reduction, rng), image.width * image.channels);
        let pixels = &image.pixels[plan.rows.start * stride..plan.rows.end * stride];
        self.write_rows(View { height: plan.rows.len(), pixels, ..image }, &plan, placement, rng, out)
    }

    /// `placement` leads from the original image to the plan's result. What is returned leads on to `out`.
    fn write_rows(
        &mut self,
        rows: View<'_>,
        plan: &Plan,
        mut placement: Placement,
        rng: &mut Rng,
        out: &mut [f32],
    ) -> Result<Placement, String> {
        let ImagePipeline { height, width, ref augment, filter, channels, layout, .. } = *self.pipeline;
        let flip = augment.flip && rng.chance(0.5);
        let needs_luma = channels == Channels::Gray && rows.channels == 3;
        let is_padded = (plan.height, plan.width) != (height, width);
        let needs_canvas = is_padded || needs_luma || augment.shift > 0 || augment.changes_colour();
        self.window = [0.0, 0.0, width as f64, height as f64];
        // What is not cropped at random may be scored, or kept in the cache once it is resized.
        let may_fuse = self.rules == Rules::Current && augment.crops() && !needs_canvas;
        if may_fuse && (filter, layout) == (Filter::Bilinear, Layout::Nchw) && bilinear::takes(rows, plan) {
            bilinear::write(rows, plan, flip, self.colour_planes(out));
            return Ok(self.turn(placement, flip, rng, out));
        }
        let mut view = resize(&mut self.resizer, filter, rows, plan, &mut self.resized)?;
        if needs_canvas {
            self.window = lay_out(self.pipeline, (view, |fill| fill), plan, &mut placement, rng, &mut self.canvas);
            if augment.changes_colour() {
                augment.jitter(&mut self.canvas, view.channels, rng);
            }
            if needs_luma {
                self.canvas = self.canvas.as_chunks().0.iter().map(|&pixel| luma(pixel)).collect();
            }
            view = View { height, width, channels: if needs_luma { 1 } else { view.channels }, pixels: &self.canvas };
        }
        normalize(self.pipeline, &self.levels, view, flip, out);
        Ok(self.turn(placement, flip, rng, out))
    }

    /// Those of red, green and blue, in a sample of three planes.
    fn colour_planes<'b>(&self, sample: &'b mut [f32]) -> [Plane<'b>; 3] {
        let (first, rest) = sample.split_at_mut(sample.len() / 3);
        let (second, third) = rest.split_at_mut(first.len());
        let plane = |values, channel: usize| {
            let [black, .., white] = self.levels[channel];
            Plane { values, gain: (white - black) / 255.0, offset: black }
        };
        let [first, second, third] = [plane(first, 0), plane(second, 1), plane(third, 2)];
        if self.pipeline.channels == Channels::Bgr { [third, second, first] } else { [first, second, third] }
    }

    /// The same steps in floats, so that no level is lost.
    fn write_deep(&mut self, image: &DeepImage, rng: &mut Rng, out: &mut [f32]) -> Result<Placement, String> {
        let ImagePipeline { height, width, ref augment, filter, channels, layout, .. } = *self.pipeline;
        let (plan, stride) = (Plan::new(self.pipeline, image.height, image.width, rng), image.width * image.channels);
        let pixels = &image.levels[plan.rows.start * stride..plan.rows.end * stride];
        let (mut resized, mut canvas) = (Vec::new(), Vec::new());
        let view = resize(
            &mut self.resizer,
            filter,
            View { height: plan.rows.len(), pixels, ..image.view() },
            &plan,
            &mut resized,
        )?;
        let (flip, mut placement) = (augment.flip && rng.chance(0.5), plan.placement(image.height, image.width));
        let fill = |usual: u8| if self.rules == Rules::Current { deep_fill(view.pixels, usual) } else { usual.into() };
        self.window = lay_out(self.pipeline, (view, fill), &plan, &mut placement, rng, &mut canvas);
        if augment.changes_colour() {
            augment.jitter_deep(&mut canvas, image.channels, rng);
        }
        for channel in 0..channels.count() {
            let (mean, std) = self.pipeline.statistics(channel);
            let is_raw = mean == 0.0 && std == 1.0 / 255.0;
            let colour = if channels == Channels::Bgr { 2 - channel } else { channel }.min(image.channels - 1);
            for (at, pixel) in canvas.chunks_exact(image.channels).enumerate() {
                let level = if channels == Channels::Gray { deep_luma(pixel) } else { pixel[colour] };
                let at = if flip { at - at % width + (width - 1 - at % width) } else { at };
                let at = if layout == Layout::Nchw {
                    channel * height * width + at
                } else {
                    at * channels.count() + channel
                };
                out[at] = if is_raw { level } else { (level / 255.0 - mean) / std };
            }
        }
        Ok(self.turn(placement, flip, rng, out))
    }

    /// Makes the changes that follow normalisation, and adds those and a horizontal `flip` to the placement.
    fn turn(&mut self, mut placement: Placement, flip: bool, rng: &mut Rng, out: &mut [f32]) -> Placement {
        let (augment, planes) = (&self.pipeline.augment, Planes::of(self.pipeline));
        let flips = [flip, augment.flip_vertical && rng.chance(0.5)];
        if flips[1] {
            planes.flip_vertical(out);
        }
        if augment.rotate > 0.0 {
            self.degrees = rng.uniform(-augment.rotate, augment.rotate);
            planes.rotate(out, self.degrees);
        }
        for axis in (0..2).filter(|&axis| flips[axis]) {
            let side = [planes.width, planes.height][axis] as f64;
            (placement.scale[axis], placement.offset[axis]) = (-placement.scale[axis], side - placement.offset[axis]);
            (self.window[axis], self.window[axis + 2]) = (side - self.window[axis + 2], side - self.window[axis]);
        }
        placement
    }
}

/// The level that pads an image. Where that uses a narrow part of its type's range, the `usual` one would drown it out.
fn deep_fill(levels: &[f32], usual: u8) -> f32 {
    let (least, greatest) = levels.iter().fold((f32::MAX, f32::MIN), |(a, b), &level| (a.min(level), b.max(level)));
    let (usual, span) = (f32::from(usual), greatest - least);
    if (least - span..=greatest + span).contains(&usual) { usual } else { least }
}

/// Puts `view` on a canvas of the input's size, padded and shifted. Returns the part that it fills.
fn lay_out<T: Copy>(
    pipeline: &ImagePipeline,
    (view, fill): (View<'_, T>, impl FnOnce(u8) -> T),
    plan: &Plan,
    placement: &mut Placement,
    rng: &mut Rng,
    canvas: &mut Vec<T>,
) -> [f64; 4] {
    let (height, width, shift) = (pipeline.height, pipeline.width, pipeline.augment.shift);
    let corner = plan.corner.unwrap_or([(height - view.height) / 2, (width - view.width) / 2]);
    let [top, left] = corner.map(|at| (at + rng.below(2 * shift + 1)) as isize - shift as isize);
    placement.offset = [placement.offset[0] + left as f64, placement.offset[1] + top as f64];
    let is_grey = (view.height, view.width) != (height, width) && pipeline.scaled.is_none();
    canvas.clear();
    canvas.resize(height * width * view.channels, fill(if is_grey { LETTERBOX_GREY } else { 0 }));
    paste(view, canvas, width, top, left);
    let [right, bottom] = [left + view.width as isize, top + view.height as isize];
    [left.max(0), top.max(0), right.min(width as isize), bottom.min(height as isize)].map(|edge| edge as f64)
}

/// A decoded image, already resized if that is the same in every epoch and makes it smaller.
pub(crate) struct Prepared(Kept);

enum Kept {
    Whole(Image, Reduction),
    Resized(Image, Placement),
    Deep(DeepImage),
    /// A damaged photograph, for which the decoder depends on whether the crop meets the damage.
    File(Vec<u8>),
}

impl Prepared {
    pub fn bytes(&self) -> usize {
        match &self.0 {
            Kept::Whole(image, _) | Kept::Resized(image, _) => image.pixels().len(),
            Kept::Deep(image) => size_of_val(&image.levels[..]),
            Kept::File(file) => file.len(),
        }
    }
}

fn resize<'a, T: bytemuck::Pod>(
    resizer: &mut Resizer,
    filter: Filter,
    source: View<'a, T>,
    plan: &Plan,
    buffer: &'a mut Vec<T>,
) -> Result<View<'a, T>, String> {
    fn typed<P: PixelTrait>(
        resizer: &mut Resizer,
        options: &ResizeOptions,
        source: View<'_>,
        plan: &Plan,
        into: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error>> {
        let source = TypedImageRef::<P>::from_buffer(source.width as u32, source.height as u32, source.pixels)?;
        let mut into = TypedImage::<P>::from_buffer(plan.width as u32, plan.height as u32, into)?;
        Ok(resizer.resize_typed(&source, &mut into, options)?)
    }

    let Plan { crop: [left, top, crop_width, crop_height], height, width, .. } = *plan;
    if (source.height, source.width) == (height, width) && (crop_height, crop_width) == (height as f64, width as f64) {
        return Ok(source);
    }
    let filter = if filter == Filter::Bicubic { FilterType::CatmullRom } else { FilterType::Bilinear };
    let options =
        ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).crop(left, top, crop_width, crop_height);
    buffer.resize(height * width * source.channels, T::zeroed());
    let resize = match (size_of::<T>(), source.channels) {
        (1, 1) => typed::<U8>,
        (1, _) => typed::<U8x3>,
        (_, 1) => typed::<F32>,
        _ => typed::<F32x3>,
    };
    let pixels = bytemuck::cast_slice(source.pixels);
    let bytes = View { height: source.height, width: source.width, channels: source.channels, pixels };
    resize(resizer, &options, bytes, plan, bytemuck::cast_slice_mut(buffer))
        .map_err(|error| format!("it cannot be resized: {error}"))?;
    Ok(View { height, width, channels: source.channels, pixels: buffer })
}

/// Copies `view` onto a canvas with its corner at `top`, `left`, leaving out what falls outside.
fn paste<T: Copy>(view: View<'_, T>, canvas: &mut [T], width: usize, top: isize, left: isize) {
    let channels = view.channels;
    let (skipped, start) = ((-left).max(0) as usize, left.max(0) as usize);
    let len = view.width.saturating_sub(skipped).min(width.saturating_sub(start)) * channels;
    if len == 0 {
        return;
    }
    let sources = view.pixels.chunks_exact(view.width * channels).skip((-top).max(0) as usize);
    for (source, row) in sources.zip(canvas.chunks_exact_mut(width * channels).skip(top.max(0) as usize)) {
        row[start * channels..][..len].copy_from_slice(&source[skipped * channels..][..len]);
    }
}

fn normalize(pipeline: &ImagePipeline, levels: &[[f32; 256]], view: View<'_>, flip: bool, out: &mut [f32]) {
    let level = |channel: usize, byte: u8| levels[channel][usize::from(byte)];
    if pipeline.layout == Layout::Nhwc && levels.len() == 3 {
        let out = out.as_chunks_mut::<3>().0;
        let [first, last] = if pipeline.channels == Channels::Bgr { [2, 0] } else { [0, 2] };
        return match view.channels {
            1 => map_rows(view, flip, out, |&[gray]| [level(0, gray), level(1, gray), level(2, gray)]),
            _ => {
                map_rows(view, flip, out, |rgb: &[u8; 3]| [level(0, rgb[first]), level(1, rgb[1]), level(2, rgb[last])])
            }
        };
    }
    for (channel, (plane, levels)) in out.chunks_exact_mut(view.height * view.width).zip(levels).enumerate() {
        let colour = if pipeline.channels == Channels::Bgr { 2 - channel } else { channel };
        match view.channels {
            1 => map_rows(view, flip, plane, |&[gray]| levels[usize::from(gray)]),
            _ => map_rows(view, flip, plane, |rgb: &[u8; 3]| levels[usize::from(rgb[colour.min(2)])]),
        }
    }
}

fn map_rows<const N: usize, T>(view: View<'_>, flip: bool, out: &mut [T], convert: impl Fn(&[u8; N]) -> T) {
    for (source, row) in view.pixels.as_chunks::<N>().0.chunks_exact(view.width).zip(out.chunks_exact_mut(view.width)) {
        if flip {
            row.iter_mut().zip(source.iter().rev()).for_each(|(value, pixel)| *value = convert(pixel));
        } else {
            row.iter_mut().zip(source).for_each(|(value, pixel)| *value = convert(pixel));
        }
    }
}
