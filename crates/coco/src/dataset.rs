//! Ground truth and detections in memory. Both name images and categories by their position in the data set.

use std::num::NonZero;
use std::path::Path;

use foldhash::HashMap;

use crate::{Document, Error, Geometry, Id, IouType, Result, Size, Warnings};

/// An entry of `images`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Image {
    /// Its id.
    pub id: Id,
    /// Its size, if stated.
    pub size: Option<Size>,
    /// Its file, as written.
    pub file_name: Option<String>,
}

impl Image {
    /// An image with no file.
    pub fn new(id: impl Into<Id>, size: Option<Size>) -> Self {
        Self { id: id.into(), size, file_name: None }
    }
}

/// An entry of `categories`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Category {
    /// Its id.
    pub id: Id,
    /// Its name; the id where the file gives none.
    pub name: String,
    /// The names of its keypoints, if it has any.
    pub keypoints: Vec<String>,
    /// The spread of each keypoint, if the file states it.
    pub sigmas: Vec<f64>,
}

impl Category {
    /// A named category.
    pub fn new(id: impl Into<Id>, name: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), keypoints: Vec::new(), sigmas: Vec::new() }
    }

    pub(crate) fn unnamed(id: Id) -> Self {
        let name = id.label();
        Self::new(id, name)
    }
}

/// A true object. Its identity is its position, whatever its id.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Annotation {
    /// Its id, which only messages use.
    pub id: Option<Id>,
    /// The position of its image.
    pub image: usize,
    /// The position of its category.
    pub category: usize,
    /// Where it is.
    pub geometry: Geometry<'static>,
    /// The area that picks its size bucket. If absent, it is that of the mask, else of the box.
    pub area: Option<f64>,
    /// Whether it is a crowd, which any number of detections may match to no gain or loss.
    pub crowd: bool,
    /// Whether this crowd is one of VOC's `difficult` objects, which are matched as its devkit does.
    #[doc(hidden)]
    pub difficult: bool,
    /// How many keypoints are labelled. If absent, they are counted.
    pub num_keypoints: Option<u32>,
}

impl Annotation {
    /// A single object.
    pub fn new(image: usize, category: usize, geometry: Geometry<'static>) -> Self {
        Self { id: None, image, category, geometry, area: None, crowd: false, difficult: false, num_keypoints: None }
    }
}

/// An object that a model found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Detection<'a> {
    /// The position of its image.
    pub image: usize,
    /// The position of its category.
    pub category: usize,
    /// The model's confidence.
    pub score: f64,
    /// Where it is.
    pub geometry: Geometry<'a>,
}

impl<'a> Detection<'a> {
    /// A detection.
    pub fn new(image: usize, category: usize, score: f64, geometry: Geometry<'a>) -> Self {
        Self { image, category, score, geometry }
    }
}

/// The ground truth: images, categories and annotations, each in the order given.
#[derive(Clone, Debug)]
pub struct Dataset {
    pub(crate) name: String,
    pub(crate) warnings: Warnings,
    images: Vec<Image>,
    categories: Vec<Category>,
    annotations: Vec<Annotation>,
    image_positions: HashMap<Id, usize>,
    category_positions: HashMap<Id, usize>,
}

impl Dataset {
    /// Ground truth that was made in memory. Ids must be distinct, and positions within range.
    pub fn new(images: Vec<Image>, categories: Vec<Category>, annotations: Vec<Annotation>) -> Result<Self> {
        let name = "the truth";
        let image_positions = positions(images.iter().map(|image| &image.id));
        let category_positions = positions(categories.iter().map(|category| &category.id));
        if image_positions.len() < images.len() || category_positions.len() < categories.len() {
            return Err(Error::invalid(name, "two images or two categories share an id"));
        }
        if let Some(at) = annotations.iter().position(|a| a.image >= images.len() || a.category >= categories.len()) {
            return Err(Error::invalid(name, format!("annotation {} has an image or category out of range", at + 1)));
        }
        let (name, warnings) = (name.into(), Warnings::default());
        Ok(Self { name, warnings, images, categories, annotations, image_positions, category_positions })
    }

    /// Reads a COCO annotation file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::parse(&Document::read(path)?)
    }

    /// Parses a COCO annotation file.
    pub fn parse(document: &Document) -> Result<Self> {
        Self::parse_with_threads(document, None)
    }

    /// Parses a COCO annotation file with so many threads, or one for each core.
    #[doc(hidden)]
    pub fn parse_with_threads(document: &Document, threads: Option<NonZero<usize>>) -> Result<Self> {
        crate::json::parse_truth(document, crate::parallel::thread_count(threads))
    }

    /// The images.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// The categories.
    pub fn categories(&self) -> &[Category] {
        &self.categories
    }

    /// The annotations.
    pub fn annotations(&self) -> &[Annotation] {
        &self.annotations
    }

    /// The position of the image with this id.
    pub fn find_image(&self, id: &Id) -> Option<usize> {
        self.image_positions.get(id).copied()
    }

    /// The position of the category with this id.
    pub fn find_category(&self, id: &Id) -> Option<usize> {
        self.category_positions.get(id).copied()
    }

    /// Whether any annotation holds what `kind` compares. Boxes can be derived from anything.
    #[doc(hidden)]
    pub fn supports(&self, kind: IouType) -> bool {
        kind == IouType::Bbox || self.annotations.is_empty() || self.annotations.iter().any(|a| a.geometry.has(kind))
    }

    /// The faults that reading worked around.
    pub fn warnings(&self) -> &Warnings {
        &self.warnings
    }

    /// Names an annotation for a message.
    pub(crate) fn place_of(&self, annotation: &Annotation) -> String {
        let which = annotation.id.as_ref().map_or("an annotation".into(), |id| format!("annotation {id}"));
        format!("{}: {which} of image {}", self.name, self.images[annotation.image].id)
    }
}

fn positions<'a>(ids: impl Iterator<Item = &'a Id>) -> HashMap<Id, usize> {
    ids.cloned().zip(0..).collect()
}
