//! Finds the labels that stand for no label, as -1 does in GLUE and in scikit-learn, and leaves their rows out.

use std::collections::BTreeMap;
use std::fmt;

use super::{Class, Input, LeftOut, OpenOptions, Part, Split, TargetKind, TargetSummary};
use crate::format::{Value, parse_number};
use crate::{Error, Origin, Result};

pub(super) type Parts = BTreeMap<Split, Part>;

pub(super) const NUMBERS: [f64; 6] = [-1.0, -9.0, -99.0, -100.0, -999.0, -9999.0];
/// SNLI's own files have the first.
const SIGNS: [&str; 2] = ["-", "?"];
const WORDS: [&str; 3] = ["unlabeled", "unlabelled", "unsup"];
/// A mark is rare if at most one of so many rows has it.
const RARE: u64 = 20;

/// A label that may be a class, or may stand for none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DoubtfulLabel {
    /// As its class is named.
    pub name: String,
    /// Whether it lies among several columns of 0 and 1, where it may be a number rather than a class.
    pub is_among_columns: bool,
    first: String,
}

impl DoubtfulLabel {
    pub(super) fn among_columns(first: Origin) -> Self {
        Self { name: "-1".into(), is_among_columns: true, first: first.to_string() }
    }
}

impl fmt::Display for DoubtfulLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, is_among_columns, first } = self;
        if *is_among_columns {
            return write!(
                f,
                "{first}: `{name}` among the targets' 0 and 1 may stand for a label that is not known, or may be a \
                 number; --task classify learns the other labels, and --task regress learns the numbers"
            );
        }
        write!(
            f,
            "{first}: the label `{name}` may be a class, or may stand for no label; list the classes in --labels, \
             with `{name}` to learn it, or without it to leave its rows out"
        )
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Class,
    Open,
    NoLabel,
}

fn is_mark(name: &str) -> bool {
    let is_word = SIGNS.contains(&name) || WORDS.iter().any(|word| name.eq_ignore_ascii_case(word));
    is_word || parse_number(name).is_some_and(|number| NUMBERS.contains(&number))
}

fn holds(cells: &[Value<'_>], mark: &str) -> bool {
    cells[0].label().is_ok_and(|label| label == mark)
}

/// How a mark lies in the training part.
#[derive(Default)]
struct Census {
    rows: u64,
    marked: u64,
    first: Option<Origin>,
    /// The runs of marked rows, and those of other equal labels.
    runs: [u64; 2],
    has_other_negatives: bool,
}

impl Census {
    fn of(part: &Part, mark: &str) -> Result<Self> {
        let (mut census, mut previous) = (Self::default(), String::new());
        part.for_each_target(&mut |block, row, cells| {
            let Some(label) = cells.ok().and_then(|cells| cells[0].label().ok()) else { return Ok(()) };
            census.rows += 1;
            if label == mark {
                census.marked += 1;
                census.first.get_or_insert_with(|| block.origin(row));
            } else {
                census.has_other_negatives |= parse_number(&label).is_some_and(|number| number < 0.0);
            }
            census.runs[usize::from(label != mark)] += u64::from(label != previous);
            previous = label.into_owned();
            Ok(())
        })?;
        Ok(census)
    }

    fn is_rare(&self) -> bool {
        RARE * self.marked <= self.rows
    }
}

/// What the other classes, and the mark's share of the rows, say about it.
fn weigh(mark: &str, others: &[&Class], census: &Census, input: &Input) -> Verdict {
    let clear_if = |is_clear: bool| if is_clear { Verdict::NoLabel } else { Verdict::Open };
    let Some(number) = parse_number(mark) else {
        // A sign is a class among other signs, or among the characters of an alphabet.
        let are_signs = others.iter().any(|class| !class.name.contains(char::is_alphanumeric))
            || others.iter().filter(|class| class.name.chars().count() == 1).count() >= 10;
        return match SIGNS.contains(&mark) {
            true if are_signs => Verdict::Class,
            true => clear_if(census.is_rare()),
            false => Verdict::NoLabel,
        };
    };
    let count_of = |value: f64| others.iter().find(|own| parse_number(&own.name) == Some(value)).map(|own| own.count);
    let are_names = others.iter().all(|class| parse_number(&class.name).is_none());
    match (count_of(0.0), count_of(-number)) {
        _ if census.has_other_negatives => Verdict::Class,
        _ if census.marked == 0 || are_names => Verdict::NoLabel,
        // Three levels about zero are a usual scale, unless the lowest is out of proportion or was appended.
        (Some(zeros), Some(opposites)) if others.len() == 2 => {
            let rest = census.rows - census.marked;
            let rarer = rest as f64 * zeros.min(opposites) as f64 / (zeros + opposites) as f64;
            let is_appended = census.runs[0] == 1 && census.marked >= 8 && census.runs[1] >= 8;
            let is_odd = 4.0 * (census.marked as f64) < rarer || census.marked > 4 * rest;
            if is_odd || is_appended { Verdict::Open } else { Verdict::Class }
        }
        _ if number != -1.0 => Verdict::NoLabel,
        (None, _) => clear_if(others.len() > 2 || census.is_rare()),
        (Some(zeros), ones) => {
            // Where 0 is scarce too, -1 may be the tail of a scale.
            let is_tail = ones.is_some_and(|ones| 2 * zeros < ones);
            let is_entailment = matches!(input, Input::Texts { .. }) && others.len() == 3;
            clear_if(is_entailment || (census.is_rare() && !is_tail))
        }
    }
}

/// The verdict on a mark among classes, and how it lies.
fn among_classes(
    mark: &str,
    others: &[&Class],
    train: &Part,
    options: &OpenOptions,
) -> Result<(Verdict, Option<Origin>)> {
    let is_known =
        |name: &str| options.classes.iter().any(|own| Value::Text(own.into()).label().is_ok_and(|own| own == name));
    if others.len() < 2 || is_known(mark) {
        return Ok((Verdict::Class, None));
    }
    let (census, input) = (Census::of(train, mark)?, &train.schema.input);
    let are_all_known = options.knows_all_classes
        && (options.classes.len() == others.len() || others.iter().take(100).all(|class| is_known(&class.name)));
    // In arrays, and alone among rows of numbers, such a label is as likely a mistake that the user must hear of.
    let may_be_mistake = match input {
        Input::Arrays { .. } => true,
        Input::Features { .. } => census.marked == 1,
        _ => false,
    };
    let verdict = match weigh(mark, others, &census, input) {
        _ if are_all_known => Verdict::NoLabel,
        Verdict::NoLabel if may_be_mistake && census.marked > 0 => Verdict::Open,
        verdict => verdict,
    };
    Ok((verdict, census.first))
}

/// The marks that clearly stand for no label, and one that may.
pub(super) fn find(
    target: &TargetSummary,
    parts: &Parts,
    options: &OpenOptions,
) -> Result<(Vec<String>, Option<DoubtfulLabel>)> {
    let (train, least) = (&parts[&Split::Train], target.range.map_or(0.0, |(least, _)| least));
    let (marks, others): (Vec<&Class>, Vec<&Class>) = target.classes.iter().partition(|class| is_mark(&class.name));
    let (mut clear, mut doubt) = (Vec::new(), None);
    let greatest = target.range.map_or(0.0, |(_, greatest)| greatest);
    // A mark keeps many numbered classes from looking like such.
    let are_indices = greatest < 1.1 * others.len() as f64
        && others.iter().map(|class| class.count).sum::<u64>() >= 4 * others.len() as u64;
    if target.shape.iter().product::<usize>() != 1 {
        return Ok((clear, doubt));
    } else if !train.declared_classes().is_empty() {
        clear.extend(NUMBERS.iter().filter(|&&number| number >= least).map(f64::to_string));
    } else if !target.classes.is_empty() && (target.kind == TargetKind::Classes || are_indices) {
        for Class { name, .. } in marks {
            match among_classes(name, &others, train, options)? {
                (Verdict::NoLabel, _) => clear.push(name.clone()),
                (Verdict::Open, first) => {
                    let first = first.map_or(train.schema.name.clone(), |origin| origin.to_string());
                    doubt = Some(DoubtfulLabel { name: name.clone(), is_among_columns: false, first });
                }
                (Verdict::Class, _) => {}
            }
        }
    } else if NUMBERS.contains(&least) && greatest > 0.0 {
        // Among scores, as in STS-B, the mark is the only value below zero.
        let are_scores = target.classes.is_empty() && train.schema.input.text().is_some() && greatest > -least;
        let is_far = least <= -999.0 && greatest < -least / 2.0 && train.own.is_none();
        if (are_scores || is_far) && !Census::of(train, &least.to_string())?.has_other_negatives {
            clear.push(least.to_string());
        }
    }
    Ok((clear, doubt))
}

/// Leaves out the rows that have this label.
pub(super) fn leave_out_mark(parts: &mut Parts, mark: &str) -> Result<Option<LeftOut>> {
    let reason = "it stands for no label, unless --labels lists it";
    leave_out(parts, &format!("with the label {mark}"), reason, |cells| holds(cells, mark))
}

/// Leaves out and names the rows whose targets pass a test, and a part that has no others.
pub(super) fn leave_out(
    parts: &mut Parts,
    which: &str,
    reason: &'static str,
    test: impl Fn(&[Value<'_>]) -> bool,
) -> Result<Option<LeftOut>> {
    let (mut count, mut first) = (0, None);
    for (split, part) in parts.iter_mut() {
        let mut are_kept = Vec::new();
        part.for_each_target(&mut |block, row, cells| {
            let is_left_out = cells.is_ok_and(&test);
            if is_left_out {
                first.get_or_insert_with(|| block.origin(row));
            }
            are_kept.push(!is_left_out);
            Ok(())
        })?;
        let own = are_kept.iter().filter(|&&is_kept| !is_kept).count();
        if own == are_kept.len() && *split == Split::Train {
            return Err(Error::input(&part.schema.name, format_args!("it has only rows {which}: {reason}")));
        } else if own > 0 {
            *part = part.those(are_kept.into_iter());
            part.fingerprint = part.fingerprint.clone().with(format!("the number of rows {which}"), own);
        }
        count += own;
    }
    parts.retain(|_, part| !part.is_empty());
    Ok(first.map(|first| {
        let name = format!("{count} {} {which}", if count == 1 { "row" } else { "rows" });
        tracing::warn!("left out {name}, such as {}: {reason}", crate::redact(&first.to_string()));
        LeftOut { name, reason }
    }))
}
