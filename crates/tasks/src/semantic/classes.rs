//! Which classes a segmenter has, under which names and in which coding, and whether its own head gives them.

use onnxfit_data::dense::MaskCodes;
use serde::Deserialize;

use super::Criterion;
use crate::shared::labels::respelt;
use crate::{Error, HeadChoice, Job, Purpose, Result, Task};

#[derive(Clone)]
pub(super) struct Classes {
    pub codes: MaskCodes,
    pub labels: Vec<String>,
}

impl Classes {
    fn unnamed(codes: MaskCodes) -> Self {
        Self { labels: codes.names(), codes }
    }

    fn are_named(&self) -> bool {
        self.labels != self.codes.names()
    }

    fn stored(job: &Job) -> Option<Self> {
        let stored = job.opened.stored_for_output().filter(|stored| stored.task == Task::Semantic)?;
        let Criterion::CrossEntropy { masks } = Criterion::deserialize(&stored.criterion).ok()?;
        (masks.classes.len() == stored.labels.len()).then(|| Self { codes: masks, labels: stored.labels.clone() })
    }

    /// Those of the data, under the names of `--labels`.
    fn of_data(job: &Job) -> Result<Option<Self>> {
        let data = job.description();
        let Some((codes, target)) =
            data.pairs.as_ref().and_then(|pairs| pairs.masks.as_ref()).zip(data.target.as_ref())
        else {
            return Ok(None);
        };
        let Some(given) = &job.request.labels else {
            return Ok(Some(Self { codes: codes.clone(), labels: target.labels() }));
        };
        // A few masks that a model is scored on may just lack its last class.
        let is_class = |stored: Self| codes.void.iter().any(|void| stored.codes.classes.contains(void));
        let may_name_void = job.purpose == Purpose::Train || Self::stored(job).is_some_and(is_class);
        let fitted = if may_name_void { codes.for_names(given.len()) } else { codes.for_count(given.len()) };
        let mut fitted = fitted.ok_or_else(|| {
            let (path, count) = (job.path, given.len());
            Error::input(format!("--labels names {count} classes, but {path} has {}", shown(codes)))
        })?;
        let labels = fitted.without_void(given);
        if let Some((code, name)) = fitted.classes.iter().zip(&labels).find(|(code, _)| codes.void.contains(code)) {
            tracing::info!("labels: there is one for each value of the masks, so {code} is `{name}` and not void");
        }
        Ok(Some(Self { labels, codes: fitted }))
    }

    /// With the names that came with the model, unless they have others.
    fn or_own_names(mut self, job: &Job) -> Self {
        let own = job.own_labels.as_ref().filter(|_| !self.are_named());
        own.and_then(|own| own.for_classes(self.labels.len())).into_iter().for_each(|own| self.labels = own.to_vec());
        self
    }

    /// Whether two lists of names can stand for the same classes in the same order.
    fn agrees_with(&self, other: &Self) -> bool {
        !self.are_named() || !other.are_named() || respelt(&self.labels, &other.labels) == other.labels
    }
}

fn shown(codes: &MaskCodes) -> String {
    let names = codes.names();
    let more = if names.len() > 12 { ", ..." } else { "" };
    format!("masks of {} classes ({}{more})", names.len(), names[..names.len().min(12)].join(", "))
}

/// The classes, and whether a head that tells `count` classes apart stays.
pub(super) fn choose(job: &Job, count: Option<usize>) -> Result<(Classes, bool)> {
    let (stored, model) =
        (Classes::stored(job).filter(|own| Some(own.labels.len()) == count), job.opened.network.model());
    let data = if job.purpose == Purpose::Predict { None } else { Classes::of_data(job)? };
    let must_stay = job.purpose != Purpose::Train || job.request.head == HeadChoice::Keep;
    let kept = match (count, &data) {
        (None, _) if must_stay => {
            return Err(model.refusal("it gives no class for each pixel; `onnxfit train` puts a decoder on a backbone"));
        }
        (Some(count), _) if must_stay && count > MaskCodes::MAX_CLASSES => {
            return Err(model.refusal(format!("its {count} classes are over the limit of {}", MaskCodes::MAX_CLASSES)));
        }
        (Some(count), None) => Some(for_answers(job, stored, count)?),
        (Some(count), Some(data)) if must_stay => Some(of_head(job, stored, count, data, true).ok_or_else(|| {
            model.refusal(format!(
                "it has {count} classes, which are not those of {}, with {}",
                job.path,
                shown(&data.codes)
            ))
        })?),
        (Some(count), Some(data)) if job.request.head == HeadChoice::Auto => of_head(job, stored, count, data, false),
        _ => None,
    };
    match (kept, data) {
        (Some(kept), _) => Ok((kept, true)),
        (None, Some(data)) if data.labels.len() > 1 => Ok((data, false)),
        _ => {
            Err(Error::input(format!("{}: all its masks hold one class, so there is nothing to tell apart", job.path)))
        }
    }
}

fn for_answers(job: &Job, stored: Option<Classes>, count: usize) -> Result<Classes> {
    let mut classes = stored.unwrap_or_else(|| Classes::unnamed(MaskCodes::default().numbered(count)));
    match &job.request.labels {
        Some(given) if given.len() != count => {
            return Err(Error::input(format!("there are {} labels, but {count} classes", given.len())));
        }
        given => given.iter().for_each(|given| classes.labels.clone_from(given)),
    }
    Ok(classes.or_own_names(job))
}

/// The classes of the model's own head, if the data's are those. A head that must stay may have more.
fn of_head(job: &Job, stored: Option<Classes>, count: usize, data: &Classes, must_stay: bool) -> Option<Classes> {
    let present = data.labels.len();
    if let Some(mut stored) = stored {
        if job.request.labels.is_some() && must_stay && present == count {
            stored.labels.clone_from(&data.labels);
        }
        let is_meant = must_stay || (2 * present > count && stored.agrees_with(data));
        if is_meant && stored.codes.includes(&data.codes) {
            stored.codes.is_soft |= data.codes.is_soft;
            stored.codes.void.extend(Vec::from_iter(
                data.codes
                    .void
                    .iter()
                    .copied()
                    .filter(|code| !stored.codes.void.contains(code) && !stored.codes.classes.contains(code)),
            ));
            return Some(if data.are_named() && present == count && !must_stay { data.clone() } else { stored });
        }
        // With two classes, the darker is the background in any coding.
        let is_recoded = is_meant && present == 2 && count == 2;
        let labels = if stored.are_named() { stored.labels } else { data.labels.clone() };
        return is_recoded.then(|| Classes { codes: data.codes.clone(), labels });
    }
    let greatest = data.codes.greatest_index().filter(|_| !data.are_named());
    let classes = match greatest {
        // Indices are places among the head's classes, wherever that is possible.
        Some(greatest) if greatest + 1 == count || (must_stay && greatest < count) => {
            Classes::unnamed(data.codes.numbered(count))
        }
        _ if present == count => data.clone(),
        Some(greatest) if must_stay && greatest == count && present > count => {
            tracing::warn!("the model has {count} classes, so the masks' value {count} is taken as void");
            Classes::unnamed(data.codes.for_count(count)?)
        }
        _ => return None,
    };
    let own = Classes::unnamed(classes.codes.clone()).or_own_names(job);
    (must_stay || own.agrees_with(&classes)).then(|| if classes.are_named() { classes } else { own })
}
