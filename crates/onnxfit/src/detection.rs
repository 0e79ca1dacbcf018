//! Scoring a detector as it is, and what training one shares with that.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use onnxfit_coco::{Category, write_results};
use onnxfit_data::{Dataset, Encoding, Form, Input, Loader, ObjectSummary, ObjectTarget, Part, Target};
use onnxfit_tasks::detect::{self, Classes, Finder, MASK_STRIDE, Truth};
use onnxfit_tasks::{HeadChoice, Metadata, Objective, Request, Task};
use onnxfit_train::{Metrics, Statistics};

use crate::opening::Opened;
use crate::options::Edition;
use crate::{Error, EvalOptions, Result, facts, images};

/// Images for detection are large, and each one holds many examples.
pub(crate) const BATCH_SIZE: usize = 8;
/// Each number of objects that a batch is padded to needs a plan of its own, so there are few such numbers.
const MOST_PADDING: usize = 32;

impl Opened {
    /// Whether the model is used as a detector, where the data does not tell.
    pub(crate) fn is_detector(&self, options: &EvalOptions) -> bool {
        match options.task.or(self.stored.as_ref().map(|stored| stored.task)) {
            Some(task) => task.finds_objects(),
            None => options.output.is_none() && detect::Form::of(self.network.model()).is_some(),
        }
    }

    /// Whether nothing but the model says what its outputs mean.
    fn is_left_to_judge(&self, options: &EvalOptions) -> bool {
        let is_told = options.output.is_some() || options.loss_output.is_some() || options.task == Some(Task::Regress);
        !is_told && self.stored.is_none() && options.edition > Edition::First
    }

    /// Refuses a detector of an unknown family. With `for_new_head`, its raw maps are also no backbone's features.
    pub(crate) fn refuse_unknown_detector(&self, options: &EvalOptions, for_new_head: bool) -> Result<()> {
        if self.is_left_to_judge(options) {
            detect::refuse_unknown_detector(&self.network, facts::architecture(self.network.model())?.as_deref())?;
            for_new_head.then(|| detect::refuse_as_backbone(&self.network)).transpose()?;
        }
        Ok(())
    }

    /// Refuses data with no boxes, if the options or the model call for them.
    pub(crate) fn refuse_if_boxes_are_needed(
        &self,
        (data, path): (&Dataset, &Path),
        options: &EvalOptions,
    ) -> Result<()> {
        let is_detector =
            self.is_left_to_judge(options) && has_images(data) && detect::Form::of(self.network.model()).is_some();
        if is_detector
            || options.task.or(self.stored.as_ref().map(|stored| stored.task)).is_some_and(Task::finds_objects)
        {
            let forms = "a COCO file, a VOC folder or a YOLO data.yaml";
            return Err(Error::input(format!("{} has no boxes, but a detector needs {forms}", path.display())));
        }
        Ok(())
    }

    /// The detector as it is, for `data` or for images alone.
    pub(crate) fn detector(
        &self,
        data: Option<(&Classes, &ObjectSummary)>,
        options: &EvalOptions,
    ) -> Result<Objective> {
        let stored = self.stored.as_ref();
        let pipeline = images::for_objects(&self.network, stored, options, data.map(|(_, objects)| objects))?;
        Ok(Objective::of_detector(
            &self.network,
            stored,
            data,
            &pipeline,
            &request(self, options, HeadChoice::Keep, 0)?,
        )?)
    }
}

pub(crate) fn has_images(data: &Dataset) -> bool {
    matches!(data.description().input, Input::Images { .. })
}

pub(crate) fn request(opened: &Opened, options: &EvalOptions, head: HeadChoice, seed: u64) -> Result<Request> {
    if options.loss_output.is_some() {
        return Err(Error::input("--loss-output does not go with boxes and masks"));
    }
    opened.request(options, head, seed)
}

/// The data's classes. Their ids are read from a part's annotations if one is given, and are else their positions.
pub(crate) fn classes(data: &Dataset, part: Option<&Part>) -> Result<Classes> {
    let description = data.description();
    let names = description.target.as_ref().map(|target| target.labels()).unwrap_or_default();
    let categories = match part {
        Some(part) => part.truth(&names)?.categories().to_vec(),
        None => names.into_iter().zip(0..).map(|(name, position)| Category::new(position, name)).collect(),
    };
    Ok(Classes { categories, is_ordered: description.form == Form::Yolo })
}

/// The form in which a detector's loss takes objects.
pub(crate) fn target(metadata: &Metadata, objects: &ObjectSummary) -> Target {
    let padding = objects.most_in_an_image.next_power_of_two().min(MOST_PADDING);
    let target = ObjectTarget::new(metadata.labels.clone()).pad_to(padding);
    Target::Objects(if metadata.task == Task::Segment { target.masks(MASK_STRIDE) } else { target })
}

/// The metrics of a detector on a part of a data set. The detections go to the file `results`, in COCO's form.
pub(crate) fn evaluate(
    opened: &Opened,
    (data, part, objects): (&Dataset, &Part, &ObjectSummary),
    options: &EvalOptions,
    results: Option<&Path>,
) -> Result<Metrics> {
    let classes = classes(data, Some(part))?;
    let Objective { network, metadata, .. } = opened.detector(Some((&classes, objects)), options)?;
    let unknown = unknown_classes(data, &metadata.labels)?;
    let has_loss = unknown.is_empty() && detect::Form::of(network.model()) != Some(detect::Form::Finished);
    let target = if has_loss { target(&metadata, objects) } else { Target::None };
    options.check_targets(part, &target)?;
    let truth = part.truth(&[&metadata.labels[..], &unknown].concat())?;
    let truth = Arc::new(Truth::new(truth, metadata.task == Task::Segment)?);

    let reader = part.reader(&Encoding::new(target).images(metadata.image.clone()).placements())?;
    let mut loader = Loader::new(reader, options.loader(options.batch_size.unwrap_or(BATCH_SIZE)))?;
    let is_listed = |category: &Category| classes.categories.iter().any(|own| own.name == category.name);
    let written =
        Vec::from_iter(truth.dataset().categories().iter().map(|category| results.is_some() && is_listed(category)));
    let mut detections = Vec::new();
    let stats = Finder::new(network, &metadata, options.main_session())?.score(
        &truth,
        loader.batches().map(|batch| Ok(batch?)),
        |found| detections.extend(found.into_iter().filter(|one| written[one.category])),
    )?;
    if let Some(path) = results {
        let file = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| File::create(path));
        file.and_then(|file| write_results(file, truth.dataset(), &detections))
            .map_err(|cause| Error::write(path, cause))?;
    }
    Ok(stats.metrics())
}

/// The classes of the data's objects that the model lacks. It is an error if it has none of them.
fn unknown_classes(data: &Dataset, labels: &[String]) -> Result<Vec<String>> {
    let present = data.description().target.iter().flat_map(|target| &target.classes).filter(|class| class.count > 0);
    let (known, unknown): (Vec<_>, Vec<_>) =
        present.map(|class| class.name.clone()).partition(|name| labels.contains(name));
    let listed = |names: &[String]| {
        let more = if names.len() > 5 { ", ..." } else { "" };
        format!("`{}`{more}", names[..names.len().min(5)].join("`, `"))
    };
    if !unknown.is_empty() {
        if known.is_empty() {
            return Err(Error::input(format!(
                "the data's classes are {}, but the model's are {}; --labels renames the model's",
                listed(&unknown),
                listed(labels)
            )));
        }
        tracing::warn!("the model has no class {}, so those objects count as missed", listed(&unknown));
    }
    Ok(unknown)
}
