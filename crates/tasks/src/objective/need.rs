//! How many outputs a data set calls for, under which names, and whether the model's head has them.

use onnxfit_data::TargetSummary;

use super::{HeadChoice, Request, are_shares, classes_in};
use crate::feed::without_ones;
use crate::labels::{Found, Known};
use crate::{Error, Result, Task};

/// What the data asks of a head.
pub(super) struct Need {
    pub outputs: usize,
    pub labels: Vec<String>,
    pub is_met: bool,
}

pub(super) fn one_label_need(
    file: &str,
    target: &TargetSummary,
    known: Known,
    is_array: bool,
    request: &Request,
) -> Result<Need> {
    let refuse = |cause: String| Err(Error::Mismatch(format!("{file}: the target `{}` {cause}", target.name)));
    let (found, is_kept) = (Found::new(&target.classes), request.head == HeadChoice::Keep);
    let for_this_head = match &request.labels {
        Some(given) => Some(given.clone())
            .filter(|given| given.len() == known.count && (is_kept || known.names.is_empty() || known.names == given)),
        None if target.classes.is_empty() && are_shares(target) && known.count == 2 => Some(Vec::new()),
        None if target.classes.is_empty() => {
            return refuse("holds real values, not classes; try --task regress".into());
        }
        None if is_kept => found.forced(known, is_array),
        None if request.head == HeadChoice::New => Some(found.names()).filter(|names| names.len() == known.count),
        None => found.matching(known),
    };
    let is_met = for_this_head.is_some();
    if is_met && is_kept && request.labels.is_none() && known.names.is_empty() && target.range.is_none() {
        let (count, outputs) = (found.names().len(), known.count);
        let taken = if count < outputs { "as its first" } else { "to be in its order" };
        tracing::warn!(
            "the model does not name its {outputs} classes, so the data's {count} are taken {taken}; --labels names them"
        );
    }
    let labels = for_this_head.or(request.labels.clone()).unwrap_or_else(|| found.names());
    if !is_met && is_kept {
        return refuse(format!("has {} classes, but the model has {}", labels.len(), known.count));
    } else if !is_met && labels.len() < 2 {
        return refuse("has fewer than two classes, so there is nothing to tell apart".into());
    }
    Ok(Need { outputs: labels.len(), labels, is_met })
}

/// For real values, multi-hot rows and a class at each position.
pub(super) fn array_need(task: Task, target: &TargetSummary, output: &[usize], request: &Request) -> Need {
    let labels = request.labels.clone().filter(|_| task == Task::Classify).unwrap_or_default();
    let (wanted, given) = (without_ones(&target.shape), without_ones(output));
    if task == Task::Classify && given.len() == wanted.len() + 1 {
        let classes = (target.range.map_or(0.0, |(_, greatest)| greatest) as usize).saturating_add(1).max(2);
        let has = classes_in(target, output);
        // Far more classes than the model has, such as 255 for "no label", are a mistake for the loader to report.
        let is_met = if labels.is_empty() { classes <= has || classes > 10 * has } else { labels.len() == has };
        return Need { outputs: if labels.is_empty() { classes } else { labels.len() }, labels, is_met };
    }
    Need {
        outputs: wanted.first().copied().unwrap_or(1),
        labels,
        is_met: wanted == given || given.len().max(wanted.len()) > 1,
    }
}
