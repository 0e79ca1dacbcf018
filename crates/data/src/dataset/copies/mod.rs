//! Finds the samples whose inputs are copies or near copies of each other.
//!
//! A resume finds its split again, so a change to what counts as a copy needs a new edition.

mod discrete;
pub(super) mod hash;
mod images;
mod texts;
mod thumbnail;
mod union_find;

pub(super) use discrete::are_equal_by_chance;
use fast_image_resize::Resizer;
use thumbnail::Thumbnail;
pub(super) use union_find::UnionFind;

use super::fields::raw_image;
use super::{Input, Part};
use crate::error::guarded;
use crate::format::{CellError, Value};
use crate::source::is_url;
use crate::{Image, Result};

/// Larger data is not read to look for copies. Remote data is read only if it has been fetched.
const MAX_LOCAL_BYTES: u64 = 16 << 30;
const MAX_REMOTE_BYTES: u64 = 1 << 30;
pub(super) const MAX_SAMPLES: u64 = 10_000_000;
/// In larger data, only exact copies are looked for.
const MAX_NEAR_IMAGES: u64 = 100_000;
const MAX_NEAR_SMALL_IMAGES: u64 = 20_000;
const SMALL_IMAGE_PIXELS: usize = 64 * 64;
const MAX_NEAR_TEXTS: u64 = 1_000_000;
const MAX_NEAR_TEXT_BYTES: u64 = 1 << 30;

/// Two samples that are copies.
pub(super) struct Link {
    pub samples: [u32; 2],
    /// Up to 1, for exact copies.
    pub similarity: f32,
}

impl Link {
    /// Whether it is closer than two pictures of one thing, or two sentences of one pattern, tend to be.
    pub fn is_sure(&self) -> bool {
        self.similarity >= 0.9
    }
}

/// How closely samples are looked at.
#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Nothing,
    FileNames,
    Exact,
    Near,
}

impl Depth {
    fn of(parts: &[&Part]) -> Result<Self> {
        let samples: u64 = parts.iter().map(|part| part.len()).sum();
        let mut bytes: u64 = parts.iter().map(|part| part.mean_block_bytes() * part.pieces.len() as u64).sum();
        let mut is_remote = parts.iter().any(|part| is_url(part.schema.name.as_ref()));
        let is_large = |bytes, is_remote| bytes > if is_remote { MAX_REMOTE_BYTES } else { MAX_LOCAL_BYTES };
        if samples > MAX_SAMPLES || is_large(bytes, is_remote) {
            return Ok(Self::Nothing);
        }
        for part in parts.iter().filter(|part| part.lists_files) {
            let size = |cells: Option<&[Value<'_>]>| match cells {
                Some([Value::File(file)]) => (file.len(), is_url(file.name().as_ref())),
                _ => (0, false),
            };
            let add = |(len, is_url): (u64, bool)| (bytes, is_remote) = (bytes + len, is_remote || is_url);
            part.map_rows(None, 1, || (), |(), row| Ok(size(row.cells)), add)?;
        }
        let is_near = match parts[0].schema.input {
            _ if is_large(bytes, is_remote) => return Ok(Self::FileNames),
            Input::Images { size: Some([height, width, _]), .. } if height * width <= SMALL_IMAGE_PIXELS => {
                samples <= MAX_NEAR_SMALL_IMAGES
            }
            Input::Images { .. } => samples <= MAX_NEAR_IMAGES,
            Input::Text { .. } => samples <= MAX_NEAR_TEXTS && bytes <= MAX_NEAR_TEXT_BYTES,
            _ => true,
        };
        Ok(if is_near { Self::Near } else { Self::Exact })
    }
}

/// What is kept of a sample. A bad one has nothing, and is reported when it is read in earnest.
#[derive(Default)]
struct Signature {
    hash: Option<u64>,
    /// A hash of the name of the file that it was made from.
    source: Option<u64>,
    words: Option<texts::Words>,
    thumbnail: Option<Box<Thumbnail>>,
    pixels: usize,
}

impl Signature {
    fn new(cells: &[Value<'_>], input: &Input, depth: Depth, resizer: &mut Resizer) -> Result<Self> {
        match (input, cells) {
            (Input::Images { .. }, [cell]) => Self::of_image(cell, depth, resizer),
            (Input::Text { .. }, [Value::Text(text)]) => {
                let (hash, words) = texts::signature(text);
                Ok(Self { hash: Some(hash), words: words.filter(|_| depth == Depth::Near), ..Self::default() })
            }
            (Input::Text { .. }, [Value::Names(words)]) => {
                let (hash, words) = texts::signature(words);
                Ok(Self { hash: Some(hash), words: words.filter(|_| depth == Depth::Near), ..Self::default() })
            }
            // A pair is the same either way round.
            (Input::Texts { .. }, [Value::Text(first), Value::Text(second), ..]) => {
                let [first, second] = [first, second].map(|text| texts::signature(text).0);
                Ok(Self { hash: Some(hash::combined([first.min(second), first.max(second)])), ..Self::default() })
            }
            _ => {
                let mut is_whole = true;
                let hashes = cells.iter().map(hash::of_cell).inspect(|hash| is_whole &= hash.is_some());
                let hash = hash::combined(hashes.flatten());
                Ok(Self { hash: is_whole.then_some(hash), ..Self::default() })
            }
        }
    }

    fn of_image(cell: &Value<'_>, depth: Depth, resizer: &mut Resizer) -> Result<Self> {
        let source = if let Value::File(file) = cell { images::roboflow_source(file.name()) } else { None };
        let mut signature = Self { source, ..Self::default() };
        if depth == Depth::FileNames {
            return Ok(signature);
        }
        let mut decoded = None;
        match cell.file() {
            Ok(file) => {
                signature.hash = (!file.is_empty()).then(|| hash::of_bytes(&file));
                decoded = (depth == Depth::Near).then(|| guarded(|| Image::decode(&file, "")).ok()).flatten();
            }
            Err(CellError::Read(error)) if !error.is_bad_input() => return Err(error),
            Err(_) => signature.hash = raw_image(cell).map(|image| hash::of_bytes(image.pixels)),
        }
        if let Some(image) = decoded.as_ref().map(Image::view).or(raw_image(cell)).filter(|_| depth == Depth::Near) {
            signature.pixels = image.height * image.width;
            signature.thumbnail = images::thumbnail(resizer, image).map(Box::new);
        }
        Ok(signature)
    }
}

/// Links each sample with the first that has its key. The keys are sorted.
pub(super) fn equal_keys(keys: &[(u64, u32)]) -> impl Iterator<Item = [u32; 2]> {
    keys.chunk_by(|a, b| a.0 == b.0).flat_map(|equal| equal[1..].iter().map(|other| [equal[0].1, other.1]))
}

/// The copies among some parts' samples, which are numbered through.
#[derive(Default)]
pub(super) struct Copies {
    /// The likest first.
    pub links: Vec<Link>,
    /// What was not looked for, or does not count.
    pub caveat: Option<&'static str>,
}

impl Copies {
    pub fn find(parts: &[&Part], threads: usize) -> Result<Self> {
        let depth = Depth::of(parts)?;
        let caveat = match depth {
            Depth::Nothing => return Ok(Self::none("the data is too large to look for copies of a sample")),
            Depth::FileNames => Some("the data is so large that copies are told only by their files' names"),
            Depth::Exact => Some("the data is so large that only exact copies are looked for"),
            Depth::Near => None,
        };
        let (mut hashes, mut sources, mut texts, mut images) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut sample, mut pixels) = (0u32, 0);
        for part in parts {
            let keep = |signature: Signature| {
                hashes.extend(signature.hash.map(|hash| (hash, sample)));
                sources.extend(signature.source.map(|source| (source, sample)));
                texts.extend(signature.words.map(|words| (sample, words)));
                images.extend(signature.thumbnail.map(|thumbnail| (sample, *thumbnail)));
                (sample, pixels) = (sample + 1, pixels + signature.pixels);
            };
            let sign = |resizer: &mut Resizer, cells: Option<&[Value<'_>]>| match cells {
                Some(cells) => Signature::new(cells, &part.schema.input, depth, resizer),
                None => Ok(Signature::default()),
            };
            part.map_rows(None, threads, Resizer::new, |resizer, row| sign(resizer, row.cells), keep)?;
        }
        hashes.sort_unstable();
        sources.sort_unstable();
        let has_numbers = matches!(parts[0].schema.input, Input::Features { .. } | Input::Arrays { .. });
        if has_numbers && discrete::repeats_by_chance(parts[0], &hashes, threads)? {
            return Ok(Self::none(
                "the columns have so few values that equal rows are no copies, and lie on both sides",
            ));
        }

        let mut is_first = vec![true; sample as usize];
        equal_keys(&hashes).for_each(|[_, later]| is_first[later as usize] = false);
        texts.retain(|(sample, _)| is_first[*sample as usize]);
        images.retain(|(sample, _)| is_first[*sample as usize]);
        let exact = equal_keys(&hashes).chain(equal_keys(&sources));
        let mut links = Vec::from_iter(exact.map(|samples| Link { samples, similarity: 1.0 }));
        links.extend(texts::links(&texts, threads)?);
        links.extend(images::links(&images, pixels, threads)?);
        links.sort_by(|a, b| b.similarity.total_cmp(&a.similarity));
        Ok(Self { links, caveat })
    }

    fn none(caveat: &'static str) -> Self {
        Self { links: Vec::new(), caveat: Some(caveat) }
    }

    /// The copies among the first samples that `are_kept`, which are numbered anew.
    pub fn among(mut self, are_kept: &[bool]) -> Self {
        let mut next = 0..;
        let numbers = Vec::from_iter(are_kept.iter().map(|&is_kept| if is_kept { next.next() } else { None }));
        self.links.retain_mut(|link| {
            let [a, b] = link.samples.map(|sample| numbers.get(sample as usize).copied().flatten());
            a.zip(b).map(|pair| link.samples = pair.into()).is_some()
        });
        self
    }

    /// These groups, joined wherever they share a copy.
    pub fn joining(&self, mut groups: UnionFind) -> UnionFind {
        self.links.iter().for_each(|link| _ = groups.join(link.samples));
        groups
    }
}
