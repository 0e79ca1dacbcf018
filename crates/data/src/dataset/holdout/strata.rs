//! The class by which each sample counts in a stratified split.

use std::collections::HashMap;

use crate::{Part, Result, TargetKind, TargetSummary};

pub(super) struct Strata {
    /// Each sample's stratum. 0 is that of the samples with no class.
    pub of: Vec<u32>,
    pub sizes: Vec<usize>,
    /// Each class's name, if a sample has only one.
    pub names: Vec<String>,
}

impl Strata {
    pub fn new(part: &Part, target: Option<&TargetSummary>) -> Result<Self> {
        let (mut of, mut names) = (Vec::new(), Vec::new());
        match target.map(|target| target.kind) {
            Some(TargetKind::Classes) => (of, names) = classes(part)?,
            Some(TargetKind::MultiHot | TargetKind::Objects) => of = rarest_labels(part)?,
            _ => {}
        }
        let mut sizes = vec![0; of.iter().max().map_or(0, |&last| last as usize + 1)];
        of.iter().for_each(|&stratum| sizes[stratum as usize] += 1);
        // Where most have a class of their own, as whole numbers may, no class can be on both sides.
        if of.is_empty() || 2 * sizes.iter().filter(|&&size| size == 1).count() > of.len() {
            return Ok(Self { of: vec![0; part.len() as usize], sizes: vec![part.len() as usize], names: Vec::new() });
        }
        Ok(Self { of, sizes, names })
    }

    /// The number of samples in this one's stratum.
    pub fn size_around(&self, sample: u32) -> usize {
        self.sizes[self.of[sample as usize] as usize]
    }
}

fn classes(part: &Part) -> Result<(Vec<u32>, Vec<String>)> {
    let (mut of, mut names, mut places) = (Vec::new(), vec![String::new()], HashMap::<String, u32>::new());
    let declared = part.declared_classes();
    part.for_each_target(&mut |_, _, cells| {
        let label = cells.ok().and_then(|cells| cells[0].label().ok());
        of.push(label.map_or(0, |label| {
            places.get(&*label).copied().unwrap_or_else(|| {
                let name = label.parse().ok().and_then(|number: usize| declared.get(number));
                places.insert(label.to_string(), names.len() as u32);
                names.push(name.map_or_else(|| label.to_string(), String::clone));
                names.len() as u32 - 1
            })
        }));
        Ok(())
    })?;
    Ok((of, names))
}

/// A sample with several labels or objects counts for the rarest.
fn rarest_labels(part: &Part) -> Result<Vec<u32>> {
    let (mut counts, mut of) = (Vec::<usize>::new(), Vec::new());
    for_each_labels(part, |labels| {
        for &label in labels {
            counts.resize(counts.len().max(label + 1), 0);
            counts[label] += 1;
        }
    })?;
    for_each_labels(part, |labels| {
        of.push(labels.iter().min_by_key(|&&label| counts.get(label)).map_or(0, |&label| label as u32 + 1));
    })?;
    Ok(of)
}

fn for_each_labels(part: &Part, mut visit: impl FnMut(&[usize])) -> Result<()> {
    if let Some(scenes) = &part.scenes {
        for number in part.numbers() {
            let objects = scenes.scenes[number].objects.iter().flatten();
            let mut labels = Vec::from_iter(objects.map(|object| object.category));
            labels.sort_unstable();
            labels.dedup();
            visit(&labels);
        }
        return Ok(());
    }
    part.for_each_target(&mut |_, _, cells| {
        let mut flags = Vec::new();
        for cell in cells.into_iter().flatten() {
            let _ = cell.numbers(|flag| flags.push(flag > 0.5));
            flags.extend((part.yes_no.is_some() && cell.seems_missing()).then_some(false));
        }
        visit(&Vec::from_iter((0..flags.len()).filter(|&label| flags[label])));
        Ok(())
    })
}
