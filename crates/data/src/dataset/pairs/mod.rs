//! Images that each have another image file as their target: a mask, or a better version of themselves.

mod claim;
mod class_rows;
mod coding;
mod lists;
mod looks;
mod matching;
mod names;
mod pieces;
mod relation;
mod residue;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

pub(super) use relation::are_related;
pub use survey::{PixelCount, Survey};

use super::part::Schema;
use super::{
    Class, Column, ColumnKind, DRAWING_SUFFIX, Dataset, Description, Form, IMAGE, Input, OpenOptions, PICTURE_SUFFIX,
    Part, Split, TargetKind, TargetSummary, discover, identity, some_of,
};
use crate::format::folder::Folder;
use crate::images::is_image_name;
use crate::limits::check_sample_bytes;
use crate::pixels::{MaskCodes, Picture};
use crate::source::{Blob, Entry, Listing, Spool};
use crate::{Error, Image, Result, TARGET};
use claim::{Claim, Images};

/// The most pixels along a target's side for each of its image's.
const MAX_SCALE: usize = 16;
/// Floats may overshoot white a little, but beyond this they are on another scale.
const MAX_LEVEL: f32 = 2.0;
/// So many pairs show how targets that are images look.
const SAMPLED_PAIRS: usize = 9;

/// Whether image files are looked at as pairs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pairing {
    /// They are not.
    #[default]
    Never,
    /// They are not, and a folder is a class unless it is known to hold masks.
    Classes,
    /// If their names and their looks say so, and no annotations or table say otherwise.
    IfEvident,
    /// If their names and their looks say so.
    Preferred,
    /// As images and masks.
    Masks,
    /// As images and their better versions.
    Images,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PairKind {
    Masks,
    Images,
}

/// What pairs of image files hold.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PairSummary {
    /// The median height and width of the images.
    pub size: [usize; 2],
    /// The least height and the least width.
    pub least_size: [usize; 2],
    /// Whether all images have one size.
    pub is_one_size: bool,
    /// How the masks are coded, if the targets are masks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub masks: Option<MaskCodes>,
    /// How the targets look, if they are images.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<TargetImages>,
}

/// Targets that are images, judged by a few.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct TargetImages {
    /// Their pixels along a side, for each of their inputs'.
    pub scale: usize,
    /// 1 or 3, for the inputs and for the targets.
    pub channels: [usize; 2],
    /// Their mean red, green and blue, from 0 to 1.
    pub mean: [f32; 3],
}

impl fmt::Display for PairSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [height, width] = self.size;
        write!(f, "pairs:   the images are {}{height}x{width}", if self.is_one_size { "" } else { "about " })?;
        self.masks.iter().try_for_each(|codes| write!(f, ", and their masks hold {codes}"))?;
        self.images.iter().try_for_each(|images| match images.scale {
            1 => f.write_str(", and so are their targets"),
            scale => write!(f, ", and their targets {scale} times as high and wide"),
        })
    }
}

fn contents(file: &Blob) -> Result<Vec<u8>> {
    check_sample_bytes(file.len()).map_err(|cause| file.error(cause))?;
    file.read(0, file.len())
}

/// A mask may be larger or smaller than its image, but must have its shape.
pub(super) fn check_mask_size([height, width]: [usize; 2], [rows, columns]: [usize; 2]) -> Result<(), String> {
    // Either size may have been rounded.
    if (height * columns).abs_diff(width * rows) <= height.max(width).max(rows).max(columns) {
        return Ok(());
    }
    Err(format!("the mask is {rows}x{columns}, which is not the shape of its image, {height}x{width}"))
}

/// A target may have a few more pixels, which were cut off before it was shrunk.
pub(super) fn check_scale(image: [usize; 2], target: [usize; 2], scale: usize) -> Result<(), String> {
    let ([height, width], [rows, columns]) = (image, target);
    if (rows / scale, columns / scale) == (height, width) {
        return Ok(());
    }
    let (high, wide) = (height * scale, width * scale);
    Err(format!("the target is {rows}x{columns}, but for its image of {height}x{width} it should be {high}x{wide}"))
}

fn claim(name: &str, listing: &Listing, options: &OpenOptions, spool: &mut Spool) -> Result<Option<Claim>> {
    let is_image = |entry: &&Entry| {
        is_image_name(&entry.path) && ![DRAWING_SUFFIX, PICTURE_SUFFIX].iter().any(|own| entry.path.ends_with(own))
    };
    let mut entries = Vec::from_iter(listing.entries.iter().filter(is_image).cloned());
    let is_beside_data = options.pairing == Pairing::IfEvident
        && 2 * entries.len() < listing.entries.len()
        && !discover::holds_images(listing);
    if matches!(options.pairing, Pairing::Never | Pairing::Classes)
        || listing.is_one_file
        || entries.is_empty()
        || is_beside_data
    {
        return Ok(None);
    }
    let mut given_inputs = BTreeSet::new();
    if let Some(folder) = options.images.as_ref().filter(|_| options.labelled) {
        // The folder may lie within the data, under any spelling.
        let identity =
            |entry: &Entry| std::fs::canonicalize(entry.blob.name()).unwrap_or_else(|_| entry.blob.name().into());
        let known = BTreeMap::from_iter(entries.iter().map(|entry| (identity(entry), entry.blob.name().to_owned())));
        for entry in Listing::new(folder, options.copy_bytes, spool)?.entries.iter().filter(is_image) {
            let own = known.get(&identity(entry)).cloned();
            if own.is_none() {
                entries.push(Entry { path: format!("images/{}", entry.path), blob: entry.blob.clone() });
            }
            given_inputs.insert(own.unwrap_or_else(|| entry.blob.name().into()));
        }
    }
    Images { name, entries, given_inputs, others: &listing.entries }.claim(options)
}

/// Takes the targets out of images that are to be answered for.
pub(super) fn leave_out_targets(name: &str, listing: &mut Listing, options: &OpenOptions, spool: &mut Spool) {
    let options = &OpenOptions { pairing: Pairing::Preferred, ..options.clone() };
    if let Ok(Some(Claim { targets, .. })) = claim(name, listing, options, spool) {
        listing.entries.retain(|entry| !targets.contains(entry.blob.name()));
        tracing::info!("left out {} files that are the targets of the others", targets.len());
    }
}

/// The data set, or `None` if the files are no pairs.
pub(super) fn open(name: &str, listing: &Listing, options: &OpenOptions, spool: &mut Spool) -> Result<Option<Dataset>> {
    let Some(Claim { kind, mut splits, pieces, left_out, .. }) = claim(name, listing, options, spool)? else {
        return Ok(None);
    };
    if let Some(first) = pieces.keys().next() {
        tracing::info!("masks: {} images have several, which are merged, as with {first}", pieces.len());
        splits.values_mut().try_for_each(|pairs| pieces::merge(pairs, &pieces, spool))?;
    }
    if !left_out.is_empty() {
        tracing::warn!("left out {}", some_of(&left_out));
    }
    let blobs = |pairs: &[[Entry; 2]]| Vec::from_iter(pairs.iter().map(|pair| pair.clone().map(|entry| entry.blob)));
    let training = blobs(&splits[&Split::Train]);
    let images = (kind == PairKind::Images).then(|| target_images(name, &training)).transpose()?;
    let first = training.iter().find_map(|[image, _]| Image::decode(&contents(image).ok()?, "").ok());
    let size = first.map(|image| [image.height(), image.width(), image.channels()]);
    let columns = [IMAGE, TARGET].map(|name| Column { name: name.into(), kind: ColumnKind::Image });
    let schema = Arc::new(Schema {
        name: name.into(),
        input: Input::Images { column: IMAGE.into(), size },
        input_names: vec![IMAGE.into()],
        targets: columns[1..].into(),
        features: Vec::new(),
        all_names: vec![IMAGE.into(), TARGET.into()],
        is_text: false,
        image_rules: options.image_rules(),
    });

    let mut parts = BTreeMap::new();
    for (position, (&split, pairs)) in splits.iter().enumerate() {
        let (files, fingerprint) = (blobs(pairs), identity::fingerprint(pairs.as_flattened()));
        // The first two are the training part and the one that stands for validation.
        let survey = (position < 2).then(|| Survey::of(&files, kind, images.map_or(1, |own| own.scale))).transpose()?;
        let table = schema.bind(Box::new(Folder::of_pairs(name, files)))?;
        let mut part = Part::new(schema.clone(), vec![table], fingerprint);
        (part.lists_files, part.survey) = (true, survey.map(Arc::new));
        parts.insert(split, part);
    }
    let surveys = Vec::from_iter(parts.values().filter_map(Part::survey));
    let mut sides = [0, 1].map(|axis| Vec::from_iter(surveys[0].sizes.iter().map(|size| size[axis])));
    if sides[0].is_empty() {
        surveys[0].check(None)?;
    }
    sides.iter_mut().for_each(|sides| sides.sort_unstable());
    let (masks, classes) = match kind {
        PairKind::Masks => classes(name, (&training, &surveys), &listing.entries, options)
            .map(|(codes, classes)| (Some(codes), classes))?,
        PairKind::Images => (None, Vec::new()),
    };
    let pairs = PairSummary {
        size: sides.each_ref().map(|sides| sides[sides.len() / 2]),
        least_size: sides.each_ref().map(|sides| sides[0]),
        is_one_size: sides.iter().all(|sides| sides.first() == sides.last()),
        masks,
        images,
    };
    let folder = splits[&Split::Train][0][1].path.rsplit('/').nth(1);
    let target = TargetSummary {
        name: folder.filter(|_| !shares_folder(&splits[&Split::Train][0])).unwrap_or(TARGET).into(),
        kind: if kind == PairKind::Masks { TargetKind::Masks } else { TargetKind::Images },
        shape: Vec::new(),
        classes,
        range: None,
        moments: None,
        one_hot: false,
        bad: surveys.iter().map(|survey| survey.bad).sum(),
        first_fault: surveys.iter().find_map(|survey| Some(survey.first_fault.as_ref()?.to_string())),
        label_separator: None,
        mask: None,
        doubt: None,
    };
    let splits: BTreeMap<_, _> = parts.iter().map(|(&split, part)| (split, part.len())).collect();
    let samples = splits.values().sum::<u64>();
    let description = Description {
        form: Form::Pairs,
        files: 2 * samples as usize,
        samples,
        splits,
        columns: columns.into(),
        input: schema.input.clone(),
        categories: Vec::new(),
        dates: Vec::new(),
        left_out,
        target: Some(target),
        objects: None,
        pairs: Some(pairs),
    };
    Ok(Some(Dataset { description, parts, tables: Default::default() }))
}

fn shares_folder(pair: &[Entry; 2]) -> bool {
    let [image, target] = pair.each_ref().map(|entry| entry.path.rsplit_once('/').map(|(folder, _)| folder));
    image == target
}

/// The masks' coding, and their classes with the pixels of each.
fn classes(
    name: &str,
    (training, surveys): (&[[Blob; 2]], &[&Survey]),
    entries: &[Entry],
    options: &OpenOptions,
) -> Result<(MaskCodes, Vec<Class>)> {
    let codes = coding::infer(surveys).map_err(|cause| Error::input(name, cause))?;
    let named = lists::class_names(entries, &codes);
    if named.as_ref().is_none_or(|(named, _)| *named == codes) && options.classes.len() != 3 {
        coding::check_white(surveys, &codes).map_err(|cause| Error::input(name, cause))?;
    }
    // To name just the classes that were found is to vouch for them.
    let is_listed = options.knows_all_classes && options.classes.len() == codes.classes.len();
    if !is_listed && named.as_ref().is_none_or(|(named, _)| named.classes.len() != codes.classes.len()) {
        let doubt = residue::unexplained(&codes, training, surveys[0])?;
        if let Some(cause) = doubt.or_else(|| coding::blurred_between_near_levels(surveys, &codes)) {
            return Err(Error::input(name, cause));
        }
    }
    let (codes, names) = named.unwrap_or_else(|| (codes.clone(), codes.names()));
    let counts = Vec::from_iter(surveys.iter().map(|survey| survey.counts(&codes)));
    let class = |(at, name): (usize, String)| Class { name, count: counts.iter().map(|own| own[at].all).sum() };
    Ok((codes, names.into_iter().enumerate().map(class).collect()))
}

fn target_images(name: &str, pairs: &[[Blob; 2]]) -> Result<TargetImages> {
    let (mut scales, mut channels, mut sums) = (Vec::new(), [1, 1], [0.0; 3]);
    for pair in pairs.iter().step_by(pairs.len().div_ceil(SAMPLED_PAIRS)) {
        // The survey reports what cannot be read.
        let decoded = pair.each_ref().map(|file| Picture::decode(&contents(file).ok()?, 3).ok());
        let [Some(image), Some(target)] = decoded else { continue };
        if let Some(level) = target.levels.iter().find(|level| level.abs() > MAX_LEVEL) {
            let advice = "scale the pairs to 0 to 1, or save them with 16 bits";
            return Err(pair[1].error(format_args!("it holds floats such as {level}, where 1 is white; {advice}")));
        }
        scales.push(target.height / image.height);
        for (count, picture) in channels.iter_mut().zip([&image, &target]) {
            if picture.levels.chunks_exact(3).any(|pixel| pixel[0] != pixel[1] || pixel[1] != pixel[2]) {
                *count = 3;
            }
        }
        for (colour, sum) in sums.iter_mut().enumerate() {
            let levels = target.levels.iter().skip(colour).step_by(3);
            *sum += levels.map(|&level| f64::from(level)).sum::<f64>() / (target.height * target.width) as f64;
        }
    }
    scales.sort_unstable();
    match scales.get(scales.len() / 2).copied().unwrap_or(1) {
        scale @ 1..=MAX_SCALE => {
            Ok(TargetImages { scale, channels, mean: sums.map(|sum| (sum / scales.len().max(1) as f64) as f32) })
        }
        _ => {
            Err(Error::input(name, format_args!("its targets must be 1 to {MAX_SCALE} times as high as their images")))
        }
    }
}
