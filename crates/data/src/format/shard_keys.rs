//! Where the name of a shard's member ends its sample's key.

use std::collections::{BTreeSet, HashMap};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyEnd {
    /// WebDataset's rule, by which `a.seg.png` belongs with `a.jpg`.
    FirstDot,
    /// For keys with dots, such as `09.15.png` and `09.15.cls`.
    LastDot,
}

impl KeyEnd {
    /// The key and the extension, which includes any `.gz`.
    pub fn split(self, path: &str) -> Option<(&str, &str)> {
        let start = path.rfind('/').map_or(0, |slash| slash + 1);
        let name = &path[start..];
        let last = || name.strip_suffix(".gz").and_then(|name| name.rfind('.')).or(name.rfind('.'));
        let dot = start + if self == Self::FirstDot { name.find('.') } else { last() }?;
        Some((&path[..dot], &path[dot + 1..]))
    }

    /// Each key's kinds of member.
    fn samples(self, paths: &[String]) -> HashMap<&str, BTreeSet<String>> {
        let mut samples = HashMap::<_, BTreeSet<_>>::new();
        for (key, extension) in paths.iter().filter_map(|path| self.split(path)) {
            let kind =
                if self == Self::LastDot && crate::images::is_image_name(extension) { "image" } else { extension };
            samples.entry(key).or_default().insert(kind.to_ascii_lowercase());
        }
        samples
    }

    /// The last dot, if that gives like samples, and the first gives unlike ones or takes numbers for fields.
    pub fn of(paths: &[String]) -> Self {
        let (by_first, by_last) = (Self::FirstDot.samples(paths), Self::LastDot.samples(paths));
        let mut counts = HashMap::<_, usize>::new();
        by_last.values().for_each(|kinds| *counts.entry(kinds).or_default() += 1);
        let Some((_, usual)) = counts.into_iter().map(|(kinds, count)| (count, kinds)).max() else {
            return Self::FirstDot;
        };
        let are_alike = [true, false].into_iter().all(|is_plain| {
            let samples = || by_last.iter().filter(|(key, _)| by_first.contains_key(*key) == is_plain);
            2 * samples().filter(|(_, kinds)| *kinds == usual).count() >= samples().count()
        });
        let is_numbered = |kind: &String| kind.contains('.') && kind.starts_with(|c: char| c.is_ascii_digit());
        let first = by_first.values().next();
        let has_fields = by_first.values().all(|kinds| Some(kinds) == first && !kinds.iter().any(is_numbered))
            && (by_first.len() > 1 || usual.len() == 1);
        if are_alike && !has_fields { Self::LastDot } else { Self::FirstDot }
    }
}
