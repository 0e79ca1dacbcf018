//! Keeps the copies of samples that the user has set aside out of training.

use super::strata::Strata;
use super::{HoldOut, SMALL_GROUP};
use crate::dataset::copies::{Copies, Link, UnionFind, are_equal_by_chance};
use crate::{Dataset, Input, Part, Result, Split, redact};

const EXAMPLES: usize = 3;
/// Exact copies, sure ones and loose ones.
const GRADES: usize = 3;
/// The largest share that is left out of a class, or of all samples as exact copies.
const MOST_EXACT: f64 = 0.75;
/// The same of all samples, with near copies.
const MOST_NEAR: f64 = 0.5;

fn grade(link: &Link) -> usize {
    usize::from(link.similarity < 1.0) + usize::from(!link.is_sure())
}

impl Dataset {
    /// The training part, less the copies of samples of the `scored` parts. If the user `has_named` those, one that lies
    /// wholly in the training part is meant to show the fit to that, and takes nothing from it.
    #[doc(hidden)]
    pub fn train_apart_from(&self, scored: &[Part], has_named: bool, threads: usize) -> Result<Part> {
        Ok(self.without_copies(scored, has_named, threads)?.0)
    }

    /// As [`Self::hold_out`], of what [`Self::train_apart_from`] gives for the `test` part.
    #[doc(hidden)]
    pub fn hold_out_beside(&self, test: &Part, how: &HoldOut<'_>) -> Result<(Part, Option<Part>)> {
        let (train, copies) = self.without_copies(std::slice::from_ref(test), false, how.threads)?;
        let mut rest = self.clone();
        rest.parts.insert(Split::Train, train);
        // With the test part, the data may have been too large for a full search.
        rest.hold_out_among(how, copies.caveat.is_none().then_some(copies))
    }

    /// Also gives the copies among the samples that are left.
    fn without_copies(&self, scored: &[Part], has_named: bool, threads: usize) -> Result<(Part, Copies)> {
        let train = self.train();
        let parts = Vec::from_iter([train].into_iter().chain(scored));
        let copies = Copies::find(&parts, threads)?;
        if copies.links.is_empty() {
            return Ok((train.clone(), copies));
        }
        let mut are_kept = vec![true; train.len() as usize];
        let has_numbers = matches!(train.schema.input, Input::Features { .. } | Input::Arrays { .. });
        let overlap = Overlap::new(&parts, &copies, has_named);
        if overlap.count(&overlap.all_groups, &are_kept) == 0 {
            return Ok((train.clone(), copies.among(&are_kept)));
        } else if has_numbers && are_equal_by_chance(&parts, &overlap.all_groups, threads)? {
            tracing::info!("split: the rows that training and scoring share are equal by chance, and no copies");
            return Ok((train.clone(), copies.among(&are_kept)));
        }

        let strata = Strata::new(train, self.description.target.as_ref())?;
        let (groups, grades) = overlap.grades(&strata);
        let mut counts = vec![[0; GRADES + 1]; strata.sizes.len()];
        strata.of.iter().zip(&grades).for_each(|(&stratum, &grade)| counts[stratum as usize][grade] += 1);
        // Where most samples are alike, new data will be too, and there would be little left to learn from.
        let fits = |grade: &usize| {
            let lost = grades.iter().filter(|&own| own <= grade).count();
            lost as f64 <= if *grade == 0 { MOST_EXACT } else { MOST_NEAR } * grades.len() as f64
        };
        // Sentences that differ by a word are as likely written apart.
        let has_texts = matches!(train.schema.input, Input::Text { .. });
        let followed = (0..GRADES - usize::from(has_texts)).take_while(fits).count();
        for ((is_kept, &stratum), &grade) in are_kept.iter_mut().zip(&strata.of).zip(&grades) {
            let lost: usize = counts[stratum as usize][..=grade].iter().sum();
            *is_kept = grade >= followed || lost as f64 > MOST_EXACT * strata.sizes[stratum as usize] as f64;
        }
        let (left_out, mut rest) = (are_kept.iter().filter(|&&is_kept| !is_kept).count(), train.clone());
        if left_out > 0 {
            let examples = overlap.examples(&groups, |sample| !are_kept[sample])?;
            let count = overlap.count(&groups, &Vec::from_iter(are_kept.iter().map(|is_kept| !is_kept)));
            tracing::warn!(
                "{count} of the {} held-out samples are copies or near copies of training samples, so \
                 {left_out} are left out of training: {examples}",
                overlap.is_guarded.len()
            );
            let checksum = crc32fast::hash(&Vec::from_iter(are_kept.iter().map(|&is_kept| u8::from(is_kept))));
            rest = train.those(are_kept.iter().copied());
            rest.fingerprint = rest.fingerprint.with("the checksum of the copies left out", format!("{checksum:08x}"));
        }
        if let count @ 1.. = overlap.count(&groups, &are_kept) {
            tracing::warn!(
                "{count} of the {} held-out samples are copies or near copies of samples that are trained on, \
                 which flatters the score: {}. Only a share that onnxfit holds out, as by --val 0.1, has no copies",
                overlap.is_guarded.len(),
                overlap.examples(&groups, |sample| are_kept[sample])?
            );
        }
        Ok((rest, copies.among(&are_kept)))
    }
}

/// The copies between a training part and those that follow it.
struct Overlap<'a> {
    parts: &'a [&'a Part],
    links: &'a [Link],
    all_groups: UnionFind,
    /// The number of training samples.
    trained: u32,
    /// For each later sample, whether its copies are to be left out.
    is_guarded: Vec<bool>,
}

impl<'a> Overlap<'a> {
    fn new(parts: &'a [&'a Part], copies: &'a Copies, has_named: bool) -> Self {
        let (trained, all) = (parts[0].len() as u32, parts.iter().map(|part| part.len() as usize).sum());
        let all_groups = copies.joining(UnionFind::new(all));
        let (is_trained, mut is_guarded) = (roots_of(&all_groups, 0..trained, all), Vec::new());
        for part in &parts[1..] {
            let mut samples = (trained + is_guarded.len() as u32..).take(part.len() as usize);
            let is_meant = has_named && samples.all(|sample| is_trained[all_groups.root(sample) as usize]);
            is_guarded.resize(is_guarded.len() + part.len() as usize, !is_meant);
        }
        Self { parts, links: &copies.links, all_groups, trained, is_guarded }
    }

    fn all(&self) -> u32 {
        self.trained + self.is_guarded.len() as u32
    }

    /// The later samples that share a group with one of these training samples.
    fn sharing(&self, groups: &'a UnionFind, are_counted: &[bool]) -> impl Iterator<Item = u32> + use<'a> {
        let counted = (0..self.trained).filter(|&sample| are_counted[sample as usize]);
        let is_shared = roots_of(groups, counted, self.all() as usize);
        (self.trained..self.all()).filter(move |&sample| is_shared[groups.root(sample) as usize])
    }

    fn count(&self, groups: &'a UnionFind, are_counted: &[bool]) -> usize {
        self.sharing(groups, are_counted).count()
    }

    /// The groups of copies, and for each training sample the grade at which it joins a guarded one, or [`GRADES`].
    fn grades(&self, strata: &Strata) -> (UnionFind, Vec<usize>) {
        let (mut groups, mut grades) = (UnionFind::new(self.all() as usize), vec![GRADES; self.trained as usize]);
        for own in 0..GRADES {
            for link @ &Link { samples: [a, b], .. } in self.links.iter().filter(|link| grade(link) == own) {
                // Samples of one class are alike anyway, so loose links may not chain much of it together.
                let class = if a.min(b) < self.trained { strata.size_around(a.min(b)) } else { 0 };
                if link.is_sure() || groups.size(a) + groups.size(b) <= SMALL_GROUP.max(class / 8) {
                    groups.join([a, b]);
                }
            }
            let guarded = (self.trained..).zip(&self.is_guarded).filter_map(|(sample, is)| is.then_some(sample));
            let is_guarded = roots_of(&groups, guarded, self.all() as usize);
            let joined = (0..).zip(&mut grades).filter(|(sample, _)| is_guarded[groups.root(*sample) as usize]);
            joined.for_each(|(_, grade)| *grade = own.min(*grade));
        }
        (groups, grades)
    }

    /// Names a few later samples, each with a training sample of its group that passes a test.
    fn examples(&self, groups: &UnionFind, is_counted: impl Fn(usize) -> bool) -> Result<String> {
        let are_counted = Vec::from_iter((0..self.trained as usize).map(is_counted));
        let example = |copy: u32| {
            let is_original = |&own: &u32| are_counted[own as usize] && groups.root(own) == groups.root(copy);
            let original = (0..self.trained).find(is_original).unwrap_or_default();
            Ok(format!("{} of {}", self.origin(copy)?, self.origin(original)?))
        };
        let examples = self.sharing(groups, &are_counted).take(EXAMPLES).map(example).collect::<Result<Vec<_>>>()?;
        Ok(redact(&examples.join("; ")).into_owned())
    }

    fn origin(&self, sample: u32) -> Result<crate::Origin> {
        let mut left = u64::from(sample);
        let part = self.parts.iter().find(|part| left.checked_sub(part.len()).map(|rest| left = rest).is_none());
        part.unwrap_or(&self.parts[0]).origin(left)
    }
}

/// For each of `all` samples, whether it stands for the group of one of these.
fn roots_of(groups: &UnionFind, samples: impl Iterator<Item = u32>, all: usize) -> Vec<bool> {
    let mut is_root = vec![false; all];
    samples.for_each(|sample| is_root[groups.root(sample) as usize] = true);
    is_root
}
