//! The TIFF files that the `image` crate refuses: YCbCr, palettes, gray with alpha, and unusual depths.

use std::borrow::Cow;
use std::io::Cursor;

use ::tiff::ColorType;
use ::tiff::decoder::{Decoder, Limits};
use ::tiff::tags::{SampleFormat, Tag};
use bytemuck::pod_read_unaligned as read;

use super::decode::{check_size, damaged};
use super::deep::{DeepImage, STEP_OF_16_BITS};
use super::orientation::{find_tag, of_metadata};
use crate::limits::MAX_PIXELS;

const MAX_STORED_BYTES: u64 = MAX_PIXELS * 8;
const BLACK_IS_ZERO: u8 = 1;
const PALETTE: u32 = 3;
const PREMULTIPLIED: u16 = 1;

/// The upright image, and whether bytes can hold its levels.
pub(crate) fn decode(file: &[u8]) -> Result<(DeepImage, bool), String> {
    // The library reads no palettes, but it reads their indices as gray.
    let (mut patched, photometric) = (Cow::Borrowed(file), Tag::PhotometricInterpretation.to_u16());
    let palette = find_tag(file, photometric).filter(|tag| tag.value == PALETTE);
    palette.iter().for_each(|tag| patched.to_mut()[tag.at] = BLACK_IS_ZERO);

    let mut limits = Limits::default();
    limits.decoding_buffer_size = MAX_STORED_BYTES as usize;
    let mut decoder = Decoder::new(Cursor::new(&*patched)).map_err(damaged)?.with_limits(limits);
    let (width, height) = decoder.dimensions().map_err(damaged)?;
    check_size(height.into(), width.into())?;
    let (height, width, colour) = (height as usize, width as usize, decoder.colortype().map_err(damaged)?);
    let (bits, samples) = (usize::from(colour.bit_depth()), usize::from(colour.num_samples()));
    match colour {
        ColorType::Multiband { num_samples: 2 | 3, .. } | ColorType::Gray(_) | ColorType::YCbCr(8) => {}
        ColorType::RGB(_) | ColorType::RGBA(_) | ColorType::GrayA(_) => {}
        ColorType::Multiband { .. } => return Err(format!("it has {samples} bands; save it as gray or RGB")),
        _ => return Err(format!("its colours are {colour:?}; save it as gray or RGB")),
    }
    let layout = decoder.image_buffer_layout().map_err(damaged)?;
    if layout.complete_len as u64 > MAX_STORED_BYTES {
        return Err(format!("its pixels are over the limit of {MAX_STORED_BYTES} bytes"));
    }
    let mut stored = vec![0; layout.complete_len];
    decoder.read_image_bytes(&mut stored).map_err(damaged)?;

    let sample = sample_reader(layout.sample_format, bits)?;
    let (planes, row_bytes) = (layout.planes.max(1), layout.row_stride.map_or(1, usize::from));
    let (in_plane, plane_bytes) = (if planes > 1 { 1 } else { samples }, layout.plane_stride.map_or(0, usize::from));
    if row_bytes * 8 < width * in_plane * bits
        || stored.len() < (samples / in_plane - 1) * plane_bytes + height * row_bytes
    {
        return Err(damaged("its samples do not fill it"));
    }
    let mut levels = Vec::with_capacity(height * width * samples);
    for (row, column) in (0..height).flat_map(|row| (0..width).map(move |column| (row, column))) {
        levels.extend((0..samples).map(|band| {
            let row = &stored[band / in_plane * plane_bytes + row * row_bytes..];
            sample(row, column * in_plane + band % in_plane, bits)
        }));
    }

    if palette.is_some() {
        let map = decoder.get_tag_u16_vec(Tag::ColorMap).map_err(damaged)?;
        if bits > 16 || samples > 2 || map.len() != 3 << bits {
            return Err(damaged("its palette does not fit its pixels"));
        }
        let colour = |pixel: &[f32]| {
            let index = (pixel[0] as usize).min((1 << bits) - 1);
            let rgb = [0, 1, 2].map(|band| f32::from(map[(band << bits) + index] >> 8));
            rgb.into_iter().chain(pixel.get(1).copied())
        };
        levels = levels.chunks_exact(samples).flat_map(colour).collect();
    } else {
        let white = match layout.sample_format {
            SampleFormat::IEEEFP => 1.0,
            // Wider integers hardly ever use more than 16 of their bits.
            _ if bits >= 16 => 255.0 * STEP_OF_16_BITS,
            _ => ((1 << bits) - 1) as f32,
        };
        levels.iter_mut().for_each(|level| *level = (f64::from(*level) * 255.0 / f64::from(white)) as f32);
    }
    let samples = levels.len() / (height * width);
    if colour == ColorType::YCbCr(8) {
        for pixel in levels.as_chunks_mut::<3>().0 {
            let (luma, blue, red) = (pixel[0], pixel[1] - 128.0, pixel[2] - 128.0);
            *pixel = [luma + 1.402 * red, luma - 0.344_136 * blue - 0.714_136 * red, luma + 1.772 * blue];
        }
    }
    let extra = decoder.get_tag_u16_vec(Tag::ExtraSamples).unwrap_or_default();
    if samples.is_multiple_of(2) && extra.first() == Some(&PREMULTIPLIED) {
        for (alpha, colours) in levels.chunks_exact_mut(samples).filter_map(<[f32]>::split_last_mut) {
            colours.iter_mut().for_each(|level| *level *= 255.0 / *alpha);
        }
    } else if samples == 2 && extra.first().is_none_or(|&kind| kind == 0) {
        return Err("it has 2 bands; save it as gray or RGB".into());
    }
    let image = DeepImage::new(height, width, samples, levels);
    let orientation = of_metadata(Some(file), None).unwrap_or(image::metadata::Orientation::NoTransforms);
    Ok((image.upright(orientation), bits <= 8))
}

/// Gives the sample at an index of a row, in which each has so many bits.
type SampleReader = fn(&[u8], usize, usize) -> f32;

fn sample_reader(format: SampleFormat, bits: usize) -> Result<SampleReader, String> {
    fn at<T: bytemuck::Pod>(row: &[u8], index: usize) -> T {
        read(&row[index * size_of::<T>()..][..size_of::<T>()])
    }
    Ok(match (format, bits) {
        (SampleFormat::Uint, 8) => |row, index, _| row[index].into(),
        (SampleFormat::Uint, 16) => |row, index, _| at::<u16>(row, index).into(),
        (SampleFormat::Uint, 32) => |row, index, _| at::<u32>(row, index) as f32,
        (SampleFormat::Uint, 1..16) => |row, index, bits| {
            let push = |sum: u16, bit: usize| sum << 1 | u16::from(row[bit / 8] >> (7 - bit % 8) & 1);
            (index * bits..(index + 1) * bits).fold(0, push).into()
        },
        (SampleFormat::Int, 8) => |row, index, _| at::<i8>(row, index).into(),
        (SampleFormat::Int, 16) => |row, index, _| at::<i16>(row, index).into(),
        (SampleFormat::Int, 32) => |row, index, _| at::<i32>(row, index) as f32,
        (SampleFormat::IEEEFP, 16) => |row, index, _| at::<onnxfit_tensor::f16>(row, index).into(),
        (SampleFormat::IEEEFP, 32) => |row, index, _| at::<f32>(row, index),
        (SampleFormat::IEEEFP, 64) => |row, index, _| at::<f64>(row, index) as f32,
        _ => return Err(format!("its samples of {bits} bits, of the kind {format:?}, are not read")),
    })
}
