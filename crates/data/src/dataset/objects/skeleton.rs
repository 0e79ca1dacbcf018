//! What a data set says about its objects' keypoints: their number, their names, and which of them a mirror swaps.

use std::collections::HashMap;
use std::sync::Arc;

use onnxfit_coco::{Category, IouType, Params};
use serde::{Deserialize, Serialize};

use super::Scenes;
use crate::Origin;

/// The most keypoints of one object.
pub(super) const MAX_KEYPOINTS: usize = 1024;
/// The words by which names tell a point from its twin.
const SIDES: [[&str; 2]; 2] = [["left", "right"], ["l", "r"]];

/// The point that each becomes in a mirror. Any number of classes may share the list.
pub(in crate::dataset) type Twins = Arc<[usize]>;

/// The keypoints that each object has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Skeleton {
    /// Their number. The objects of a class that has fewer lack the last ones.
    pub count: usize,
    /// Their names, if the data gives all classes the same.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// The spread of each, by which COCO's object keypoint similarity divides a distance, if the data states it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sigmas: Vec<f64>,
    /// Whether the files give a visibility after each x and y.
    pub has_visibility: bool,
    /// Whether it is known which points a mirror swaps.
    pub has_pairs: bool,
}

impl Skeleton {
    /// So many points, of which nothing else is known.
    pub fn new(count: usize, has_visibility: bool) -> Self {
        Self { count, has_visibility, ..Self::default() }
    }

    /// As in Ultralytics: the stated sigmas, else COCO's for 17 points with visibilities, else one over their number.
    pub fn sigmas_or_usual(&self) -> Vec<f64> {
        let person = self.has_visibility.then(|| Params::new(IouType::Keypoints).sigmas);
        let known = [self.sigmas.clone()].into_iter().chain(person).find(|sigmas| sigmas.len() == self.count);
        known.unwrap_or_else(|| vec![(self.count as f64).recip(); self.count])
    }

    /// Takes these sigmas, or says why not.
    pub(super) fn set_sigmas(&mut self, key: &str, sigmas: Vec<f64>) -> Result<(), String> {
        if sigmas.len() != self.count || !sigmas.iter().all(|sigma| sigma.is_finite() && *sigma > 0.0) {
            return Err(format!("`{key}` must be {} positive numbers, one for each keypoint", self.count));
        }
        self.sigmas = sigmas;
        Ok(())
    }
}

/// A name's words in lower case. `LeftEye2` has three, and `LEye` has two.
fn words(name: &str) -> Vec<String> {
    let (letters, mut spaced) = (Vec::from_iter(name.chars()), String::new());
    for (at, &letter) in letters.iter().enumerate() {
        let before = letters[at.saturating_sub(1)];
        let starts_word = letter.is_numeric() != before.is_numeric()
            || (letter.is_uppercase()
                && (before.is_lowercase() || letters.get(at + 1).is_some_and(|next| next.is_lowercase())));
        spaced.extend(starts_word.then_some(' '));
        spaced.push(if letter.is_alphanumeric() { letter } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

/// The point that each becomes in a mirror, if some names have a side and each of those has its twin.
pub(super) fn twins_by_name(names: &[String]) -> Option<Twins> {
    let names = Vec::from_iter(names.iter().map(|name| words(name)));
    let places: HashMap<&Vec<String>, usize> = names.iter().zip(0..).collect();
    let mirrored = |word: &String| {
        let other = SIDES.iter().find_map(|pair| Some(pair[1 - pair.iter().position(|side| side == word)?]));
        match other {
            Some(other) => other.to_owned(),
            // As in `lefteye`.
            None if word.contains("left") => word.replace("left", "right"),
            None => word.replace("right", "left"),
        }
    };
    let twin = |name: &Vec<String>| places.get(&Vec::from_iter(name.iter().map(mirrored))).copied();
    let twins = names.iter().map(twin).collect::<Option<Vec<_>>>()?;
    (places.len() == names.len() && !twins.iter().copied().eq(0..names.len())).then(|| twins.into())
}

impl Scenes {
    /// Finds the skeleton of a COCO file, whose `categories` are in the order of the classes.
    pub(super) fn find_skeleton(&mut self, categories: &[&Category], file: &str) {
        let mut lengths = vec![0; categories.len()];
        for scene in &mut self.scenes {
            for object in scene.objects.iter_mut().flatten().filter(|object| !object.geometry.keypoints.is_empty()) {
                let (length, usual) = (object.geometry.keypoints.len(), &mut lengths[object.category]);
                let named = 3 * categories[object.category].keypoints.len();
                let cause = match length {
                    _ if !length.is_multiple_of(3) => "its keypoints are not triples of x, y and visibility".into(),
                    _ if length > 3 * MAX_KEYPOINTS => format!("it is over the limit of {MAX_KEYPOINTS} keypoints"),
                    _ if *usual == 0 || *usual == length => {
                        *usual = length;
                        continue;
                    }
                    _ if length == named => format!("an earlier one has {} of its {} keypoints", *usual / 3, named / 3),
                    _ => format!("it has {} keypoints, but others of its class have {}", length / 3, *usual / 3),
                };
                let which = object.id.as_ref().map_or("an annotation".into(), |id| format!("annotation {id}"));
                scene.keypoint_fault = Some(scene.origin.clone().error(format_args!("{which}: {cause}")));
                object.geometry.keypoints = Vec::new().into();
            }
        }
        let longest = lengths.iter().copied().max().unwrap_or(0);
        for object in self.scenes.iter_mut().flat_map(|scene| scene.objects.iter_mut().flatten()) {
            if (1..longest).contains(&object.geometry.keypoints.len()) {
                object.geometry.keypoints.to_mut().resize(longest, 0.0);
            }
        }
        let names = |class: usize| Some(&categories[class].keypoints).filter(|names| 3 * names.len() == lengths[class]);
        let used = Vec::from_iter((0..categories.len()).filter(|&class| lengths[class] > 0));
        let Some(&first) = used.first() else { return };
        self.twins = (0..categories.len()).map(|class| twins_by_name(names(class)?)).collect();
        self.skeleton = Skeleton::new(longest / 3, true);
        self.skeleton.has_pairs = used.iter().all(|&class| self.twins[class].is_some());
        if let Some(shared) = names(first).filter(|_| used.iter().all(|&class| names(class) == names(first))) {
            self.skeleton.names.clone_from(shared);
        }
        let mut stated =
            used.iter().filter(|&&class| lengths[class] == longest).map(|&class| &categories[class].sigmas);
        if let Some(sigmas) = stated.find(|sigmas| !sigmas.is_empty()) {
            let refusal = self.skeleton.set_sigmas("sigmas", sigmas.clone()).err();
            self.skeleton_fault = refusal.map(|cause| Origin::file(file).error(cause));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_show_the_pairs_only_if_each_side_has_its_twin() {
        let twins = |names: &str| Some(twins_by_name(&Vec::from_iter(names.split(',').map(String::from)))?.to_vec());
        assert_eq!(twins("nose,left_eye,right_eye,Right Ear,Left Ear"), Some(vec![0, 2, 1, 4, 3]));
        assert_eq!(twins("L_F_Paw,R_F_Paw,LEye,REye,tail,leftear,rightear"), Some(vec![1, 0, 3, 2, 4, 6, 5]));
        assert_eq!(twins("wingL1,wingR1,top-left,top-right"), Some(vec![1, 0, 3, 2]));
        assert_eq!(["head,tail", "1,2,3", "left_eye,right_eye,left_ear"].map(twins), [None, None, None]);
    }
}
