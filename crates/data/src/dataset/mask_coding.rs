//! How the values of a mask stand for classes, where they are not plain indices.

use std::fmt;

use serde::Serialize;

use super::IGNORED;

const WHITE: usize = 255;

/// The reading of a target that has a class for each pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MaskCoding {
    /// The greatest class.
    pub greatest: usize,
    /// Whether 255 stands for the class 1.
    pub is_black_and_white: bool,
    /// The value of pixels that have no class.
    pub void: Option<i64>,
}

impl MaskCoding {
    pub(super) fn class_of(self, value: f64) -> f64 {
        match self.void {
            Some(void) if value == void as f64 => IGNORED as f64,
            _ if self.is_black_and_white && value == WHITE as f64 => 1.0,
            _ => value,
        }
    }
}

impl fmt::Display for MaskCoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_black_and_white {
            return f.write_str("masks of 0 and 255");
        }
        write!(f, "masks of the classes 0 to {}", self.greatest)?;
        self.void.iter().try_for_each(|void| write!(f, ", where {void} is ignored"))
    }
}

/// Which of the values from 0 to 255 occur.
pub(super) struct Levels([bool; WHITE + 1]);

impl Default for Levels {
    fn default() -> Self {
        Self([false; WHITE + 1])
    }
}

impl Levels {
    pub fn add(&mut self, value: f64) {
        self.0[(value as usize).min(WHITE)] |= value >= 0.0;
    }

    /// The coding of whole numbers in this range. `None` if they are plain indices, or seem to be no classes.
    pub fn coding(&self, (least, greatest): (f64, f64), are_floats: bool) -> Option<MaskCoding> {
        let classes = Vec::from_iter((0..WHITE).filter(|&level| self.0[level]));
        let (last, has_white) = (classes.last().copied().unwrap_or(0), self.0[WHITE]);
        // Gray levels fill the whole range, or lie far apart in it.
        let are_indices = last < WHITE - 1 && last < 4 * classes.len() + 20 && greatest <= WHITE as f64;
        let coding = |greatest, is_black_and_white, void| Some(MaskCoding { greatest, is_black_and_white, void });
        match (least as i64, has_white) {
            _ if !are_indices => None,
            (0.., true) if last == 0 => coding(1, true, None),
            (0.., true) => coding(last, false, Some(WHITE as i64)),
            (-1, false) if self.0[0] => coding(last, false, Some(-1)),
            (0.., false) if are_floats => coding(last, false, None),
            _ => None,
        }
    }
}
