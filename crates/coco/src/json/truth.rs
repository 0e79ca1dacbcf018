//! Reading an annotation file.

use foldhash::{HashMap, HashSet};

use super::cursor::{Cursor, Parsed, fault};
use super::{Document, Entry};
use crate::{Annotation, Category, Dataset, Id, Image, Result, Size, Warning, Warnings};

/// An annotation that still names its image and category by id.
struct Unplaced {
    offset: usize,
    image: Id,
    category: Id,
    annotation: Annotation,
}

/// The images or the categories, with each id once.
struct Listing<T> {
    items: Vec<T>,
    positions: HashMap<Id, usize>,
}

impl<T> Listing<T> {
    fn new(given: Vec<T>, id_of: impl Fn(&T) -> &Id, warnings: &mut Warnings) -> Self {
        let mut listing = Self { items: Vec::new(), positions: HashMap::default() };
        for item in given {
            let position = *listing.positions.entry(id_of(&item).clone()).or_insert(listing.items.len());
            match listing.items.get_mut(position) {
                Some(earlier) => {
                    *earlier = item;
                    warnings.add(Warning::RepeatedListing, 1);
                }
                None => listing.items.push(item),
            }
        }
        listing
    }

    fn find(&self, id: &Id, field: &str, offset: usize) -> Parsed<Option<usize>> {
        if let Some(&position) = self.positions.get(id) {
            return Ok(Some(position));
        }
        match id.retyped().filter(|twin| self.positions.contains_key(twin)) {
            Some(twin) => Err(fault(offset, format!("{field} is {id}, but it is listed as {twin}: the types differ"))),
            None => Ok(None),
        }
    }
}

pub(crate) fn parse_truth(document: &Document, threads: usize) -> Result<Dataset> {
    let mut warnings = Warnings::default();
    let (images, categories, annotations) =
        lists(&mut document.cursor(0), threads, &mut warnings).map_err(|fault| document.error(&fault))?;
    let mut dataset = Dataset::new(images, categories, annotations)?;
    dataset.name = document.name().into();
    dataset.warnings = warnings;
    Ok(dataset)
}

fn lists(
    cursor: &mut Cursor,
    threads: usize,
    warnings: &mut Warnings,
) -> Parsed<(Vec<Image>, Vec<Category>, Vec<Annotation>)> {
    let (mut images, mut categories, mut pieces) = (Vec::new(), Vec::new(), Vec::new());
    let start = cursor.offset();
    if cursor.peek() == Some(b'[') {
        return Err(fault(start, "this is a list, as results are; the truth is an object with images and annotations"));
    }
    cursor.object(|cursor, key| {
        match key {
            b"images" => images = cursor.collect(image)?,
            b"categories" => categories = cursor.collect(category)?,
            b"annotations" => {
                if !pieces.is_empty() {
                    return Err(fault(cursor.offset(), "this is a second list of annotations"));
                }
                let read = |piece: &mut Vec<_>, cursor: &mut Cursor| annotation(cursor).map(|next| piece.push(next));
                pieces = cursor.list_in_pieces(threads, read)?;
            }
            _ => cursor.skip()?,
        }
        Ok(())
    })?;
    cursor.end()?;
    let unplaced = || pieces.iter().flatten();
    if images.is_empty() && pieces.is_empty() {
        return Err(fault(start, "the truth has neither images nor annotations"));
    }
    if images.is_empty() {
        images = distinct(unplaced().map(|a| &a.image), warnings).map(|id| Image::new(id, None)).collect();
    }
    if categories.is_empty() {
        categories = distinct(unplaced().map(|a| &a.category), warnings).map(Category::unnamed).collect();
    }
    let images = Listing::new(images, |image| &image.id, warnings);
    let categories = Listing::new(categories, |category| &category.id, warnings);

    let mut annotations = Vec::with_capacity(unplaced().count());
    for Unplaced { offset, image, category, annotation } in pieces.into_iter().flatten() {
        match (images.find(&image, "image_id", offset)?, categories.find(&category, "category_id", offset)?) {
            (Some(image), Some(category)) => annotations.push(Annotation { image, category, ..annotation }),
            _ => warnings.add(Warning::UnlistedAnnotation, 1),
        }
    }
    warnings.add(Warning::NoAnnotations, annotations.is_empty().into());
    let ids: Vec<_> = annotations.iter().filter_map(|annotation| annotation.id.as_ref()).collect();
    warnings.add(Warning::AnnotationIdZero, ids.iter().filter(|&&id| *id == Id::Integer(0)).count());
    warnings.add(Warning::RepeatedAnnotationId, ids.len() - ids.iter().collect::<HashSet<_>>().len());
    Ok((images.items, categories.items, annotations))
}

/// The ids for a list that the file lacks.
fn distinct<'a>(ids: impl Iterator<Item = &'a Id>, warnings: &mut Warnings) -> impl Iterator<Item = Id> {
    let mut ids: Vec<_> = ids.collect();
    ids.sort();
    ids.dedup();
    warnings.add(Warning::MissingList, ids.len());
    ids.into_iter().cloned()
}

fn image(cursor: &mut Cursor) -> Parsed<Image> {
    let start = cursor.offset();
    let (mut id, mut size, mut file_name) = (None, Size::default(), None);
    cursor.object(|cursor, key| {
        match key {
            b"id" => id = Some(cursor.id()?),
            // Tools write 0 or -1 for a size that they do not know, and both come out as 0.
            b"height" => size.height = cursor.quotable_number()? as u32,
            b"width" => size.width = cursor.quotable_number()? as u32,
            b"file_name" => file_name = Some(cursor.id()?.label()),
            _ => cursor.skip()?,
        }
        Ok(())
    })?;
    let id = id.ok_or_else(|| fault(start, "this image has no id"))?;
    Ok(Image { id, size: (size.height > 0 && size.width > 0).then_some(size), file_name })
}

fn category(cursor: &mut Cursor) -> Parsed<Category> {
    let start = cursor.offset();
    let (mut id, mut name, mut keypoints, mut sigmas) = (None, None, Vec::new(), Vec::new());
    cursor.object(|cursor, key| match key {
        b"id" => cursor.id().map(|value| id = Some(value)),
        b"name" => cursor.id().map(|value| name = Some(value)),
        b"keypoints" => optional_list(cursor, |cursor| Ok(cursor.id()?.label())).map(|list| keypoints = list),
        b"sigmas" => optional_list(cursor, |cursor| cursor.quotable_number()).map(|list| sigmas = list),
        _ => cursor.skip(),
    })?;
    let id = id.ok_or_else(|| fault(start, "this category has no id"))?;
    Ok(Category { name: name.as_ref().unwrap_or(&id).label(), id, keypoints, sigmas })
}

/// A list that scoring does not need, so that a value of any other form counts as an empty one.
fn optional_list<T>(cursor: &mut Cursor, item: impl Fn(&mut Cursor) -> Parsed<T>) -> Parsed<Vec<T>> {
    let list = Cursor::new(cursor.bytes(), cursor.offset()).collect(item).unwrap_or_default();
    cursor.skip().map(|()| list)
}

fn annotation(cursor: &mut Cursor) -> Parsed<Unplaced> {
    let offset = cursor.offset();
    let (mut id, mut area, mut crowd, mut num_keypoints) = (None, None, false, None);
    let Entry { image, category, mut geometry } = cursor.entry(|cursor, key| {
        match key {
            // Only messages use it, so one of any other form counts as absent.
            b"id" => {
                id = Cursor::new(cursor.bytes(), cursor.offset()).id().ok();
                cursor.skip()?;
            }
            b"area" => area = Some(cursor.quotable_number()?),
            b"iscrowd" => crowd = cursor.flag()?,
            b"num_keypoints" => num_keypoints = Some(cursor.count()?),
            _ => cursor.skip()?,
        }
        Ok(())
    })?;
    let category = category.ok_or_else(|| fault(offset, "this annotation has no category_id"))?;
    // A true object covers something, so here `[]` says that nobody drew its mask.
    geometry.segmentation.take_if(|mask| mask.is_blank());
    let annotation = Annotation { id, area, crowd, num_keypoints, ..Annotation::new(0, 0, geometry.into_owned()) };
    Ok(Unplaced { offset, image, category, annotation })
}
