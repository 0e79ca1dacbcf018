//! COCO's average precision and recall, gathered image by image.

use std::sync::Arc;

use onnxfit_coco::{Dataset, Detection, Evaluation, Evaluator, IouType, Matches, Params};
use onnxfit_train::{ClassCurve, ClassTable, Goal};

use crate::{Error, Result};

/// What is compared, with the first part of its metrics' names.
const KINDS: [(IouType, &str); 2] = [(IouType::Bbox, "bbox"), (IouType::Segm, "segm")];
/// The metrics that lead a list, and by which a best model can be picked.
const LEADING: [&str; 2] = ["AP", "AP50"];
const OTHER_GOALS: [&str; 7] = ["AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100"];
const OTHER_KEYPOINT_GOALS: [&str; 8] = ["AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl"];

/// The ground truth of a set of images. Its categories are a detector's classes, in their order.
pub(crate) struct AveragePrecision {
    /// For boxes and then any masks, or for keypoints and then boxes. Each has its own [`Matches`].
    evaluators: Vec<Evaluator>,
}

impl AveragePrecision {
    /// Checks the objects, to score boxes against and with `masks` those too.
    pub fn new(dataset: Dataset, masks: bool) -> Result<Self> {
        let objects = dataset.annotations();
        if masks && !objects.is_empty() && objects.iter().all(|object| object.geometry.segmentation.is_none()) {
            return Err(Error::input("the images to score on have boxes but no masks; try --task detect"));
        }
        let (dataset, kinds) = (Arc::new(dataset), KINDS.iter().take(1 + usize::from(masks)));
        let evaluators =
            kinds.map(|&(kind, _)| Evaluator::new(dataset.clone(), Params::new(kind)).map_err(Error::input));
        Ok(Self { evaluators: evaluators.collect::<Result<_>>()? })
    }

    /// Checks the objects, to score keypoints with these sigmas against, and boxes.
    pub fn of_keypoints(dataset: Dataset, sigmas: Vec<f64>) -> Result<Self> {
        if !dataset.supports(IouType::Keypoints) {
            return Err(Error::input("the images to score on have boxes but no keypoints; try --task detect"));
        }
        let (dataset, mut keypoints) = (Arc::new(dataset), Params::new(IouType::Keypoints));
        keypoints.sigmas = sigmas;
        let evaluator = |params| Evaluator::new(dataset.clone(), params).map_err(Error::input);
        Ok(Self { evaluators: vec![evaluator(keypoints)?, evaluator(Params::new(IouType::Bbox))?] })
    }

    pub fn dataset(&self) -> &Dataset {
        self.evaluators[0].dataset()
    }

    pub fn start(&self) -> Vec<Matches> {
        self.evaluators.iter().map(Evaluator::start).collect()
    }

    pub fn update(&self, matches: &mut [Matches], image: usize, results: &[Detection<'_>]) -> Result<()> {
        let mut kinds = self.evaluators.iter().zip(matches);
        kinds.try_for_each(|(evaluator, matches)| {
            // pycocotools goes by the box of a result that has both a box and keypoints.
            let kind = Some(evaluator.params().iou_type).filter(|&kind| kind != IouType::Keypoints);
            evaluator.add_sized_by(kind.unwrap_or(IouType::Bbox), matches, image, results).map_err(Error::input)
        })
    }

    pub fn merge(matches: &mut [Matches], others: Vec<Matches>) {
        for (own, other) in matches.iter_mut().zip(others) {
            if let Err(error) = own.merge(other) {
                tracing::warn!("some images are left out of the scores: {error}");
            }
        }
    }

    fn evaluations(&self, matches: &[Matches]) -> impl Iterator<Item = (&'static str, Evaluation)> {
        let kinds = self.evaluators.iter().zip(matches);
        kinds.filter_map(|(evaluator, matches)| {
            Some((evaluator.params().iou_type.name(), evaluator.finish(matches).ok()?))
        })
    }

    /// AP and AP50, and then the rest of COCO's summary.
    pub fn scores(&self, matches: &[Matches]) -> Vec<(String, f64)> {
        let lines = |(kind, evaluation): (&'static str, Evaluation)| {
            evaluation.metrics().into_iter().map(move |line| (kind, line))
        };
        let mut lines = Vec::from_iter(self.evaluations(matches).flat_map(lines));
        lines.sort_by_key(|(_, line)| !LEADING.contains(&line.name.as_str()));
        lines.into_iter().map(|(kind, line)| (format!("{kind}/{}", line.name), line.value)).collect()
    }

    /// The AP of masks comes first, if there are any.
    pub fn goals(masks: bool) -> impl Iterator<Item = (String, Goal)> {
        let kinds = KINDS.iter().take(1 + usize::from(masks)).rev();
        kinds.flat_map(|(_, kind)| {
            LEADING.iter().chain(&OTHER_GOALS).map(move |name| (format!("{kind}/{name}"), Goal::Higher))
        })
    }

    pub fn keypoint_goals() -> impl Iterator<Item = (String, Goal)> {
        LEADING.iter().chain(&OTHER_KEYPOINT_GOALS).map(|name| (format!("{}/{name}", IouType::Keypoints), Goal::Higher))
    }

    pub fn class_tables(&self, matches: &[Matches]) -> Vec<ClassTable> {
        let table = |(kind, evaluation): (&str, Evaluation)| {
            let classes = evaluation.per_class().into_iter().enumerate().filter_map(|(slot, scores)| {
                let (precision, label) = (evaluation.curve(Some(slot), 0.5)?, scores.category.name);
                Some(ClassCurve { label, objects: scores.objects, ap: scores.ap, ap50: scores.ap50, precision })
            });
            let condition = if kind == IouType::Keypoints.name() { ", at OKS 0.5" } else { ", at IoU 0.5" };
            ClassTable { kind: kind.to_owned(), condition: condition.into(), classes: classes.collect() }
        };
        self.evaluations(matches).map(table).collect()
    }
}
