//! Texts that differ only in case, spacing and punctuation, or in a few words of many.

use unicode_normalization::UnicodeNormalization;

use super::{Link, UnionFind, hash};
use crate::Result;
use crate::dataset::ordered_map::in_order_on;
use crate::rng::mix;

/// In a shorter text, one word is too much of the meaning.
const MIN_WORDS: usize = 8;
/// Later words are not compared. Few models read them.
const MAX_WORDS: usize = 512;
/// Texts are sorted by their MinHashes in so many ways, and each is compared with the next few.
const SORTS: u64 = 16;
const NEIGHBOURS: usize = 4;

/// A hash of each word.
pub(super) type Words = Box<[u16]>;

/// A hash of a text's letters and digits, and its words if it is long enough to have near copies.
pub(super) fn signature(text: &str) -> (u64, Option<Words>) {
    let lower =
        if text.is_ascii() { text.to_ascii_lowercase() } else { text.nfkc().collect::<String>().to_lowercase() };
    // In scripts with no spaces, each character counts as a word.
    let runs = lower.split(|c: char| !c.is_alphanumeric());
    let words = Vec::from_iter(runs.flat_map(|run| run.split_inclusive(|c| c >= '\u{2e80}')));
    let letters = if words.is_empty() { lower.trim().to_owned() } else { words.concat() };
    let hashes = words.iter().take(MAX_WORDS).map(|word| hash::of_bytes(word.as_bytes()) as u16);
    (hash::of_bytes(letters.as_bytes()), (words.len() >= MIN_WORDS).then(|| hashes.collect()))
}

/// Four MinHashes of a text's words, or of its pairs of words, which tell apart texts of a small vocabulary.
fn min_hashes(words: &[u16], sort: u64) -> u64 {
    let mut least = [u16::MAX; 4];
    for shingle in words.windows(1 + sort as usize % 2) {
        let bits = mix(shingle.iter().fold(sort + 1, |bits, &word| (bits << 16) | u64::from(word)));
        least = std::array::from_fn(|at| least[at].min((bits >> (16 * at)) as u16));
    }
    least.iter().fold(0, |key, &part| (key << 16) | u64::from(part))
}

/// The edit distance, if it is at most `limit`, by following the diagonals of its table (Ukkonen).
fn distance(a: &[u16], b: &[u16], limit: usize) -> Option<usize> {
    if a.len().abs_diff(b.len()) > limit {
        return None;
    }
    // How far into `a` each diagonal has come. On the diagonal `d`, `a[i]` meets `b[i + d - middle]`.
    let middle = limit + 1;
    let mut reach: Vec<Option<usize>> = vec![None; 2 * middle + 1];
    for edits in 0..=limit {
        let before = reach.clone();
        for diagonal in middle - edits..=middle + edits {
            let onward = |at: Option<usize>| at.map(|at| at + 1);
            let starts = [(edits == 0).then_some(0), before[diagonal - 1], before[diagonal]];
            let starts = starts.into_iter().chain([before[diagonal], before[diagonal + 1]].map(onward)).flatten();
            let is_inside = |&at: &usize| at <= a.len() && (middle..=middle + b.len()).contains(&(at + diagonal));
            reach[diagonal] = starts.filter(is_inside).max().map(|at| {
                at + a[at..].iter().zip(&b[at + diagonal - middle..]).take_while(|(own, other)| own == other).count()
            });
        }
        if reach[middle + b.len() - a.len()] == Some(a.len()) {
            return Some(edits);
        }
    }
    None
}

fn similarity(a: &[u16], b: &[u16]) -> Option<f32> {
    let words = a.len().max(b.len());
    let limit = if words < 12 { 1 } else { (words / 10).clamp(2, 16) };
    Some(1.0 - distance(a, b, limit)? as f32 / words as f32)
}

/// Links each text, given after its sample's number, with its near copies.
pub(super) fn links(texts: &[(u32, Words)], threads: usize) -> Result<Vec<Link>> {
    let near_in = |(): &mut (), &sort: &u64| {
        let mut order = Vec::from_iter(texts.iter().zip(0u32..).map(|((_, words), at)| (min_hashes(words, sort), at)));
        order.sort_unstable();
        let mut found = Vec::new();
        for (place, &(key, a)) in order.iter().enumerate() {
            let next = order[place + 1..].iter().take(NEIGHBOURS).take_while(|(other, _)| other >> 32 == key >> 32);
            let near = |&(_, b): &(u64, u32)| Some(([a, b], similarity(&texts[a as usize].1, &texts[b as usize].1)?));
            found.extend(next.filter_map(near));
        }
        Ok(found)
    };
    let (mut links, mut groups) = (Vec::new(), UnionFind::new(texts.len()));
    let keep = |found: Vec<([u32; 2], f32)>| {
        let new = found.into_iter().filter(|(pair, _)| groups.join(*pair));
        links.extend(new.map(|(pair, similarity)| Link { samples: pair.map(|at| texts[at as usize].0), similarity }));
        Ok(())
    };
    in_order_on(threads, &Vec::from_iter(0..SORTS), || (), near_in, keep)?;
    Ok(links)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;

    fn levenshtein(a: &[u16], b: &[u16]) -> usize {
        let mut row = Vec::from_iter(0..=b.len());
        for (i, own) in a.iter().enumerate() {
            let above = row.clone();
            row[0] = i + 1;
            for (j, other) in b.iter().enumerate() {
                row[j + 1] = (above[j] + usize::from(own != other)).min(above[j + 1] + 1).min(row[j] + 1);
            }
        }
        row[b.len()]
    }

    proptest::proptest! {
        #[test]
        fn the_bounded_distance_is_levenshteins(a in vec(0u16..3, 0..9), b in vec(0u16..3, 0..9), limit in 0usize..6) {
            assert_eq!(super::distance(&a, &b, limit), Some(levenshtein(&a, &b)).filter(|&edits| edits <= limit));
        }
    }
}
