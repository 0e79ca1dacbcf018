//! Holds out a part to validate on, so that its score is one that new data would get.

mod columns;
mod overlap;
mod strata;
mod stratified;

pub(super) use columns::TablesBeside;
use strata::Strata;
use stratified::Choice;

use super::copies::{Copies, Link, MAX_SAMPLES, UnionFind, equal_keys};
use super::describe::some_of;
use super::{Dataset, Part};
use crate::{Error, Result};

/// A group of so many copies is no chain of samples that are merely alike.
const SMALL_GROUP: usize = 8;

/// How a part is held out.
#[derive(Clone, Copy, Debug)]
pub struct HoldOut<'a> {
    /// Between 0 and 1.
    pub share: f64,
    /// The seed of the choice.
    pub seed: u64,
    /// The column whose rows with one value stay together.
    pub group: Option<&'a str>,
    /// The column by which the latest rows are held out.
    pub time: Option<&'a str>,
    /// The most threads that look for copies. The result does not depend on it.
    pub threads: usize,
}

impl HoldOut<'_> {
    /// The share when none is given.
    pub const TENTH: f64 = 0.1;

    /// How many of two or more samples to hold out.
    fn count_of(&self, samples: usize) -> usize {
        ((self.share * samples as f64).round() as usize).clamp(1, samples - 1)
    }
}

/// Where a sample goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Train,
    Held,
    Neither,
}

impl Dataset {
    /// The training part cut in two, to train and to validate on, with copies of a sample all on one side. A single
    /// sample gives no second part.
    #[doc(hidden)]
    pub fn hold_out(&self, how: &HoldOut<'_>) -> Result<(Part, Option<Part>)> {
        self.hold_out_among(how, None)
    }

    /// Looks for the `copies` unless they are known.
    fn hold_out_among(&self, how: &HoldOut<'_>, copies: Option<Copies>) -> Result<(Part, Option<Part>)> {
        let (all, is_asked) = (self.train(), how.group.or(how.time).is_some());
        if all.len() < 2 {
            return Ok((all.clone(), None));
        } else if all.len() > MAX_SAMPLES && how.share == HoldOut::TENTH && !is_asked {
            tracing::info!("split: the data is too large to look for copies, so one of every ten samples is held out");
            return Ok(all.hold_out(how.seed).map_or((all.clone(), None), |(rest, tenth)| (rest, Some(tenth))));
        } else if all.len() > u64::from(u32::MAX) {
            return Err(Error::input(&all.schema.name, "it has too many samples to choose among; give --val DATA"));
        }
        let (groups, times) = (self.groups(how)?, how.time.map(|name| columns::times(self, name)).transpose()?);
        let copies = copies.map_or_else(|| Copies::find(&[all], how.threads), Ok)?;
        copies.caveat.iter().for_each(|caveat| tracing::info!("split: {caveat}"));
        let sides = match times {
            Some(times) => self.latest(&times, &groups, &copies, how)?,
            None => self.at_random(&groups, &copies, how)?,
        };
        let checksum = crc32fast::hash(&Vec::from_iter(sides.iter().map(|&side| side as u8)));
        let [train, held] = [Side::Train, Side::Held].map(|side| {
            let mut part = all.those(sides.iter().map(|&own| own == side));
            part.is_held_out = side == Side::Held;
            let facts = part.fingerprint.with("the held-out share", how.share);
            part.fingerprint = facts.with("the checksum of the split", format_args!("{checksum:08x}"));
            part
        });
        Ok((train, (!held.is_empty()).then_some(held)))
    }

    /// The groups that the user gave. With none, each sample is its own.
    fn groups(&self, how: &HoldOut<'_>) -> Result<UnionFind> {
        let mut groups = UnionFind::new(self.train().len() as usize);
        let Some(name) = how.group else { return Ok(groups) };
        let values = columns::groups(self, name)?;
        let mut keys = Vec::from_iter(values.iter().zip(0u32..).filter_map(|(key, sample)| Some(((*key)?, sample))));
        keys.sort_unstable();
        let count = keys.len() - equal_keys(&keys).filter(|&pair| groups.join(pair)).count();
        if count == 1 {
            return Err(
                self.refusal(format_args!("--group {name}: it has only one value, so no group can be held out"))
            );
        }
        tracing::info!("split: each of the {count} groups of `{name}` stays on one side");
        Ok(groups)
    }

    fn at_random(&self, given: &UnionFind, copies: &Copies, how: &HoldOut<'_>) -> Result<Vec<Side>> {
        let strata = Strata::new(self.train(), self.description.target.as_ref())?;
        let (whole, links) = without_chains(given.clone(), copies, &strata);
        // Where the plain tenth will do, a run repeats one of an earlier edition, and agrees with the loader on its own.
        let tenth = (how.share == HoldOut::TENTH).then(|| self.train().in_tenth(how.seed));
        let tenth = tenth.and_then(|is_held| Choice::if_fair(is_held, &strata, &whole, how));
        let mut choice = tenth.unwrap_or_else(|| Choice::new(&strata, &whole, how));
        if !choice.is_usable(how) && !copies.links.is_empty() {
            choice = Choice::new(&strata, &cut_to_size(given.clone(), &whole, &links, &strata, how), how);
        }
        let is_cut =
            |link: &&Link| choice.is_held[link.samples[0] as usize] != choice.is_held[link.samples[1] as usize];
        if let Some(Link { samples: [a, b], .. }) = links.iter().copied().find(is_cut) {
            let [a, b] = [a, b].map(|&sample| self.train().origin(sample.into()));
            tracing::warn!(
                "so many samples are alike, as {} and {} are, that some lie on both sides of the split, which flatters \
                 the score; --val names other data to validate on",
                crate::redact(&a?.to_string()),
                crate::redact(&b?.to_string())
            );
        } else if !copies.links.is_empty() {
            let (samples, alike) =
                (0..strata.of.len() as u32, without_chains(UnionFind::new(strata.of.len()), copies, &strata).0);
            let sizes = samples.filter(|&sample| alike.root(sample) == sample).map(|root| alike.size(root));
            let sizes = Vec::from_iter(sizes.filter(|&size| size > 1));
            tracing::info!(
                "split: {} samples are copies or near copies, in {} groups of up to {}, each of which stays on one side",
                sizes.iter().sum::<usize>(),
                sizes.len(),
                sizes.iter().max().unwrap_or(&0)
            );
            if copies.links.iter().any(|link| is_cut(&link)) {
                tracing::info!("split: chains of like samples that span most of a class are cut where least alike");
            }
        }
        if let Some(name) = how.group.filter(|_| choice.held == 0) {
            let cause = "no group can be held out, since each has all the samples of some class";
            return Err(self.refusal(format_args!("--group {name}: {cause}")));
        }
        let unscored = choice.unscored(how).into_iter().filter_map(|stratum| strata.names.get(stratum));
        let unscored = some_of(unscored.filter(|name| !name.is_empty()));
        if !unscored.is_empty() && (how.group.is_some() || !copies.links.is_empty()) {
            tracing::warn!("the score leaves out the classes that have too few groups to hold one out: {unscored}");
        }
        Ok(choice.is_held.iter().map(|&is_held| if is_held { Side::Held } else { Side::Train }).collect())
    }

    /// Holds out the latest samples. A group's time is that of its first, and a sample with no time is trained on.
    fn latest(
        &self,
        times: &[Option<f64>],
        given: &UnionFind,
        copies: &Copies,
        how: &HoldOut<'_>,
    ) -> Result<Vec<Side>> {
        let (name, samples) = (how.time.unwrap_or_default(), 0..times.len() as u32);
        let mut starts = vec![f64::NAN; times.len()];
        for (sample, time) in samples.clone().zip(times) {
            let start = &mut starts[given.root(sample) as usize];
            *start = start.min(time.unwrap_or(f64::NAN));
        }
        let times = Vec::from_iter(samples.clone().map(|sample| starts[given.root(sample) as usize]));
        let mut sorted = Vec::from_iter(times.iter().copied().filter(|time| !time.is_nan()));
        sorted.sort_unstable_by(f64::total_cmp);
        // Samples of one time stay together.
        let cuts = (1..sorted.len()).filter(|&at| sorted[at - 1] < sorted[at]);
        let Some(cut) = cuts.min_by_key(|&at| (sorted.len() - at).abs_diff(how.count_of(sorted.len()))) else {
            let all = if how.group.is_some() { "all groups start at one time" } else { "all samples have one time" };
            return Err(self.refusal(format_args!("--time {name}: {all}, so none is the latest")));
        };
        let side = |&time: &f64| if time >= sorted[cut] { Side::Held } else { Side::Train };
        let (mut sides, late) = (Vec::from_iter(times.iter().map(side)), sorted.len() - cut);
        tracing::info!("split: the latest {late} samples by `{name}` are held out");

        // To train on a late copy of an early sample would be to look ahead, and to score it would flatter.
        let (alike, mut is_trained) = (copies.joining(UnionFind::new(sides.len())), vec![false; sides.len()]);
        for (sample, side) in samples.clone().zip(&sides) {
            is_trained[alike.root(sample) as usize] |= *side == Side::Train;
        }
        let is_repeat = |&sample: &u32| sides[sample as usize] == Side::Held && is_trained[alike.root(sample) as usize];
        match Vec::from_iter(samples.filter(is_repeat)) {
            repeats if repeats.is_empty() => {}
            repeats if 2 * repeats.len() > late => {
                tracing::warn!(
                    "{} of the latest samples are copies of earlier ones, which flatters the score",
                    repeats.len()
                );
            }
            repeats => {
                tracing::warn!("left out {} of the latest samples, which are copies of earlier ones", repeats.len());
                repeats.into_iter().for_each(|sample| sides[sample as usize] = Side::Neither);
            }
        }
        Ok(sides)
    }

    fn refusal(&self, cause: impl std::fmt::Display) -> Error {
        Error::input(&self.train().schema.name, cause)
    }
}

/// Joins the copies, likest first, and gives the links that were followed.
///
/// Samples of one class are alike anyway, as are a left and a right arrow in a mirror. So a loose link, or one between
/// classes, may not make a group of most of a class.
fn without_chains<'a>(mut groups: UnionFind, copies: &'a Copies, strata: &Strata) -> (UnionFind, Vec<&'a Link>) {
    let follow = |link: &&Link| {
        let ([a, b], has_classes) = (link.samples, !strata.names.is_empty());
        let is_across = has_classes && strata.of[a as usize] != strata.of[b as usize] && link.similarity < 1.0;
        let class = if has_classes { strata.size_around(a).min(strata.size_around(b)) } else { strata.of.len() };
        let is_small = groups.size(a) + groups.size(b) <= SMALL_GROUP.max(class / 2);
        let is_followed = is_small || (link.is_sure() && !is_across);
        is_followed && groups.join([a, b])
    };
    let links = copies.links.iter().filter(follow).collect();
    (groups, links)
}

/// Joins the copies, likest first, but cuts a group that is over a third of its class into pieces that can be held out.
fn cut_to_size(
    mut groups: UnionFind,
    whole: &UnionFind,
    links: &[&Link],
    strata: &Strata,
    how: &HoldOut<'_>,
) -> UnionFind {
    for &&Link { samples: [a, b], .. } in links {
        let class = strata.size_around(a);
        if 3 * whole.size(a) <= class || (groups.size(a) + groups.size(b)) as f64 <= how.share * class as f64 {
            groups.join([a, b]);
        }
    }
    groups
}
