//! Finds the near copies among images, without comparing all pairs of a large set.

use std::collections::HashSet;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};

use super::thumbnail::{SIDE, Thumbnail};
use super::{Link, UnionFind, hash};
use crate::dataset::class_folders::is_plain;
use crate::dataset::ordered_map::in_order_on;
use crate::images::View;
use crate::{Result, Rng};

/// Up to so many images, each is compared with all. More go into a forest of random projection trees.
const ALL_PAIRS: usize = 4096;
const TREES: u64 = 8;
const LEAF: usize = 256;
/// Each image is aligned with at most so many of those whose spectra are likest, and at least this alike.
const CANDIDATES: usize = 4;
const MIN_SPECTRAL_SIMILARITY: f32 = 0.55;
/// An image's likest may all be its sure copies, so groups look again beyond themselves.
const ROUNDS: usize = 3;
/// Small images train fast, so beyond a fixed number there is one alignment in a round for so many pixels.
const FREE_ALIGNMENTS: usize = 12_000;
const PIXELS_PER_ALIGNMENT: usize = 8192;

pub(super) fn thumbnail(resizer: &mut Resizer, image: View<'_>) -> Option<Thumbnail> {
    fn shrink<P: PixelTrait>(resizer: &mut Resizer, image: View<'_>, into: &mut [u8]) -> Option<()> {
        let source = TypedImageRef::<P>::from_buffer(image.width as u32, image.height as u32, image.pixels).ok()?;
        let mut into = TypedImage::<P>::from_buffer(SIDE as u32, SIDE as u32, into).ok()?;
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
        resizer.resize_typed(&source, &mut into, &options).ok()
    }
    let mut pixels = vec![0; SIDE * SIDE * image.channels];
    let shrink = if image.channels == 1 { shrink::<U8> } else { shrink::<U8x3> };
    shrink(resizer, image, &mut pixels)?;
    Thumbnail::new(&pixels)
}

/// A hash of the original's name, for one of Roboflow's augmented copies: `name_jpg.rf.HASH.jpg`.
pub(super) fn roboflow_source(path: &str) -> Option<u64> {
    let mut names = path.rsplit(['/', '\\']);
    let (source, _) = names.next()?.rsplit_once(".rf.")?;
    // Each class's folder may have its own `1.jpg`.
    let class = names.next().filter(|folder| !is_plain(folder)).unwrap_or_default();
    Some(hash::of_bytes(format!("{class}/{source}").as_bytes()))
}

/// Images cut into leaves, in which like spectra tend to meet.
struct Tree {
    leaves: Vec<Vec<u32>>,
    leaf_of: Vec<u32>,
}

impl Tree {
    fn new(images: &[(u32, Thumbnail)], leaf: usize, seed: u64) -> Self {
        let mut tree = Self { leaves: Vec::new(), leaf_of: vec![0; images.len()] };
        let (mut rng, mut open) = (Rng::keyed(&[seed]), vec![Vec::from_iter(0..images.len() as u32)]);
        while let Some(members) = open.pop() {
            if members.len() <= leaf {
                members.iter().for_each(|&at| tree.leaf_of[at as usize] = tree.leaves.len() as u32);
                tree.leaves.push(members);
                continue;
            }
            // Between two members, the direction follows the data.
            let [a, b] = [(); 2].map(|()| &images[members[rng.below(members.len())] as usize].1.spectrum);
            let side = |at: u32| {
                let own = &images[at as usize].1.spectrum;
                own.similarity(a).0 - own.similarity(b).0
            };
            let mut sides = Vec::from_iter(members.iter().map(|&at| (side(at), at)));
            sides.sort_by(|a, b| a.0.total_cmp(&b.0));
            open.extend(sides.chunks(sides.len().div_ceil(2)).map(|half| half.iter().map(|own| own.1).collect()));
        }
        tree
    }
}

/// The images outside its group that are likest to this one, as pairs in order.
fn candidates(images: &[(u32, Thumbnail)], forest: &[Tree], roots: &[u32], at: u32) -> Vec<(f32, [u32; 2])> {
    let (own, mut best) = (&images[at as usize].1.spectrum, Vec::<(f32, [u32; 2])>::new());
    let leaves = forest.iter().flat_map(|tree| &tree.leaves[tree.leaf_of[at as usize] as usize]);
    for &other in leaves.filter(|&&other| roots[other as usize] != roots[at as usize]) {
        let (similarity, _) = own.similarity(&images[other as usize].1.spectrum);
        let (least, pair) = (best.get(CANDIDATES - 1), [at.min(other), at.max(other)]);
        if similarity > least.map_or(MIN_SPECTRAL_SIMILARITY, |own| own.0) && best.iter().all(|own| own.1 != pair) {
            best.insert(best.partition_point(|own| own.0 >= similarity), (similarity, pair));
            best.truncate(CANDIDATES);
        }
    }
    best
}

/// What `work` gives for each item, in order.
fn flat_map<Item: Sync, Found: IntoIterator<Item: Send>>(
    threads: usize,
    items: &[Item],
    work: impl Fn(&Item) -> Found + Sync,
) -> Result<Vec<Found::Item>> {
    let mut all = Vec::new();
    let keep = |found: Vec<_>| {
        all.extend(found);
        Ok(())
    };
    let runs = Vec::from_iter(items.chunks(64));
    in_order_on(threads, &runs, || (), |(), run| Ok(run.iter().flat_map(&work).collect()), keep)?;
    Ok(all)
}

/// Links each image, given after its sample's number, with its near copies. The originals have `pixels` in all.
pub(super) fn links(images: &[(u32, Thumbnail)], pixels: usize, threads: usize) -> Result<Vec<Link>> {
    let (trees, leaf) = if images.len() <= ALL_PAIRS { (1, ALL_PAIRS) } else { (TREES, LEAF) };
    let forest = Vec::from_iter((0..trees).map(|seed| Tree::new(images, leaf, seed)));
    let (mut links, mut groups, mut tried) = (Vec::new(), UnionFind::new(images.len()), HashSet::new());
    let mut seekers = Vec::from_iter(0..images.len() as u32);
    for _ in 0..ROUNDS {
        let roots = Vec::from_iter((0..images.len() as u32).map(|at| groups.root(at)));
        let mut pairs = flat_map(threads, &seekers, |&at| candidates(images, &forest, &roots, at))?;
        pairs.sort_by(|a, b| b.0.total_cmp(&a.0));
        let pairs = pairs.into_iter().map(|(_, pair)| pair).filter(|pair| tried.insert(*pair));
        let pairs = Vec::from_iter(pairs.take(FREE_ALIGNMENTS.max(pixels / PIXELS_PER_ALIGNMENT)));
        let align = |&[a, b]: &[u32; 2]| Some(([a, b], images[a as usize].1.similarity(&images[b as usize].1)?));
        let mut grown = Vec::new();
        for (pair, similarity) in flat_map(threads, &pairs, align)? {
            let link = Link { samples: pair.map(|at| images[at as usize].0), similarity };
            grown.extend((link.is_sure() && groups.join(pair)).then_some(pair[0]));
            links.push(link);
        }
        let grown: HashSet<u32> = grown.into_iter().map(|at| groups.root(at)).collect();
        seekers = (0..images.len() as u32).filter(|&at| grown.contains(&groups.root(at))).collect();
    }
    Ok(links)
}
