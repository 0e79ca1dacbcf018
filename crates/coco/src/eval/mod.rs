//! Scoring: detections are matched with the truth image by image, and the match records are then summed into
//! precision-recall curves category by category.

mod accumulate;
mod candidate;
mod evaluation;
mod file;
mod matches;
mod matching;
mod pairs;
mod report;
mod similarity;
mod truth;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use crate::{Dataset, Detection, Error, IouType, Params, Result, Warning, Warnings, parallel};
use candidate::{Candidate, Ranked};
pub use evaluation::{ClassScores, Evaluation, Metric};
use matches::ImageMatches;
pub use matches::Matches;
pub use pairs::{Pair, RangeMatches};
use truth::Truth;

/// What messages call detections that come from no file.
const IN_MEMORY: &str = "the detections";

/// Scores detections against one ground truth. Threads can share it.
pub struct Evaluator {
    dataset: Arc<Dataset>,
    params: Params,
    truth: Truth,
    /// Tells this evaluator's match records from those of another.
    signature: u64,
}

impl Evaluator {
    /// Checks the parameters, and the truth against them.
    pub fn new(dataset: impl Into<Arc<Dataset>>, params: Params) -> Result<Self> {
        let (dataset, params) = (dataset.into(), params.checked()?);
        let truth = Truth::new(&dataset, &params)?;
        let mut hasher = DefaultHasher::new();
        (format!("{:?}", Params { threads: None, ..params.clone() }), &truth.images, &truth.counts).hash(&mut hasher);
        Ok(Self { dataset, params, truth, signature: hasher.finish() })
    }

    /// The ground truth.
    pub fn dataset(&self) -> &Dataset {
        &self.dataset
    }

    /// The parameters.
    pub fn params(&self) -> &Params {
        &self.params
    }

    /// Empty match records, for [`Self::add`].
    pub fn start(&self) -> Matches {
        Matches::default()
    }

    /// Matches all the detections of the image at position `image`, and keeps only the records of that.
    ///
    /// A mask's own area picks its size bucket. Of several submissions of one image, one is kept.
    pub fn add(&self, matches: &mut Matches, image: usize, detections: &[Detection]) -> Result<()> {
        self.add_sized_by(self.params.iou_type, matches, image, detections)
    }

    /// As [`add`](Self::add), but the area of a detection's box, mask or keypoints picks its bucket, as `kind` says.
    #[doc(hidden)]
    pub fn add_sized_by(
        &self,
        kind: IouType,
        matches: &mut Matches,
        image: usize,
        detections: &[Detection],
    ) -> Result<()> {
        if image >= self.dataset.images().len() || detections.iter().any(|detection| detection.image != image) {
            let cause = format!("they must all be of the image at position {image}, and the truth must have it");
            return Err(Error::invalid(IN_MEMORY, cause));
        }
        matches.claim(Some(self.signature))?;
        if self.truth.is_scored[image] {
            let mut warnings = Warnings::default();
            let candidates = self.candidates(detections, kind, &mut warnings)?;
            let ranked: Vec<_> = Ranked::all(&candidates).collect();
            let mut records = self.match_image(&mut Default::default(), IN_MEMORY, image, &ranked)?;
            records.warnings.absorb(&warnings);
            matches.insert(image, records);
        }
        Ok(())
    }

    /// Turns match records into scores. The objects of an image that was never added count as missed.
    pub fn finish(&self, matches: &Matches) -> Result<Evaluation> {
        let fits = |image: &ImageMatches| image.fits(&self.params, self.truth.categories.len());
        if matches.signature.is_some_and(|signature| signature != self.signature) || !matches.images.values().all(fits)
        {
            return Err(Error::ForeignMatches);
        }
        let mut warnings = Warnings::default();
        warnings.add(Warning::RepeatedImage, matches.repeats);
        Ok(self.summarize(self.truth.images.iter().filter_map(|image| matches.images.get(image)).collect(), warnings))
    }

    /// Scores detections just as if they were the entries of a results file.
    pub fn score(&self, detections: &[Detection]) -> Result<Evaluation> {
        let mut warnings = Warnings::default();
        let candidates = self.candidates_as_in_file(detections, &mut warnings)?;
        let images = self.match_all(IN_MEMORY, &candidates)?;
        Ok(self.summarize(images.iter().collect(), warnings))
    }

    /// The match records of every scored image, in the order of their ids.
    fn match_all<'c>(
        &self,
        source: &str,
        candidates: impl IntoIterator<Item = &'c Candidate<'c>>,
    ) -> Result<Vec<ImageMatches>> {
        self.for_each_image(candidates, |scratch, image, ranked| self.match_image(scratch, source, image, ranked))
    }

    fn for_each_image<'c, S: Default, T: Send>(
        &self,
        candidates: impl IntoIterator<Item = &'c Candidate<'c>>,
        job: impl Fn(&mut S, usize, &[Ranked<'c>]) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut by_image = vec![Vec::new(); self.dataset.images().len()];
        for ranked in Ranked::all(candidates) {
            by_image[ranked.candidate.image as usize].push(ranked);
        }
        let images = &self.truth.images;
        let job = |scratch: &mut S, index: usize| job(scratch, images[index], &by_image[images[index]]);
        parallel::map(self.params.thread_count(), images.len(), job).into_iter().collect()
    }

    /// `images` must be in the order of their ids, which breaks ties between scores.
    fn summarize(&self, images: Vec<&ImageMatches>, mut warnings: Warnings) -> Evaluation {
        warnings.absorb(&self.truth.warnings);
        images.iter().for_each(|image| warnings.absorb(&image.warnings));
        Evaluation::new(self.params.clone(), self.truth.categories.clone(), &self.truth.counts, &images, warnings)
    }
}
