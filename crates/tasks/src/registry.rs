//! The list of tasks, and choosing among them.

use std::sync::{PoisonError, RwLock};

use onnxfit_onnx::Model;

use crate::keypoints::Keypoints;
use crate::shared::opened::Opened;
use crate::{Error, Family, Fit, Job, Purpose, Request, Result, Task, TaskKind, classify, detect, regress, segment};

const BUILT_IN: &[&dyn TaskKind] = &[
    &classify::Classify,
    &regress::Regress,
    &detect::Detect,
    &segment::Segment,
    &Keypoints,
    &crate::semantic::Semantic,
    &crate::image_to_image::ImageToImage,
    #[cfg(feature = "text")]
    &crate::tag::Tag,
    #[cfg(feature = "text")]
    &crate::embed::Embed,
    #[cfg(feature = "text")]
    &crate::generate::Generate,
];

static REGISTERED: RwLock<Vec<&dyn TaskKind>> = RwLock::new(Vec::new());

/// Adds a task from outside this crate, for the rest of the process.
pub fn register(kind: &'static dyn TaskKind) {
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    registered.retain(|other| other.task() != kind.task());
    registered.push(kind);
}

fn kinds() -> Vec<&'static dyn TaskKind> {
    [BUILT_IN, &REGISTERED.read().unwrap_or_else(PoisonError::into_inner)].concat()
}

/// The names of all tasks.
pub fn names() -> Vec<String> {
    kinds().iter().map(|kind| kind.task().to_string()).collect()
}

pub(crate) fn named(name: &str) -> Option<&'static dyn TaskKind> {
    kinds().into_iter().find(|kind| kind.task().to_string() == name)
}

/// What carries a task out.
pub fn kind_of(task: Task) -> Result<&'static dyn TaskKind> {
    named(&task.to_string()).ok_or_else(|| Error::input(format!("there is no task `{task}`")))
}

/// The model's family, if some task knows it.
pub fn family(model: &Model) -> Option<Family> {
    kinds().iter().find_map(|kind| kind.recognise(model))
}

/// The task that claims a job, if none was asked for.
pub(crate) fn claimant(job: &Job) -> Result<Option<Task>> {
    for kind in kinds().into_iter().filter(|_| job.request.task.is_none()) {
        if kind.claims(job)? {
            return Ok(Some(kind.task()));
        }
    }
    Ok(None)
}

/// A saved model as it was while it trained.
pub(crate) fn undo_export(model: &Model) -> Result<Model> {
    kinds().iter().try_fold(model.clone(), |model, kind| kind.undo_export(model))
}

/// Refuses a model that was made for some task, in a form which that task cannot take.
pub fn check(opened: &Opened, request: &Request, as_backbone: bool) -> Result<()> {
    kinds().iter().try_for_each(|kind| kind.check(opened, request, as_backbone))
}

/// The task that was asked for, else the one that a saved model is used for, else the only one that fits best.
pub(crate) fn choose(job: &Job) -> Result<&'static dyn TaskKind> {
    if let Some(task) = job.request.task {
        let kind = kind_of(task)?;
        let Fit::No(reason) = kind.fits(job)? else { return Ok(kind) };
        let unasked = Request { task: None, ..job.request.clone() };
        let other =
            Job::new(job.opened, (job.data, job.path, job.part), &unasked, job.purpose).and_then(|job| choose(&job));
        let advice = other.map_or(String::new(), |other| format!("; try --task {}", other.task()));
        return Err(Error::input(format!("--task {task} does not fit: {reason}{advice}")));
    }
    let stored = job.opened.stored_task().filter(|_| job.purpose != Purpose::Train);
    match stored.map(kind_of).transpose()? {
        Some(kind) if !matches!(kind.fits(job)?, Fit::No(_)) => Ok(kind),
        _ => inferred(job),
    }
}

fn inferred(job: &Job) -> Result<&'static dyn TaskKind> {
    let fits = kinds().into_iter().map(|kind| Ok((kind, kind.fits(job)?))).collect::<Result<Vec<_>>>()?;
    let with = |wanted: Fit| Vec::from_iter(fits.iter().filter(|(_, fit)| *fit == wanted).map(|&(kind, _)| kind));
    let best = [Fit::Certain, Fit::Possible].map(with).into_iter().find(|kinds| !kinds.is_empty());
    match best.as_deref() {
        Some(&[only]) => Ok(only),
        Some(several) => {
            let names = Vec::from_iter(several.iter().map(|kind| kind.task().to_string()));
            let (tasks, options) = (names.join(" and "), names.join(" or --task "));
            Err(Error::input(format!("the tasks {tasks} fit {}; give --task {options}", job.describe())))
        }
        None => Err(Error::input(format!("no task fits {}{}", job.describe(), reasons(&fits)))),
    }
}

/// A line for each reason, after the tasks that gave it.
fn reasons(fits: &[(&dyn TaskKind, Fit)]) -> String {
    let mut lines: Vec<(String, String)> = Vec::new();
    for (kind, fit) in fits {
        let task = kind.task();
        let reason = match fit {
            Fit::No(reason) => reason.clone(),
            Fit::OnRequest(reason) => format!("{reason}; --task {task} asks for it all the same"),
            Fit::Possible | Fit::Certain => continue,
        };
        match lines.iter_mut().find(|(_, given)| *given == reason) {
            Some((tasks, _)) => *tasks += &format!(", {task}"),
            None => lines.push((task.to_string(), reason)),
        }
    }
    lines.iter().map(|(tasks, reason)| format!("\n  {tasks}: {reason}")).collect()
}
