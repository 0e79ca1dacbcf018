//! Which class each of a detector's labels stands for.

use std::collections::HashSet;

use onnxfit_coco::Category;

use super::parts::Parts;
use crate::detect::Classes;
use crate::shared::labels::respelt;
use crate::{HeadChoice, Job, Result};

/// What torchvision calls the label 0.
const BACKGROUND: &str = "__background__";

/// The labels that the trained model will have.
pub struct Labels {
    pub names: Vec<String>,
    /// If its class layers are to be replaced: for each label, the old one whose weights it takes over, if any.
    pub inherited: Option<Vec<Option<usize>>>,
}

fn after_background(names: &[String]) -> Vec<String> {
    [&[BACKGROUND.to_owned()], names].concat()
}

impl Labels {
    pub fn choose(job: &Job, parts: &Parts) -> Result<Self> {
        let (request, count, model) = (job.request, parts.classes(), job.opened.network.model());
        let target = job.description().target.as_ref();
        let names = target.map(|target| target.labels()).unwrap_or_default();
        let has_objects = |name: &String| {
            target.iter().flat_map(|target| &target.classes).any(|one| one.name == *name && one.count > 0)
        };
        let can_lead = |names: &[String]| !parts.has_softmax() || !names.first().is_some_and(has_objects);
        // A list may or may not start with a name for the label 0.
        let as_they_are = |names: &[String]| match count.checked_sub(names.len()) {
            Some(0) if can_lead(names) => Some(names.to_vec()),
            Some(1) => Some(after_background(names)),
            _ => None,
        };
        let stored =
            job.opened.stored.as_ref().map(|stored| stored.labels.clone()).filter(|labels| labels.len() == count);
        let known = stored.or_else(|| {
            let own = job.own_labels.as_ref()?;
            as_they_are(&respelt(own.for_classes(count).or_else(|| own.for_classes(count - 1))?, &names))
        });
        let classes =
            |categories| Classes { categories, is_ordered: job.description().form == onnxfit_data::Form::Yolo };

        let kept = match (request.head, &request.labels, &known) {
            (HeadChoice::New, ..) => None,
            (HeadChoice::Keep, Some(given), _) => as_they_are(given),
            (_, Some(given), _) => as_they_are(given).filter(|given| known.as_ref().is_none_or(|known| known == given)),
            (HeadChoice::Keep, None, Some(known)) => Some(known.clone()),
            (HeadChoice::Keep, None, None) => {
                as_they_are(&names).or(classes(job.part.truth(&names)?.categories().to_vec()).by_id(Some(count)))
            }
            (_, None, Some(known)) => {
                let own = &known[usize::from(!names.contains(&known[0]))..];
                (HashSet::<&String>::from_iter(own) == HashSet::from_iter(&names)).then(|| known.clone())
            }
            (_, None, None) => as_they_are(&names),
        };
        if let Some(names) = kept.filter(|kept| can_lead(kept)) {
            return Ok(Self { names, inherited: None });
        } else if request.head == HeadChoice::Keep {
            return Err(model.refusal(format!(
                "it has {count} labels, of which 0 is the background, and they cannot be matched with the data's {} \
                 classes; name them with --labels",
                names.len()
            )));
        }

        let names = match &request.labels {
            Some(given) if given.first().is_some_and(|first| !names.contains(first)) => given.clone(),
            Some(given) => after_background(given),
            None => {
                let categories = names.iter().zip(0..).map(|(name, position)| Category::new(position, name.clone()));
                let mut sorted = classes(categories.collect()).for_new_layer();
                sorted.retain(|name| name != BACKGROUND);
                after_background(&sorted)
            }
        };
        let old = |(label, name): (usize, &String)| match request.head {
            HeadChoice::New => None,
            _ if label == 0 && parts.has_softmax() => Some(0),
            _ => known.as_ref()?.iter().position(|old| old == name),
        };
        let inherited = Vec::from_iter(names.iter().enumerate().map(old));
        let (new, carried) = (names.len() - 1, inherited[1..].iter().flatten().count());
        tracing::info!(
            "head: new class layers, for 1 + {new} labels in place of {count}; {carried} classes keep their weights"
        );
        Ok(Self { names, inherited: Some(inherited) })
    }
}
