//! Matching the data's classes to a model's.

use std::collections::HashSet;

use onnxfit_data::{Class, IGNORED};

use crate::shared::labels::{is_numbered, numbered};

/// The classes that a model has now.
#[derive(Clone, Copy)]
pub(crate) struct ModelClasses<'a> {
    pub count: usize,
    /// Empty if the model stores none.
    pub names: &'a [String],
}

/// An example, if the classes are amounts with a sign or a unit, such as `$1,200` or `12 kg`, and too many for grades.
pub(super) fn amount_among(classes: &[Class]) -> Option<&str> {
    const MOST_GRADES: usize = 20;
    fn unit(name: &str) -> Option<String> {
        let is_number = |c: char| c.is_ascii_digit() || ",.'-+()".contains(c);
        let start = name.find(|c: char| c.is_ascii_digit())?;
        let (before, after) = (name[..start].trim_matches(is_number), name[start..].trim_start_matches(is_number));
        let is_sign = |part: &str| part.contains(['$', '€', '£', '¥', '₹', '%', '°']);
        let has_unit = is_sign(before) || (before.is_empty() && (is_sign(after) || after.starts_with(' ')));
        has_unit.then(|| format!("{before}{after}"))
    }
    let middle = &classes.get(classes.len() / 2).filter(|_| classes.len() > MOST_GRADES)?.name;
    let own = unit(middle)?;
    let alike = classes.iter().filter(|class| unit(&class.name).is_some_and(|other| other == own)).count();
    (10 * alike >= 9 * classes.len()).then_some(middle)
}

/// The classes of a data set in which each sample has one.
pub(crate) struct DataClasses<'a> {
    classes: Vec<&'a Class>,
    /// Each class as a whole number, if all are.
    numbers: Option<Vec<i64>>,
}

impl<'a> DataClasses<'a> {
    pub fn new(classes: &'a [Class]) -> Self {
        let classes: Vec<&Class> = classes.iter().filter(|class| class.name.parse() != Ok(IGNORED)).collect();
        Self { numbers: classes.iter().map(|class| class.name.parse().ok()).collect(), classes }
    }

    pub fn names(&self) -> Vec<String> {
        self.classes.iter().map(|class| class.name.clone()).collect()
    }

    /// The labels for the model's head, if the data's classes are the model's.
    pub fn matching(&self, known: ModelClasses<'_>) -> Option<Vec<String>> {
        let is_same_count = self.classes.len() == known.count;
        if known.names.is_empty() && is_same_count {
            return Some(self.names());
        }
        let names = if known.names.is_empty() { numbered(known.count) } else { known.names.to_vec() };
        let stored: HashSet<&String> = names.iter().collect();
        let is_same_set = is_same_count && self.classes.iter().all(|class| stored.contains(&class.name));
        let takes_indices = is_numbered(&names) || names.iter().all(|name| name.parse::<f64>().is_err());
        (is_same_set || (takes_indices && self.are_indices_of(known.count))).then_some(names)
    }

    /// Whether the classes are numbers that run to the last of `count`, perhaps with gaps. What lies outside is
    /// likelier a mistake, to be reported, than a new class if it is a single sample, or if it is a mark such as -1 or
    /// 99 that does not continue the numbering.
    fn are_indices_of(&self, count: usize) -> bool {
        let Some(numbers) = &self.numbers else { return false };
        let outside = numbers.iter().zip(&self.classes).filter(|(number, _)| !(0..count as i64).contains(number));
        let inside = numbers.len() - outside.clone().count();
        let are_marks = 2 * inside > count && !numbers.contains(&(count as i64));
        numbers.contains(&(count as i64 - 1)) && (are_marks || outside.map(|(_, class)| class.count).sum::<u64>() <= 1)
    }

    /// The labels for a head that must stay, whatever the data holds. Numbers in arrays are always indices.
    pub fn forced(&self, known: ModelClasses<'_>, is_array: bool) -> Option<Vec<String>> {
        if !known.names.is_empty() {
            Some(known.names.to_vec())
        } else if self.classes.len() == known.count && !(is_array && self.numbers.is_some()) {
            Some(self.names())
        } else if self.numbers.is_some() {
            Some(numbered(known.count))
        } else {
            let spare = (self.classes.len()..known.count).map(|class| format!("(unused {class})"));
            (self.classes.len() < known.count).then(|| self.names().into_iter().chain(spare).collect())
        }
    }
}
