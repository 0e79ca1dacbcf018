//! A mask's file as the values that it stores, with nothing scaled or blended.

use std::collections::HashMap;
use std::io::Cursor;

use ::tiff::tags::{SampleFormat, Tag};
use image::ImageFormat;

use super::Code;
use crate::images::{
    DeepImage, Encoded, Rules, STEP_OF_16_BITS, check_size, damaged, decode_upright, png_orientation, tiff,
};

type Palette = Vec<[u8; 3]>;

/// An upright mask.
pub(crate) struct MaskImage {
    pub height: usize,
    pub width: usize,
    /// Row by row. With a palette, these are places in it.
    pub values: Vec<Code>,
    pub palette: Vec<[u8; 3]>,
    /// The places in the palette that only their transparency tells from black or from another place.
    clear: Vec<Code>,
    /// Whether its format blurs edges.
    pub is_lossy: bool,
}

impl MaskImage {
    pub fn decode(file: &[u8]) -> Result<Self, String> {
        let format = image::guess_format(file).ok();
        let (mut mask, palette) = match format {
            Some(ImageFormat::Png) => match indexed_png(file)? {
                Some(mask) => return Ok(mask),
                None => (Self::with_alpha(file)?, None),
            },
            Some(ImageFormat::Jpeg) => {
                let image = Encoded::open(file, Rules::Current)?.into_image()?;
                (Self::of_bytes(image.height(), image.width(), image.channels(), image.pixels()), None)
            }
            Some(ImageFormat::Tiff) => Self::of_tiff(file)?,
            Some(ImageFormat::Gif) => (Self::with_alpha(file)?, gif_palette(file)),
            Some(ImageFormat::Bmp) => (Self::with_alpha(file)?, bmp_palette(file)),
            _ => (Self::with_alpha(file)?, None),
        };
        mask.is_lossy = format == Some(ImageFormat::Jpeg) || (format == Some(ImageFormat::WebP) && is_lossy_webp(file));
        // These formats store gray levels in a palette too.
        if let Some(palette) =
            palette.filter(|palette| palette.iter().any(|&colour| Code::of(colour).level().is_none()))
        {
            mask.index(palette);
        }
        Ok(mask)
    }

    /// The level or the colour that one of its values shows.
    pub fn shown(&self, value: Code) -> Code {
        if self.clear.contains(&value) {
            return Code::CLEAR;
        }
        value.level().and_then(|index| self.palette.get(usize::from(index))).map_or(value, |&colour| Code::of(colour))
    }

    fn new(height: usize, width: usize, values: Vec<Code>) -> Self {
        Self { height, width, values, palette: Vec::new(), clear: Vec::new(), is_lossy: false }
    }

    fn of_bytes(height: usize, width: usize, channels: usize, pixels: &[u8]) -> Self {
        let values = match channels {
            1 => pixels.iter().map(|&level| Code::gray(level.into())).collect(),
            _ => pixels.as_chunks().0.iter().map(|&colour| Code::of(colour)).collect(),
        };
        Self::new(height, width, values)
    }

    /// What is transparent is clear. If transparency is all that the file holds, each value is an opacity.
    fn with_alpha(file: &[u8]) -> Result<Self, String> {
        let image = decode_upright(file)?;
        let (height, width, colour) = (image.height() as usize, image.width() as usize, image.color());
        if let Some(deep) = image.as_luma16() {
            return Ok(Self::new(height, width, deep.iter().map(|&level| Code::gray(level)).collect()));
        } else if !colour.has_alpha() {
            let pixels = if colour.has_color() { image.into_rgb8().into_raw() } else { image.into_luma8().into_raw() };
            return Ok(Self::of_bytes(height, width, if colour.has_color() { 3 } else { 1 }, &pixels));
        }
        let image = image.into_rgba8();
        let pixels = image.as_chunks::<4>().0;
        let is_stencil = pixels.iter().all(|pixel| pixel[..3] == [0; 3]) && pixels.iter().any(|pixel| pixel[3] == 0);
        let value = |&[red, green, blue, alpha]: &[u8; 4]| match alpha {
            _ if is_stencil => Code::of_alpha(alpha),
            0 => Code::CLEAR,
            _ => Code::of([red, green, blue]),
        };
        Ok(Self::new(height, width, pixels.iter().map(value).collect()))
    }

    fn of_tiff(file: &[u8]) -> Result<(Self, Option<Palette>), String> {
        let (image, is_shallow) = tiff::decode(file)?;
        let mut tags = ::tiff::decoder::Decoder::new(Cursor::new(file)).ok();
        let mut tag = |tag| tags.as_mut().and_then(|tags| tags.get_tag_u16_vec(tag).ok()).unwrap_or_default();
        let (map, is_float) = (tag(Tag::ColorMap), tag(Tag::SampleFormat).contains(&SampleFormat::IEEEFP.to_u16()));
        if !tag(Tag::ExtraSamples).is_empty()
            && let Ok(mask) = Self::with_alpha(file)
        {
            return Ok((mask, None));
        }
        let count = map.len() / 3;
        let palette = (0..count).map(|index| [0, 1, 2].map(|band| (map[band * count + index] >> 8) as u8));
        let palette = (1..=256).contains(&count).then(|| palette.collect());
        if is_shallow || image.channels == 3 {
            let image = image.rounded().ok_or("the image is empty")?;
            return Ok((Self::of_bytes(image.height(), image.width(), image.channels(), image.pixels()), palette));
        }
        let step = if is_float { 1.0 / 255.0 } else { STEP_OF_16_BITS };
        let value = |level: &f32| Code::gray(if *level < 0.0 { u16::MAX } else { (level * step).round() as u16 });
        Ok((Self::new(image.height, image.width, image.levels.iter().map(value).collect()), None))
    }

    /// Turns colours back into their places in the file's palette.
    fn index(&mut self, palette: Vec<[u8; 3]>) {
        let places = palette.iter().enumerate().rev().map(|(at, &colour)| (Code::of(colour), Code::gray(at as u16)));
        let (places, mut values) = (HashMap::<_, _>::from_iter(places), Vec::with_capacity(self.values.len()));
        for run in self.values.chunk_by(Code::eq) {
            let Some(&place) = places.get(&run[0]) else { return };
            values.resize(values.len() + run.len(), place);
        }
        (self.values, self.palette) = (values, palette);
    }
}

fn indexed_png(file: &[u8]) -> Result<Option<MaskImage>, String> {
    const COLOUR_TYPE_AT: usize = 25;
    if file.get(COLOUR_TYPE_AT) != Some(&(png::ColorType::Indexed as u8)) {
        return Ok(None);
    }
    let mut reader = png::Decoder::new(Cursor::new(file)).read_info().map_err(damaged)?;
    let (height, width) = (reader.info().height as usize, reader.info().width as usize);
    check_size(height as u64, width as u64)?;
    let palette: Palette = reader.info().palette.as_deref().unwrap_or_default().as_chunks().0.to_vec();
    let alphas = reader.info().trns.as_deref().unwrap_or_default();
    let is_clear = |at: &usize| alphas.get(*at) == Some(&0);
    let has_twin = |at: usize| (0..palette.len()).any(|other| !is_clear(&other) && palette[other] == palette[at]);
    let clear = (0..palette.len()).filter(is_clear).filter(|&at| palette[at] == [0; 3] || has_twin(at));
    let clear = clear.map(|at| Code::gray(at as u16)).collect();
    let mut rows = vec![0; reader.output_buffer_size().ok_or("the image is too large")?];
    let frame = reader.next_frame(&mut rows).map_err(damaged)?;
    if (frame.height as usize, frame.width as usize) != (height, width) {
        return Err(damaged("its first frame does not fill it"));
    }
    let (bits, mut levels) = (frame.bit_depth as usize, Vec::with_capacity(height * width));
    for row in rows.chunks(frame.line_size).take(height) {
        let index = |x: usize| u16::from(row[x * bits / 8]) >> (8 - bits - x * bits % 8) & ((1 << bits) - 1);
        levels.extend((0..width).map(|x| f32::from(index(x))));
    }
    let image = DeepImage { height, width, channels: 1, levels }.upright(png_orientation(file));
    let values = image.levels.iter().map(|&index| Code::gray(index as u16)).collect();
    Ok(Some(MaskImage { palette, clear, ..MaskImage::new(image.height, image.width, values) }))
}

/// The global colour table.
fn gif_palette(file: &[u8]) -> Option<Vec<[u8; 3]>> {
    let flags = *file.get(10).filter(|&&flags| flags & 0x80 != 0)?;
    Some(file.get(13..13 + (6 << (flags & 7)))?.as_chunks().0.to_vec())
}

/// The table after a Windows header, in which blue comes first.
fn bmp_palette(file: &[u8]) -> Option<Vec<[u8; 3]>> {
    let number = |at: usize| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
    let (pixels_at, header, bits) = (number(10)?, number(14)?, *file.get(28)?);
    let table = file.get(header.checked_add(14)?..pixels_at).filter(|_| header >= 40 && bits <= 8)?;
    Some(table.as_chunks().0.iter().take(1 << bits).map(|&[blue, green, red, _]| [red, green, blue]).collect())
}

fn is_lossy_webp(file: &[u8]) -> bool {
    let mut rest = file.get(12..).unwrap_or_default();
    while let Some((header, body)) = rest.split_first_chunk::<8>() {
        if header.starts_with(b"VP8 ") {
            return true;
        }
        let len = u32::from_le_bytes([header[4], header[5], header[6], header[7]]) as usize;
        rest = body.get(len.saturating_add(len % 2)..).unwrap_or_default();
    }
    false
}
