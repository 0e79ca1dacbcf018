//! What the words in a path say about an image: whether it is an input or a target, and which part it is in.

use std::collections::HashMap;
use std::sync::LazyLock;

use crate::Split;
use crate::dataset::class_folders::words;
use crate::dataset::discover::split_of_word;

const MASKS: &str = "seg segs segmentation segmentations segmentationclass segmentationclassaug segmentationobject \
    trimap trimaps gtfine gtcoarse labelids labeltrainids instanceids manual manual1 manual2 matte mattes ann anno \
    semantic";
/// These may follow another word at once, as in `trainannot`.
const MASK_ENDINGS: &str = "mask masks annot annots annotation annotations";
/// A mask or an image.
const TARGETS: &str = "label labels lbl labelstr gt truth groundtruth target targets output outputs reference";
const CLEAN: &str = "clean cleaned hr hq high highres sharp denoised clear norain";
const DEGRADED: &str = "noisy noise lr lq low lowres blur blurry blurred degraded dirty hazy rain rainy corrupted \
    compressed downsampled";
const INPUTS: &str = "image images img imgs jpegimages pngimages imagestr leftimg8bit photo photos input inputs raw \
    frame frames original originals rgb sat source";
const FILLERS: &str = "color colour ground res resolution bicubic x2 x3 x4 x8";
/// Among several targets of one image, these come first and last.
const PREFERRED: &str = "labeltrainids labelids segmentationclass 1st manual semantic";
const AVOIDED: &str = "instanceids instance instances segmentationobject color colour rgb 2nd vis visualization \
    overlay preview";

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|own| own == word)
}

fn without_mask_ending(word: &str) -> Option<&str> {
    MASK_ENDINGS.split(' ').find_map(|ending| word.strip_suffix(ending))
}

/// What a word calls a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Input,
    Degraded,
    /// A mask or an image.
    Target,
    Clean,
    Mask,
}

impl Role {
    pub fn is_target(self) -> bool {
        self >= Self::Target
    }
}

/// The words that count.
pub(super) struct Vocabulary {
    /// Whether those for the quality of an image do. They are common in other names too.
    pub has_qualities: bool,
    /// The words of the targets' name, if that is known.
    pub given: Vec<String>,
}

impl Vocabulary {
    fn role(&self, word: &str) -> Option<Role> {
        static ROLES: LazyLock<HashMap<&str, Role>> = LazyLock::new(|| {
            use Role::{Clean, Degraded, Input, Mask, Target};
            let lists = [(MASKS, Mask), (TARGETS, Target), (INPUTS, Input), (CLEAN, Clean), (DEGRADED, Degraded)];
            lists.into_iter().flat_map(|(list, role)| list.split(' ').map(move |word| (word, role))).collect()
        });
        let counts = |role: &Role| self.has_qualities || !matches!(role, Role::Clean | Role::Degraded);
        let listed = ROLES.get(word).copied().filter(counts);
        listed.or(without_mask_ending(word).map(|_| Role::Mask))
    }

    fn is_telling(&self, word: &str) -> bool {
        self.role(word).is_some() || is_in(FILLERS, word) || self.given.iter().any(|given| given == word)
    }

    /// What a folder's name, or the telling words of a file's, call it.
    pub fn role_of(&self, name: &str) -> Option<Role> {
        words(name.trim_start_matches("seg_")).iter().filter_map(|word| self.role(word)).max()
    }

    /// The innermost folder that says anything decides.
    pub fn role_of_folder(&self, folder: &str) -> Option<Role> {
        folder.rsplit('/').find_map(|name| self.role_of(name))
    }

    /// What is left of a folder's path once the words for its role are gone.
    pub fn place(&self, folder: &str) -> String {
        let kept = words(folder).into_iter().filter_map(|word| match split_in(&word) {
            Some(split) => Some(split.to_string()),
            None => (!self.is_telling(&word)).then_some(word),
        });
        Vec::from_iter(kept).join(" ")
    }

    /// The words of a file's stem that say which sample it belongs to, and those that say what it is.
    pub fn parse(&self, stem: &str) -> (Vec<String>, String) {
        let (mut key, mut tag) = (Vec::new(), Vec::new());
        for word in words(&crate::composed(stem)) {
            // As in `mask001`, `001mask` and `001x2`.
            let is_digit = |c: char| c.is_ascii_digit();
            let (name, number) = match word.find(|c| is_digit(c) != word.starts_with(is_digit)) {
                Some(at) if word.starts_with(is_digit) => (&word[at..], &word[..at]),
                Some(at) => word.split_at(at),
                None => ("", ""),
            };
            if !name.is_empty() && self.is_telling(name) && !is_in(MASKS, &word) && !self.given.contains(&word) {
                key.push(number.to_owned());
                tag.push(name.to_owned());
            } else if self.is_telling(&word) {
                tag.push(word);
            } else {
                key.push(word);
            }
        }
        (key, tag.join(" "))
    }
}

fn split_in(word: &str) -> Option<Split> {
    split_of_word(without_mask_ending(word).unwrap_or(word))
}

/// The part that the innermost folder which names one does.
pub(super) fn split_of(folder: &str) -> Option<Split> {
    words(folder).iter().rev().find_map(|word| split_in(word))
}

pub(super) fn says_degraded(path: &str) -> bool {
    words(path).iter().any(|word| is_in(DEGRADED, word))
}

/// Whether its words call it a picture of a mask, or a mask of another kind.
pub(super) fn is_avoided(path: &str) -> bool {
    words(path).iter().any(|word| is_in(AVOIDED, word))
}

/// Lower for the likelier of several targets of one image.
pub(super) fn target_rank(path: &str) -> usize {
    let words = words(path);
    let preferred = PREFERRED.split(' ').position(|own| words.iter().any(|word| word == own));
    preferred.unwrap_or(10) + 100 * usize::from(is_avoided(path))
}
