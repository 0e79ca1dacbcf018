//! From a tag for each word to entities, by the rules of CoNLL's scorer and of seqeval.

use std::collections::BTreeSet;
use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Outside,
    Begin,
    Inside,
    End,
    Single,
}

/// The tags that `labels` lack although they have both the prefix and the type, such as `I-product` beside `B-product`.
pub(super) fn absent_siblings(labels: &[String]) -> Vec<String> {
    let is_prefix = |prefix: &str| prefix.len() == 2 && prefix.starts_with(['B', 'I', 'M', 'E', 'L', 'S', 'U']);
    let split = labels.iter().filter_map(|label| label.split_at_checked(label.find(['-', '_'])? + 1));
    let (mut prefixes, types): (BTreeSet<_>, BTreeSet<_>) = split.filter(|(prefix, _)| is_prefix(prefix)).unzip();
    // Data whose entities all have one word has no `I-` at all.
    prefixes.extend(prefixes.contains("B-").then_some("I-"));
    let known = BTreeSet::from_iter(labels);
    let all = prefixes.iter().flat_map(|prefix| types.iter().map(move |ty| format!("{prefix}{ty}")));
    all.filter(|tag| !known.contains(tag)).collect()
}

/// What each class says about its word.
#[derive(Clone)]
pub(super) struct Scheme(Vec<(Place, String)>);

impl Scheme {
    /// A tag with no prefix goes on with its entity if there is an `O`. Else each word is one, as with parts of speech.
    pub fn new(labels: &[String]) -> Self {
        let bare = if labels.iter().any(|label| label == "O") { Place::Inside } else { Place::Single };
        let read = |label: &String| {
            let (prefix, ty) =
                label.split_once(['-', '_']).filter(|(prefix, _)| prefix.len() == 1).unwrap_or((label, "_"));
            match prefix {
                "O" => (Place::Outside, String::new()),
                "B" => (Place::Begin, ty.into()),
                "I" | "M" => (Place::Inside, ty.into()),
                "E" | "L" => (Place::End, ty.into()),
                "S" | "U" => (Place::Single, ty.into()),
                _ => (bare, label.clone()),
            }
        };
        let has_prefixes =
            labels.iter().any(|label| ["B", "I"].contains(&label.split(['-', '_']).next().unwrap_or_default()));
        let plain = |label: &String| if label == "O" { read(label) } else { (bare, label.clone()) };
        Self(labels.iter().map(|label| if has_prefixes { read(label) } else { plain(label) }).collect())
    }

    /// Each entity's type and words.
    pub fn entities(&self, classes: &[usize]) -> Vec<(&str, Range<usize>)> {
        let (mut found, mut is_open) = (Vec::<(&str, Range<usize>)>::new(), false);
        for (word, (place, ty)) in classes.iter().map(|&class| &self.0[class]).enumerate() {
            match found.last_mut() {
                _ if *place == Place::Outside => {}
                Some((last, words)) if is_open && last == ty && matches!(place, Place::Inside | Place::End) => {
                    words.end += 1
                }
                _ => found.push((ty, word..word + 1)),
            }
            is_open = matches!(place, Place::Begin | Place::Inside);
        }
        found
    }
}
