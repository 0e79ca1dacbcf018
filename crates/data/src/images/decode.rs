//! Image files to upright gray or RGB pixels. The format is told by the content, never by the name.

use std::io::Cursor;
use std::ops::Range;
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageEncoder, ImageReader};
use onnxfit_jpeg::Decoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

use super::deep::DeepImage;
use super::photo::Photo;
use super::{View, orientation, tiff};
use crate::limits::{MAX_IMAGE_SIDE, MAX_PIXELS, check_sample_bytes};
use crate::source::Blob;
use crate::{Error, Result};

const PNG_MAGIC: &[u8] = b"\x89PNG";
const JPEG_MAGIC: [u8; 3] = [0xff, 0xd8, 0xff];

/// Some of these cannot be decoded. They count as images so that they are reported, not passed over.
pub(crate) const IMAGE_EXTENSIONS: [&str; 19] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm", "pnm", "heic", "heif",
    "avif", "mpo", "jp2", "jxl",
];

/// Whether the first edition passed such a file over.
pub(crate) fn is_later_image_name(name: &str) -> bool {
    name.rsplit('.')
        .next()
        .is_some_and(|own| IMAGE_EXTENSIONS[16..].iter().any(|later| own.eq_ignore_ascii_case(later)))
}

/// How files are decoded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rules {
    /// Levels are cut to 8 bits, fewer TIFF files are read, and fewer ways to state a rotation.
    FirstEdition,
    /// The general decoder reads every JPEG file, at full scale, and the general resizer makes every crop.
    SecondEdition,
    Current,
}

/// Whether a file's name ends as an image's does.
pub fn is_image_name(name: &str) -> bool {
    IMAGE_EXTENSIONS.iter().any(|known| name.rsplit('.').next().is_some_and(|own| own.eq_ignore_ascii_case(known)))
}

pub(crate) fn is_image(head: &[u8]) -> bool {
    image::guess_format(head).is_ok()
}

/// Gray or RGB pixels of 8 bits, row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    height: usize,
    width: usize,
    channels: usize,
    pixels: Vec<u8>,
}

impl Image {
    /// `None` unless there are 1 or 3 channels, and the pixels fill a size that is not empty.
    pub fn new(height: usize, width: usize, channels: usize, pixels: Vec<u8>) -> Option<Self> {
        let fits = onnxfit_tensor::shape::checked_count(&[height, width, channels]) == Some(pixels.len());
        (fits && !pixels.is_empty() && matches!(channels, 1 | 3)).then_some(Self { height, width, channels, pixels })
    }

    /// Reads an image's file. It is turned as its EXIF data says, and transparent parts become white.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display();
        let len = path.as_ref().metadata().map_err(|error| Error::io(&name, error))?.len();
        check_sample_bytes(len).map_err(|cause| Error::input(&name, cause))?;
        Self::decode(&std::fs::read(&path).map_err(|error| Error::io(&name, error))?, &name.to_string())
    }

    /// Decodes the contents of an image's file. `name` stands for it in errors.
    pub fn decode(file: &[u8], name: &str) -> Result<Self> {
        Encoded::open(file, Rules::Current).and_then(Encoded::into_image).map_err(|cause| Error::input(name, cause))
    }

    /// The image as a PNG file.
    pub fn to_png(&self) -> Vec<u8> {
        let colour = if self.channels == 1 { image::ExtendedColorType::L8 } else { image::ExtendedColorType::Rgb8 };
        let mut file = Vec::new();
        image::codecs::png::PngEncoder::new(&mut file)
            .write_image(&self.pixels, self.width as u32, self.height as u32, colour)
            .expect("an image is not empty, and writing to memory cannot fail");
        file
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.width
    }

    /// 1 for gray, 3 for RGB.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// The values, with channels running fastest.
    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    pub(crate) fn view(&self) -> View<'_> {
        View { height: self.height, width: self.width, channels: self.channels, pixels: &self.pixels }
    }

    fn from_image(mut image: DynamicImage, orientation: Orientation) -> Result<Self, String> {
        image.apply_orientation(orientation);
        let (height, width, colour) = (image.height() as usize, image.width() as usize, image.color());
        let channels = if colour.has_color() { 3 } else { 1 };
        let mut pixels = match (channels, colour.has_alpha()) {
            (1, false) => image.into_luma8().into_raw(),
            (1, true) => image.into_luma_alpha8().into_raw(),
            (_, false) => image.into_rgb8().into_raw(),
            (_, true) => image.into_rgba8().into_raw(),
        };
        if colour.has_alpha() {
            let on_white = |value: u8, alpha: u8| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8;
            let flat = pixels.chunks_exact(channels + 1);
            pixels = flat.flat_map(|pixel| pixel[..channels].iter().map(|&v| on_white(v, pixel[channels]))).collect();
        }
        Self::new(height, width, channels, pixels).ok_or_else(|| "the image is empty".into())
    }
}

pub(crate) fn damaged(error: impl std::fmt::Display) -> String {
    format!("the image cannot be decoded: {}", error.to_string().trim())
}

pub(crate) fn check_size(height: u64, width: u64) -> Result<(), String> {
    match height * width {
        0 => Err("the image is empty".into()),
        1..=MAX_PIXELS if height.max(width) > MAX_IMAGE_SIDE => {
            Err(format!("the image's {width}x{height} pixels are over the limit of {MAX_IMAGE_SIDE} a side"))
        }
        1..=MAX_PIXELS => Ok(()),
        _ => Err(format!("the image's {width}x{height} pixels are over the limit of {MAX_PIXELS}")),
    }
}

/// An image's file that has been opened.
pub(crate) enum Encoded<'a> {
    Photo(Photo<'a>),
    /// Any other upright JPEG, of which a crop needs only some rows.
    Rows(Box<Jpeg<'a>>),
    Decoded(Image),
    Deep(DeepImage),
}

impl<'a> Encoded<'a> {
    pub fn open(file: &'a [u8], rules: Rules) -> Result<Self, String> {
        if !file.starts_with(&JPEG_MAGIC) {
            return decode_other(file, rules);
        }
        let jpeg = Box::new(Jpeg::open(file)?);
        let orientation = jpeg.orientation(rules);
        if rules == Rules::Current
            && let Some(photo) = Photo::open(file, [jpeg.height, jpeg.width, jpeg.channels], orientation)
        {
            return Ok(Self::Photo(photo));
        }
        if orientation == Orientation::NoTransforms {
            return Ok(Self::Rows(jpeg));
        }
        let Image { height, width, channels, pixels } = Self::Rows(jpeg).into_image()?;
        let image = match channels {
            1 => image::GrayImage::from_raw(width as u32, height as u32, pixels).map(DynamicImage::from),
            _ => image::RgbImage::from_raw(width as u32, height as u32, pixels).map(DynamicImage::from),
        };
        Image::from_image(image.ok_or("the image is too large")?, orientation).map(Self::Decoded)
    }

    /// Hands a photograph whose scan was declined to the general decoder, which says what is wrong with it, if much is.
    pub fn declined(photo: &Photo<'a>) -> Result<Self, String> {
        Self::open(photo.file, Rules::SecondEdition)
    }

    pub fn into_image(self) -> Result<Image, String> {
        match self {
            Self::Photo(photo) => match photo.read_whole(&mut Decoder::default(), &photo.reduced_by(1)) {
                Some(image) => Ok(image),
                None => Self::declined(&photo)?.into_image(),
            },
            Self::Decoded(decoded) => Ok(decoded),
            Self::Deep(deep) => deep.rounded().ok_or_else(|| "the image is empty".into()),
            Self::Rows(mut jpeg) => {
                let mut pixels = Vec::new();
                jpeg.read_rows(0..jpeg.height, &mut pixels)?;
                Ok(Image { height: jpeg.height, width: jpeg.width, channels: jpeg.channels, pixels })
            }
        }
    }
}

/// The height and the width of an image once it is upright, from its header where that is enough.
pub(crate) fn upright_size(file: &Blob, rules: Rules) -> Result<(usize, usize)> {
    const HEADER_BYTES: u64 = 32 << 10;
    let size = |bytes: &[u8]| {
        let (height, width, orientation) = if bytes.starts_with(&JPEG_MAGIC) {
            Jpeg::open(bytes).map(|jpeg| (jpeg.height, jpeg.width, jpeg.orientation(rules)))?
        } else {
            match open_other(bytes, rules) {
                Ok((decoder, turn)) => (decoder.dimensions().1 as usize, decoder.dimensions().0 as usize, turn),
                Err(_) if is_own_tiff(bytes, rules) => {
                    return tiff::decode(bytes).map(|(image, _)| (image.height, image.width));
                }
                Err(cause) => return Err(cause),
            }
        };
        let [is_turned, ..] = orientation::steps(orientation);
        Ok::<_, String>(if is_turned { (width, height) } else { (height, width) })
    };
    check_sample_bytes(file.len()).map_err(|cause| file.error(cause))?;
    // Other formats may keep their EXIF data at the end.
    let head = file.head(HEADER_BYTES)?;
    let tail = || file.read(file.len() - head.len() as u64, head.len() as u64);
    let is_enough = head.starts_with(&JPEG_MAGIC) || (head.starts_with(PNG_MAGIC) && !orientation::may_be_in(&tail()?));
    match is_enough.then(|| size(&head)) {
        Some(Ok(size)) => Ok(size),
        _ => size(&file.read(0, file.len())?).map_err(|cause| file.error(cause)),
    }
}

fn is_own_tiff(file: &[u8], rules: Rules) -> bool {
    rules != Rules::FirstEdition && image::guess_format(file).is_ok_and(|format| format == image::ImageFormat::Tiff)
}

fn decode_other(file: &[u8], rules: Rules) -> Result<Encoded<'static>, String> {
    let (decoder, orientation) = match open_other(file, rules) {
        Err(_) if is_own_tiff(file, rules) => {
            let (image, is_shallow) = tiff::decode(file)?;
            let image = Encoded::Deep(image);
            return if is_shallow { image.into_image().map(Encoded::Decoded) } else { Ok(image) };
        }
        opened => opened?,
    };
    let image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    match (rules != Rules::FirstEdition).then(|| DeepImage::of(&image)).flatten() {
        Some(deep) => Ok(Encoded::Deep(deep.upright(orientation))),
        None => Image::from_image(image, orientation).map(Encoded::Decoded),
    }
}

/// Any file but a JPEG, with the levels and the transparency that it stores.
pub(crate) fn decode_upright(file: &[u8]) -> Result<DynamicImage, String> {
    let (decoder, orientation) = open_other(file, Rules::Current)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    Ok(image)
}

pub(crate) fn png_orientation(file: &[u8]) -> Orientation {
    orientation::of_png(file).unwrap_or(Orientation::NoTransforms)
}

fn open_other(file: &[u8], rules: Rules) -> Result<(impl ImageDecoder, Orientation), String> {
    let mut reader = ImageReader::new(Cursor::new(file)).with_guessed_format().map_err(damaged)?;
    if !reader.format().is_some_and(|format| format.reading_enabled()) {
        let what = if file.is_empty() {
            "the file is empty"
        } else {
            "it is not a JPEG, PNG, WebP, BMP, TIFF, GIF or PNM image"
        };
        return Err(what.into());
    }
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(MAX_PIXELS * 8);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    check_size(height.into(), width.into())?;
    let exif = decoder.exif_metadata().ok().flatten();
    let marked = match rules {
        Rules::FirstEdition => exif.and_then(|exif| Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0")?)),
        _ if file.starts_with(PNG_MAGIC) => orientation::of_png(file),
        _ => orientation::of_metadata(exif.as_deref().or(Some(file)), decoder.xmp_metadata().ok().flatten().as_deref()),
    };
    let orientation = marked.or_else(|| decoder.orientation().ok()).unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

pub(crate) struct Jpeg<'a> {
    decoder: JpegDecoder<ZCursor<&'a [u8]>>,
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    /// Whether the file ends as a whole one does. If not, every row is decoded, so that whether it is a bad sample
    /// does not depend on the crop.
    seems_whole: bool,
}

impl<'a> Jpeg<'a> {
    fn open(file: &'a [u8]) -> Result<Self, String> {
        let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
        decoder.decode_headers().map_err(damaged)?;
        let (width, height) = decoder.output_dimensions().unwrap_or_default();
        check_size(height as u64, width as u64)?;
        let is_gray = decoder.input_colorspace() == Some(ColorSpace::Luma);
        decoder.set_options(options.jpeg_set_out_colorspace(if is_gray { ColorSpace::Luma } else { ColorSpace::RGB }));
        let seems_whole = file.ends_with(&[0xff, 0xd9]);
        Ok(Self { decoder, height, width, channels: if is_gray { 1 } else { 3 }, seems_whole })
    }

    fn orientation(&self, rules: Rules) -> Orientation {
        let exif = self.decoder.exif().map(|exif| &exif[..]);
        let found = match rules {
            Rules::FirstEdition => exif.and_then(Orientation::from_exif_chunk),
            _ => orientation::of_metadata(exif, self.decoder.xmp().map(|xmp| &xmp[..])),
        };
        found.unwrap_or(Orientation::NoTransforms)
    }

    /// Decodes down to the last of `rows`, and returns them from within `buffer`.
    pub fn read_rows<'b>(&mut self, rows: Range<usize>, buffer: &'b mut Vec<u8>) -> Result<&'b [u8], String> {
        let stride = self.width * self.channels;
        let last = if self.seems_whole { rows.end } else { self.height };
        if buffer.len() < last * stride {
            *buffer = vec![0; last * stride];
        }
        let mut session = self.decoder.scanline_output();
        let mut done = 0;
        while done < last {
            match session.read_scanlines(&mut buffer[done * stride..last * stride], stride).map_err(damaged)? {
                ScanlineReadStatus::RowsProcessed { rows } if rows > 0 => done += rows,
                _ => return Err("the image is cut short".into()),
            }
        }
        Ok(&buffer[rows.start * stride..rows.end * stride])
    }
}
