//! Keypoints in YOLO's form: numbers after each box, which `kpt_shape` and other settings describe.

use super::skeleton::{MAX_KEYPOINTS, Twins, twins_by_name};
use super::yaml::Settings;
use super::yolo::FARTHEST;
use super::{Scenes, Skeleton};
use crate::Error;
use crate::source::Blob;

/// A class and a box.
const LEADING: usize = 5;

#[derive(Clone, Default)]
pub(super) struct Pose {
    /// Whether the settings say that there are keypoints.
    is_stated: bool,
    skeleton: Skeleton,
    twins: Option<Twins>,
    fault: Option<Error>,
}

/// The visibilities of a line, if it is a box and then points that each have one.
fn visibilities(numbers: &[f64]) -> Option<impl Iterator<Item = f64> + use<'_>> {
    let (points, rest) = numbers.get(LEADING..)?.as_chunks::<3>();
    let is_sound = rest.is_empty() && points.iter().all(|point| [0.0, 1.0, 2.0].contains(&point[2]));
    is_sound.then(|| points.iter().map(|point| point[2]))
}

/// Whether a line surely has keypoints. No polygon has a 2, which marks a visible one.
pub(super) fn has_visibilities(numbers: &[f64]) -> bool {
    visibilities(numbers).is_some_and(|mut all| all.any(|visibility| visibility == 2.0))
}

impl Pose {
    /// What is wrong with the settings matters only to a run that uses the keypoints.
    pub fn of(settings: &Settings, file: &Blob) -> Self {
        let mut pose = Self { is_stated: settings.contains_key("kpt_shape"), ..Self::default() };
        if pose.is_stated {
            pose.fault = pose.read(settings).err().map(|cause| file.error(cause));
        }
        pose
    }

    fn read(&mut self, settings: &Settings) -> Result<(), String> {
        let items = |key: &str| {
            let items = settings.get(key).map(|setting| &setting.items[..]);
            items.filter(|items| !matches!(items.concat().as_str(), "" | "~" | "null"))
        };
        let indices =
            |key: &str| Some(Vec::from_iter(items(key)?.iter().map(|item| item.parse().unwrap_or(usize::MAX))));
        let Some(&[count @ 1..=MAX_KEYPOINTS, numbers @ (2 | 3)]) = indices("kpt_shape").as_deref() else {
            return Err(format!("`kpt_shape` must be the number of keypoints, up to {MAX_KEYPOINTS}, and then 2 or 3"));
        };
        self.skeleton = Skeleton::new(count, numbers == 3);
        if let Some(setting) = settings.get("kpt_names") {
            let names = setting.inner.first().unwrap_or(&setting.items);
            if names.len() == count && setting.inner.iter().all(|own| own == names) {
                self.skeleton.names.clone_from(names);
            }
        }
        self.twins = match indices("flip_idx") {
            Some(twins) if twins.len() == count && (0..count).all(|point| twins.contains(&point)) => Some(twins.into()),
            Some(_) => return Err(format!("`flip_idx` must hold each number from 0 to {} once", count - 1)),
            None => twins_by_name(&self.skeleton.names),
        };
        items("kpt_oks_sigmas").map_or(Ok(()), |items| {
            let sigmas = items.iter().map(|item| item.parse().unwrap_or(f64::NAN));
            self.skeleton.set_sigmas("kpt_oks_sigmas", sigmas.collect())
        })
    }

    /// Where the settings give no number of points, it follows from the `length` of a line that surely has some.
    pub fn seen_in(&self, length: Option<usize>) -> Self {
        let mut pose = self.clone();
        if let (0, Some(length)) = (self.skeleton.count, length) {
            pose.skeleton = Skeleton::new(((length - LEADING) / 3).min(MAX_KEYPOINTS), true);
        }
        pose
    }

    /// Whether the numbers after a line's box are keypoints, rather than more of a polygon.
    pub fn claims(&self, numbers: &[f64]) -> bool {
        let count = self.skeleton.count;
        let is_alike = || has_visibilities(numbers) || visibilities(numbers).is_some_and(|all| all.count() == count);
        // A sixth number is a model's confidence.
        numbers.len() > LEADING + 1 && (self.is_stated || (count > 0 && is_alike()))
    }

    /// The x, y and visibility of each point, from the numbers after a box.
    pub fn keypoints(&self, numbers: &[f64]) -> Result<Vec<f64>, String> {
        let (count, each) = (self.skeleton.count, 2 + usize::from(self.skeleton.has_visibility));
        if numbers.len() != count * each {
            return Err(format!(
                "expected {count} keypoints of {each} numbers after the box, but found {}",
                numbers.len()
            ));
        }
        let point = |numbers: &[f64]| {
            let (x, y) = (numbers[0], numbers[1]);
            // Without visibilities, a negative coordinate marks a point that is not labelled.
            let visibility = numbers.get(2).copied().unwrap_or(if x < 0.0 || y < 0.0 { 0.0 } else { 2.0 });
            match [x, y].into_iter().find(|value| visibility > 0.0 && !(-FARTHEST..=FARTHEST).contains(value)) {
                Some(far) => Err(format!("{far} is out of range: coordinates run from 0 to 1, and are not pixels")),
                None => Ok(if visibility > 0.0 { [x, y, visibility] } else { [0.0; 3] }),
            }
        };
        Ok(numbers.chunks(each).map(point).collect::<Result<Vec<_>, _>>()?.into_flattened())
    }

    pub fn describe(self, scenes: &mut Scenes) {
        scenes.skeleton = Skeleton { has_pairs: self.twins.is_some(), ..self.skeleton };
        scenes.skeleton_fault = self.fault;
        scenes.twins = vec![self.twins; scenes.categories.len()];
    }
}
