//! A CSV file with a row for each box, as TensorFlow's tools, Roboflow, makesense.ai and RetinaNet write it.

use std::collections::HashMap;

use super::Reading;
use super::sheet::{Shape, Sheet, size_of};
use crate::dataset::describe::some_of;
use crate::dataset::discover::{split_of, split_of_word};
use crate::dataset::files::{path_of, places};
use crate::format::{self, Opening, Table, Value, parse_number};
use crate::images::is_image_name;
use crate::limits::MAX_EXPORT_BYTES;
use crate::source::text::peek;
use crate::source::{Blob, Entry};
use crate::{Form, Result};

/// What a box's four numbers are.
#[derive(Clone, Copy)]
enum Layout {
    Corners,
    CornerAndSize,
    CentreAndSize,
}

type Pair = [&'static str; 2];

const FIRST_CORNERS: [Pair; 7] = [
    ["xmin", "ymin"],
    ["x1", "y1"],
    ["left", "top"],
    ["xtl", "ytl"],
    ["bboxx1", "bboxy1"],
    ["bboxx", "bboxy"],
    ["x", "y"],
];
const SECOND_CORNERS: [Pair; 5] =
    [["xmax", "ymax"], ["x2", "y2"], ["right", "bottom"], ["xbr", "ybr"], ["bboxx2", "bboxy2"]];
const CENTRES: [Pair; 3] = [["xcenter", "ycenter"], ["centerx", "centery"], ["cx", "cy"]];
const SIZES: [Pair; 4] = [["bboxwidth", "bboxheight"], ["bboxw", "bboxh"], ["w", "h"], ["width", "height"]];
const IMAGE_SIZES: [Pair; 3] = [["imagewidth", "imageheight"], ["imgwidth", "imgheight"], ["width", "height"]];
const IMAGE_NAMES: [&str; 8] = ["filename", "imagename", "imagepath", "imageid", "image", "filepath", "file", "path"];
const CLASS_NAMES: [&str; 10] =
    ["classname", "labelname", "class", "label", "labels", "category", "classid", "categoryid", "cls", "target"];
const SPLIT_NAMES: [&str; 3] = ["split", "set", "subset"];
/// The class of a table that names none.
const LONE_CLASS: &str = "object";

fn bare(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

fn find_pair(names: &[String], pairs: &[Pair]) -> Option<[usize; 2]> {
    let find = |wanted: &str| names.iter().position(|name| name == wanted);
    pairs.iter().find_map(|[x, y]| Some([find(x)?, find(y)?]))
}

fn find_box(names: &[String]) -> Option<(Layout, [usize; 4])> {
    let layouts = [
        (Layout::Corners, &FIRST_CORNERS[..], &SECOND_CORNERS[..]),
        (Layout::CentreAndSize, &CENTRES, &SIZES),
        (Layout::CornerAndSize, &FIRST_CORNERS, &SIZES),
    ];
    layouts.into_iter().find_map(|(layout, first, second)| {
        let ([a, b], [c, d]) = (find_pair(names, first)?, find_pair(names, second)?);
        Some((layout, [a, b, c, d]))
    })
}

fn has_third_point(names: &[String]) -> bool {
    let has = |pair| find_pair(names, &[pair]).is_some();
    has(["x3", "y3"]) || (has(["x0", "y0"]) && has(["x2", "y2"]))
}

/// RetinaNet's rows have no header: an image, two corners and a class.
fn is_bare_row(cells: &[&str]) -> bool {
    let [image, corners @ .., class] = cells else { return false };
    let corners: Option<Vec<f64>> = corners.iter().map(|cell| parse_number(cell)).collect();
    is_image_name(image)
        && parse_number(class).is_none()
        && matches!(corners.as_deref(), Some([x1, y1, x2, y2]) if x1 < x2 && y1 < y2)
}

pub(super) fn claims(file: &Blob) -> bool {
    let text = peek(file, 4096);
    let rows = text
        .split(['\r', '\n'])
        .map(|line| line.split([',', ';', '\t', '|']).map(|cell| cell.trim_matches([' ', '"'])));
    let rows = Vec::from_iter(rows.map(Vec::from_iter));
    let has_images = rows.iter().flatten().any(|cell| cell.contains('.') && is_image_name(cell));
    let is_header = |cells: &Vec<&str>| {
        let names = Vec::from_iter(cells.iter().map(|cell| bare(cell)));
        let has_ids = || names.iter().any(|name| name.starts_with("image") && IMAGE_NAMES.contains(&&**name));
        find_box(&names).is_some() && (has_images || (has_ids() && !has_third_point(&names)))
    };
    let whole = rows[..rows.len() - 1].iter().filter(|cells| cells.last().is_some_and(|class| !class.is_empty()));
    rows.iter().any(is_header) || (whole.clone().next().is_some() && whole.clone().all(|cells| is_bare_row(cells)))
}

/// The places of the columns.
struct Columns {
    layout: Layout,
    numbers: [usize; 4],
    image: usize,
    class: Option<usize>,
    size: Option<[usize; 2]>,
    split: Option<usize>,
}

impl Columns {
    /// `first` is the table's first row.
    fn of(table: &dyn Table, first: &[Value<'_>]) -> Result<Self, String> {
        let names = Vec::from_iter(table.columns().iter().map(|name| bare(name)));
        let Some((layout, numbers)) = find_box(&names) else {
            let bare = Self {
                layout: Layout::Corners,
                numbers: [1, 2, 3, 4],
                image: 0,
                class: Some(5),
                size: None,
                split: None,
            };
            return if names.len() == 6 && names[0] == "1" {
                Ok(bare)
            } else {
                Err("it has no columns for a box".into())
            };
        };
        if has_third_point(&names) {
            let is_coordinate = |name: &String| name.strip_prefix(['x', 'y']).is_some_and(|n| n.parse::<u32>().is_ok());
            let points = table.columns().iter().zip(&names).filter(|(_, name)| is_coordinate(name));
            return Err(format!(
                "it has more than two points in a row, which are landmarks or a polygon and no box; to learn them as \
                 numbers, give --target {} --resize stretch --augment none",
                Vec::from_iter(points.map(|(column, _)| column.as_str())).join(",")
            ));
        }
        let named = |wanted: &[&str]| wanted.iter().find_map(|wanted| names.iter().position(|name| name == wanted));
        let text = |column: usize| first[column].label().ok().filter(|text| parse_number(text).is_none());
        let image = (0..names.len())
            .find(|&column| text(column).is_some_and(|text| text.contains('.') && is_image_name(&text)));
        let image = image.or(named(&IMAGE_NAMES)).ok_or("no column names the images; call it `filename`")?;
        let size = find_pair(&names, &IMAGE_SIZES).filter(|[width, _]| !numbers.contains(width));
        let split = named(&SPLIT_NAMES);
        let is_used = |column: usize| {
            column == image
                || numbers.contains(&column)
                || size.iter().flatten().chain(&split).any(|&used| used == column)
        };
        let texts = Vec::from_iter((0..names.len()).filter(|&column| !is_used(column) && text(column).is_some()));
        let class = match (named(&CLASS_NAMES), &texts[..]) {
            (None, [_, _, ..]) => return Err("several columns may hold the boxes' classes; call one `class`".into()),
            (named, _) => named.or(texts.first().copied()),
        };
        let unused =
            (0..names.len()).filter(|&column| !is_used(column) && Some(column) != class && !names[column].is_empty());
        let unused = some_of(unused.map(|column| format!("`{}`", table.columns()[column])));
        if !unused.is_empty() {
            tracing::warn!("{}: left out {unused}: no part of a box", table.name());
        }
        Ok(Self { layout, numbers, image, class, size, split })
    }

    /// The row's box with its class, unless it is that of an image with no objects.
    fn shape(&self, cells: &[Value<'_>], names: &[String]) -> Result<Option<(String, Shape)>, String> {
        if self.numbers.iter().all(|&column| cells[column].seems_missing()) {
            return Ok(None);
        }
        let fault = |column: usize, cause: String| format!("`{}`: {cause}", names[column]);
        let mut numbers = [0.0; 4];
        for (number, column) in numbers.iter_mut().zip(self.numbers) {
            cells[column].numbers(|value| *number = value).map_err(|cause| fault(column, cause))?;
        }
        let [x, y, width, height] = numbers;
        let corners = match self.layout {
            Layout::Corners => numbers,
            Layout::CornerAndSize => [x, y, x + width, y + height],
            Layout::CentreAndSize => [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0],
        };
        let class = self.class.map(|column| cells[column].label().map_err(|cause| fault(column, cause))).transpose()?;
        Ok(Some((class.as_deref().unwrap_or(LONE_CLASS).into(), Shape::Box(corners))))
    }
}

pub(super) fn read(reading: &mut Reading<'_>, entry: &Entry) -> Result<Vec<Sheet>> {
    let file = &entry.blob;
    if file.len() > MAX_EXPORT_BYTES {
        return Err(file.error(format_args!("its {} bytes are over the limit of {MAX_EXPORT_BYTES}", file.len())));
    }
    let table = format::csv::open(file, &mut Opening::plain(reading.options.format))?;
    if table.blocks().is_empty() {
        return Ok(Vec::new());
    }
    let all = Vec::from_iter(0..table.columns().len());
    let columns = Columns::of(&table, &table.read(0, &all)?.row(0)?).map_err(|cause| file.error(cause))?;
    let folders = super::coco::image_folders(reading, path_of(file))?;
    let (mut sheets, mut positions) = (Vec::new(), HashMap::new());
    for (index, span) in table.blocks().iter().enumerate() {
        let block = table.read(index, &all)?;
        for row in 0..span.rows {
            let (cells, origin) = (block.row(row)?, block.origin(row));
            let written = cells[columns.image].label();
            let written = written.map_err(|cause| origin.clone().error(format_args!("its image: {cause}")))?;
            let position = *positions.entry(written.to_string()).or_insert(sheets.len());
            if position == sheets.len() {
                let found = places(&folders, &written, 1).find_map(|path| reading.files.get(&path));
                let number = |column: usize| cells[column].label().ok().and_then(|text| parse_number(&text));
                let split = columns.split.and_then(|column| split_of_word(&cells[column].label().ok()?));
                sheets.push(Sheet {
                    origin: origin.clone(),
                    split: split.or_else(|| split_of(&entry.path, Form::BoxTable)),
                    file: found.or_else(|| reading.files.image(&folders, &written)),
                    written: written.into(),
                    size: columns.size.and_then(|[width, height]| size_of(number(width), number(height))),
                    shapes: Ok(Vec::new()),
                });
            }
            match (columns.shape(&cells, table.columns()), &mut sheets[position].shapes) {
                (Ok(shape), Ok(shapes)) => shapes.extend(shape),
                (Err(cause), shapes @ Ok(_)) => *shapes = Err(origin.error(cause)),
                _ => {}
            }
        }
    }
    let corners = sheets.iter().flat_map(|sheet| sheet.shapes.iter().flatten());
    let corners = corners.filter_map(|(_, shape)| if let Shape::Box(corners) = shape { Some(corners) } else { None });
    let are_fractions =
        corners.clone().all(|[x, y, right, bottom]| [*x, *y, right - x, bottom - y].iter().all(|&part| part <= 1.0));
    if matches!(columns.layout, Layout::CornerAndSize) && are_fractions && corners.flatten().any(|&at| at > 1.02) {
        return Err(
            file.error("boxes pass the image's edge if they start at a corner; call centres `x_center` and `y_center`")
        );
    }
    scale_fractions(&mut sheets);
    Ok(sheets)
}

/// If no box reaches the second pixel, the numbers are parts of the image's sides, as in Open Images.
fn scale_fractions(sheets: &mut [Sheet]) {
    let is_small =
        |(_, shape): &(String, Shape)| matches!(shape, Shape::Box(corners) if corners.iter().all(|&at| at < 1.5));
    if !sheets.iter().flat_map(|sheet| sheet.shapes.iter().flatten()).all(is_small) {
        return;
    }
    for sheet in sheets {
        let sides = sheet.sides();
        for (_, shape) in sheet.shapes.iter_mut().flatten() {
            if let Shape::Box(corners) = shape {
                *corners = std::array::from_fn(|at| corners[at] * sides[at % 2]);
            }
        }
    }
}
