//! How many outputs a data set calls for, under which names, and whether the model's head has them.

use onnxfit_data::TargetSummary;

use super::classes::{DataClasses, ModelClasses};
use crate::shared::feed::without_ones;
use crate::shared::head_fit::{Need, are_shares, classes_in};
use crate::{Error, HeadChoice, Result};

/// For one class in each sample. `given` are the names of `--labels`.
pub(super) fn one_label_need(
    file: &str,
    target: &TargetSummary,
    known: ModelClasses,
    is_array: bool,
    (given, head): (Option<&Vec<String>>, HeadChoice),
) -> Result<(Need, Vec<String>)> {
    let refuse = |cause: String| Err(Error::input(format!("{file}: the target `{}` {cause}", target.name)));
    let (found, is_kept) = (DataClasses::new(&target.classes), head == HeadChoice::Keep);
    let for_this_head = match given {
        Some(given) => Some(given.clone())
            .filter(|given| given.len() == known.count && (is_kept || known.names.is_empty() || known.names == given)),
        None if target.classes.is_empty() && are_shares(target) && known.count == 2 => Some(Vec::new()),
        None if target.classes.is_empty() => {
            return refuse("holds real values, not classes; try --task regress".into());
        }
        None if is_kept => found.forced(known, is_array),
        None if head == HeadChoice::New => Some(found.names()).filter(|names| names.len() == known.count),
        None => found.matching(known),
    };
    let is_met = for_this_head.is_some();
    if is_met && is_kept && given.is_none() && known.names.is_empty() && target.range.is_none() {
        let (count, outputs) = (found.names().len(), known.count);
        let taken = if count < outputs { "as its first" } else { "to be in its order" };
        tracing::warn!(
            "the model does not name its {outputs} classes, so the data's {count} are taken {taken}; --labels names them"
        );
    }
    let labels = for_this_head.or(given.cloned()).unwrap_or_else(|| found.names());
    if !is_met && is_kept {
        return refuse(format!("has {} classes, but the model has {}", labels.len(), known.count));
    } else if !is_met && labels.len() < 2 {
        return refuse("has fewer than two classes, so there is nothing to tell apart".into());
    }
    Ok((Need { outputs: labels.len(), is_met }, labels))
}

/// For multi-hot rows, and for a class at each position.
pub(super) fn array_need(target: &TargetSummary, output: &[usize], given: Option<&Vec<String>>) -> (Need, Vec<String>) {
    let labels = given.cloned().unwrap_or_default();
    if without_ones(output).len() != without_ones(&target.shape).len() + 1 {
        return (Need::of_elements(target, output), labels);
    }
    let classes = (target.range.map_or(0.0, |(_, greatest)| greatest) as usize).saturating_add(1).max(2);
    let has = classes_in(target, output);
    // Far more classes than the model has, such as 255 for "no label", are a mistake for the loader to report.
    let is_met = if labels.is_empty() { classes <= has || classes > 10 * has } else { labels.len() == has };
    (Need { outputs: if labels.is_empty() { classes } else { labels.len() }, is_met }, labels)
}
