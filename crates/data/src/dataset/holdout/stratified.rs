//! Holds out whole groups at random, so that each class gives its share.

use super::HoldOut;
use super::strata::Strata;
use crate::Rng;
use crate::dataset::copies::UnionFind;

pub(super) struct Choice<'a> {
    strata: &'a Strata,
    pub is_held: Vec<bool>,
    pub held: usize,
    /// How many samples of each stratum are left for training.
    left: Vec<usize>,
}

/// Whether a sample of every class can be held out, without going far beyond the share.
fn is_each_scored(strata: &Strata, how: &HoldOut) -> bool {
    let wanted = how.count_of(strata.of.len());
    strata.sizes.iter().filter(|&&size| size > 1).count() <= wanted.max(2 * wanted - 2)
}

impl<'a> Choice<'a> {
    /// These samples, if they part no group and each class gives its share to within one.
    pub fn if_fair(is_held: Vec<bool>, strata: &'a Strata, groups: &UnionFind, how: &HoldOut) -> Option<Self> {
        let (mut left, is_each_scored) = (strata.sizes.clone(), is_each_scored(strata, how));
        strata.of.iter().zip(&is_held).for_each(|(&stratum, &is_held)| left[stratum as usize] -= usize::from(is_held));
        let is_fair = |(&size, &left): (&usize, &usize)| {
            let is_near = ((size - left) as f64 - how.share * size as f64).abs() <= 1.0;
            size == 0 || (is_near && left > 0 && (left < size || size == 1 || !is_each_scored))
        };
        let is_whole = is_held.iter().zip(0..).all(|(&own, sample)| own == is_held[groups.root(sample) as usize]);
        let held = is_held.len() - left.iter().sum::<usize>();
        (is_whole && strata.sizes.iter().zip(&left).all(is_fair)).then_some(Self { strata, is_held, held, left })
    }

    pub fn new(strata: &'a Strata, groups: &UnionFind, how: &HoldOut) -> Self {
        let (samples, mut rng) = (strata.of.len(), Rng::keyed(&[how.seed]));
        let mut members = Vec::from_iter(0..samples as u32);
        members.sort_by_cached_key(|&sample| groups.root(sample));
        let mut pools = vec![Vec::new(); strata.sizes.len()];
        for group in members.chunk_by(|&a, &b| groups.root(a) == groups.root(b)) {
            let rarest = group.iter().min_by_key(|&&sample| strata.size_around(sample)).unwrap_or(&group[0]);
            pools[strata.of[*rarest as usize] as usize].push(group);
        }
        // Rare classes choose first, and the common ones make up the count.
        let mut order = Vec::from_iter(0..pools.len());
        rng.shuffle(&mut order);
        order.sort_by_key(|&stratum| strata.sizes[stratum]);

        let wanted = how.count_of(samples);
        let is_each_scored = is_each_scored(strata, how);
        let mut choice = Self { strata, is_held: vec![false; samples], held: 0, left: strata.sizes.clone() };
        let mut unvisited = samples;
        for stratum in order {
            let pool = &mut pools[stratum];
            let size: usize = pool.iter().map(|group| group.len()).sum();
            let due = wanted.saturating_sub(choice.held) as f64 * size as f64 / unvisited.max(1) as f64;
            let quota = (due.round() as usize).min((2.0 * how.share * size as f64) as usize + 1);
            let needs_one = choice.left[stratum] == strata.sizes[stratum] && (is_each_scored || quota > 0);
            rng.shuffle(pool);
            // Beside one huge group, the few other samples are needed for training too.
            let most_groups = (pool.len() as f64 * (2.0 * how.share).max(0.5)).ceil() as usize;
            choice.fill(pool, quota, most_groups, needs_one);
            unvisited -= size;
        }
        choice
    }

    /// Takes the groups that fit into the quota, and then the smallest if that comes nearer to it.
    fn fill(&mut self, pool: &mut Vec<&[u32]>, quota: usize, most_groups: usize, needs_one: bool) {
        let (mut room, mut taken) = (quota, 0);
        pool.retain(|group| {
            let is_taken = group.len() <= room && taken < most_groups && self.take(group);
            if is_taken {
                (room, taken) = (room - group.len(), taken + 1);
            }
            !is_taken
        });
        pool.retain(|group| taken < most_groups && (group.len() < 2 * room || (needs_one && taken == 0)));
        pool.sort_by_key(|group| group.len());
        _ = pool.iter().any(|group| self.take(group));
    }

    /// Holds a group out, unless it has the last training sample of a class.
    fn take(&mut self, group: &[u32]) -> bool {
        let strata = self.strata;
        let classes = group.iter().map(|&sample| strata.of[sample as usize] as usize);
        classes.clone().for_each(|class| self.left[class] -= 1);
        if classes.clone().any(|class| self.left[class] == 0) {
            classes.for_each(|class| self.left[class] += 1);
            return false;
        }
        group.iter().for_each(|&sample| self.is_held[sample as usize] = true);
        self.held += group.len();
        true
    }

    /// The strata with no sample held out, though their share is one or more.
    pub fn unscored(&self, how: &HoldOut) -> Vec<usize> {
        let sizes = &self.strata.sizes;
        let is_due = |size: usize| size > 1 && how.share * size as f64 >= 0.5;
        (0..sizes.len()).filter(|&stratum| self.left[stratum] == sizes[stratum] && is_due(sizes[stratum])).collect()
    }

    /// Whether about as much is held out as was asked for, and that stands for most of the data.
    pub fn is_usable(&self, how: &HoldOut) -> bool {
        let (samples, wanted) = (self.is_held.len(), how.count_of(self.is_held.len()));
        let unscored: usize = self.unscored(how).into_iter().map(|stratum| self.strata.sizes[stratum]).sum();
        4 * self.held >= wanted && self.held <= wanted + 3 * samples / 10 && 3 * unscored <= samples
    }
}
