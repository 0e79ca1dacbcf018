//! CVAT for images 1.1: one XML file, in which each `<image>` holds its shapes.

use std::collections::HashMap;

use onnxfit_coco::{Segmentation, Size};
use quick_xml::XmlVersion;
use quick_xml::events::{BytesStart, Event};

use super::Reading;
use super::sheet::{Shape, Sheet, size_of};
use crate::dataset::discover::{split_of, split_of_word};
use crate::dataset::files::{Files, path_of, places};
use crate::format::parse_number;
use crate::limits::{MAX_DEPTH, MAX_EXPORT_BYTES, MAX_MASK_PIXELS, MAX_PIXELS};
use crate::source::{Blob, Entry};
use crate::{Form, Origin, Result};

pub(super) fn claims(file: &Blob) -> bool {
    Files::mentions(file, &["<annotations>"]) && Files::mentions(file, &["<image ", "<track ", "<meta>"])
}

pub(super) fn read(reading: &mut Reading<'_>, entry: &Entry) -> Result<Vec<Sheet>> {
    let (file, text) = (&entry.blob, reading.files.text_within(&entry.blob, MAX_EXPORT_BYTES)?);
    let folders = super::coco::image_folders(reading, path_of(file))?;
    let mut reader = quick_xml::Reader::from_str(&text);
    reader.config_mut().expand_empty_elements = true;
    let error_at = |offset: u64, cause: &dyn std::fmt::Display| {
        let line = 1 + text.bytes().take(offset as usize).filter(|&byte| byte == b'\n').count();
        Origin::file(file.name()).at(format_args!("line {line}")).error(cause)
    };
    let (mut sheets, mut depth, mut is_in_image, mut pixels_left) = (Vec::<Sheet>::new(), 0, false, MAX_MASK_PIXELS);
    loop {
        let event = reader.read_event().map_err(|error| error_at(reader.error_position(), &error))?;
        let fail = |cause: &str| error_at(reader.buffer_position(), &cause);
        let tag = match event {
            Event::Start(_) if depth == MAX_DEPTH => {
                return Err(fail(&format!("it is nested more than {MAX_DEPTH} deep")));
            }
            Event::Start(tag) => tag,
            Event::End(_) => {
                depth -= 1;
                is_in_image &= depth > 1;
                continue;
            }
            Event::Eof if depth > 0 => return Err(fail("the file is cut short")),
            Event::Eof => return Ok(sheets),
            _ => continue,
        };
        depth += 1;
        let attributes = || Attributes::of(&tag).map_err(|cause| fail(&cause));
        match (depth, tag.local_name().as_ref(), sheets.last_mut()) {
            (2, b"track", _) => return Err(fail("tracks of a video are not read; export it as CVAT for images")),
            (2, b"image", _) => {
                let image = attributes()?;
                let (written, subset) = (image.text("name").to_owned(), image.text("subset"));
                // A project keeps each subset's images in a folder of its own.
                let within = format!("{subset}/{written}");
                let found =
                    places(&folders, within.trim_start_matches('/'), 1).find_map(|path| reading.files.get(&path));
                is_in_image = true;
                sheets.push(Sheet {
                    origin: Origin::file(file.name()).at(format_args!("image {written}")),
                    split: split_of_word(subset).or_else(|| split_of(&entry.path, Form::Cvat)),
                    size: size_of(image.number("width").ok(), image.number("height").ok()),
                    written,
                    file: found,
                    shapes: Ok(Vec::new()),
                });
            }
            (3, kind, Some(sheet)) if is_in_image => {
                let (attributes, Ok(shapes)) = (attributes()?, &mut sheet.shapes) else { continue };
                match attributes.shape(kind, sheet.size, &mut pixels_left) {
                    Ok(shape) => shapes.push((attributes.text("label").into(), shape)),
                    Err(cause) => {
                        let cause = format!("its shape {}: {cause}", shapes.len() + 1);
                        sheet.shapes = Err(sheet.origin.clone().error(cause));
                    }
                }
            }
            _ => {}
        }
    }
}

struct Attributes(HashMap<String, String>);

impl Attributes {
    fn of(tag: &BytesStart<'_>) -> Result<Self, String> {
        let mut all = HashMap::new();
        // The check for repeats takes quadratic time.
        for attribute in tag.attributes().with_checks(false) {
            let attribute = attribute.map_err(|error| error.to_string())?;
            let value = attribute.normalized_value(XmlVersion::Implicit1_0).map_err(|error| error.to_string())?;
            all.insert(String::from_utf8_lossy(attribute.key.as_ref()).into_owned(), value.into_owned());
        }
        Ok(Self(all))
    }

    fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |text| text.trim())
    }

    fn number(&self, name: &str) -> Result<f64, String> {
        parse_number(self.text(name)).ok_or_else(|| format!("`{name}` is {:?}, not a number", self.text(name)))
    }

    fn numbers(&self, name: &str) -> Result<Vec<f64>, String> {
        let numbers: Option<_> = self.text(name).split([',', ';']).map(parse_number).collect();
        numbers.ok_or_else(|| format!("`{name}` is not a list of numbers"))
    }

    fn shape(&self, kind: &[u8], size: Option<Size>, pixels_left: &mut u64) -> Result<Shape, String> {
        let pair = |x, y| Ok::<_, String>([self.number(x)?, self.number(y)?]);
        let degrees = self.number("rotation").unwrap_or(0.0);
        Ok(match kind {
            b"box" => {
                let ([x1, y1], [x2, y2]) = (pair("xtl", "ytl")?, pair("xbr", "ybr")?);
                Shape::rectangle([x1, y1, x2, y2], [x1.midpoint(x2), y1.midpoint(y2)], degrees)
            }
            b"ellipse" => Shape::ellipse(pair("cx", "cy")?, pair("rx", "ry")?, degrees),
            b"polygon" => match self.numbers("points")? {
                ring if ring.len() % 2 == 1 => return Err("one of its `points` lacks a coordinate".into()),
                ring => Shape::polygon(ring),
            },
            b"mask" => {
                let size = size.ok_or("a mask needs its image's `width` and `height`")?;
                let place = [pair("left", "top")?, pair("width", "height")?].map(|pair| pair.map(|at| at as u32));
                mask(&self.numbers("rle")?, place, size, pixels_left)?
            }
            b"points" | b"skeleton" => Shape::Keypoints,
            _ => Shape::Other,
        })
    }
}

/// CVAT's runs go along the rows of the mask's box, and COCO's down the columns of the image. Both start with zeros.
fn mask(runs: &[f64], place: [[u32; 2]; 2], size: Size, pixels_left: &mut u64) -> Result<Shape, String> {
    let [[left, top], [width, height]] = place.map(|pair| pair.map(u64::from));
    let (columns, rows) = (u64::from(size.width), u64::from(size.height));
    let total = runs.iter().map(|&run| u64::from(run as u32)).sum::<u64>();
    if left + width > columns || top + height > rows || columns * rows > MAX_PIXELS || total != width * height {
        return Err("its `rle` does not fill its box, or that does not lie in the image".into());
    }
    *pixels_left = pixels_left
        .checked_sub(total)
        .ok_or(format!("the file's masks are over the limit of {MAX_MASK_PIXELS} pixels"))?;
    let pixels = runs.iter().enumerate().flat_map(|(index, &run)| std::iter::repeat_n(index % 2 == 1, run as usize));
    let (pixels, mut counts, mut end) = (Vec::from_iter(pixels), Vec::<u32>::new(), 0);
    for (column, row) in (0..width).flat_map(|column| (0..height).map(move |row| (column, row))) {
        let at = (left + column) * rows + top + row;
        match counts.last_mut() {
            _ if !pixels[(row * width + column) as usize] => continue,
            Some(run) if at == end => *run += 1,
            _ => counts.extend([(at - end) as u32, 1]),
        }
        end = at + 1;
    }
    counts.push((columns * rows - end) as u32);
    // Long runs along rows may become many short ones down columns.
    *pixels_left = pixels_left.saturating_sub(32 * counts.len() as u64);
    let corners = [left, top, left + width, top + height].map(|at| at as f64);
    Ok(Shape::Mask(corners, Segmentation::Counts(size, counts.into())))
}
