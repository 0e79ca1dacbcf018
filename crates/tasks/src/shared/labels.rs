//! The names of classes.

use std::collections::{HashMap, HashSet};

/// The names of the classes that came with a model.
#[derive(Clone, Debug)]
pub struct OwnLabels {
    /// In the order of the model's outputs.
    pub names: Vec<String>,
    /// Where they are from.
    pub source: String,
}

impl OwnLabels {
    /// The names, if they are as many as the model's classes. Says so in the log.
    pub(crate) fn for_classes(&self, count: usize) -> Option<&[String]> {
        let Self { names, source } = self;
        // A list that is numbered from 1 has a bare number in its first place.
        let names = if names.len() == count + 1 && names[0] == "0" { &names[1..] } else { names };
        if names.len() == count {
            tracing::info!("labels: the model's {count} classes are named in {source}");
        } else {
            tracing::info!(
                "labels: the {} names in {source} are not used for the model's {count} outputs",
                names.len()
            );
        }
        Some(names).filter(|names| names.len() == count)
    }
}

/// A class's name, or else its number.
pub(crate) fn label(labels: &[String], class: usize) -> String {
    labels.get(class).cloned().unwrap_or_else(|| class.to_string())
}

pub(crate) fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|class| class.to_string()).collect()
}

pub(crate) fn is_numbered(labels: &[String]) -> bool {
    labels.iter().enumerate().all(|(class, label)| *label == class.to_string())
}

/// The names that came with a model, spelt as the data spells the same classes.
pub(crate) fn respelt(own: &[String], data: &[String]) -> Vec<String> {
    let plain = |name: &str| name.trim().to_lowercase().replace(['_', '-'], " ");
    let (exact, taken): (HashSet<&String>, HashSet<&String>) = (data.iter().collect(), own.iter().collect());
    let mut spare: HashMap<String, &String> =
        data.iter().filter(|name| !taken.contains(name)).map(|name| (plain(name), name)).collect();
    let respelt = own.iter().map(|name| {
        // ImageNet's names are lists of synonyms.
        let forms = [&name[..]].into_iter().chain(name.split(',').next());
        let other = forms.filter(|_| !exact.contains(name)).find_map(|form| spare.remove(&plain(form)));
        other.unwrap_or(name).clone()
    });
    let respelt = Vec::from_iter(respelt);
    // COCO's classes also go by other words, such as `motorbike`, in a list that is otherwise the same.
    let differing = Vec::from_iter(respelt.iter().zip(data).filter(|(own, other)| own != other));
    let are_synonyms = 10 * differing.len() <= data.len() && differing.iter().all(|(own, _)| !exact.contains(own));
    if own.len() == data.len() && are_synonyms { data.to_vec() } else { respelt }
}
