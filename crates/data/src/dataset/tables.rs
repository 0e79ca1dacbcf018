//! From files that show as tables to a data set: its roles, its parts and its target.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use onnxfit_tensor::DType;

use super::class_folders::ClassFolders;
use super::discover::{self, Found};
use super::features::FeatureKind;
use super::files::Indexed;
use super::part::Schema;
use super::summary::{Tally, sorted_classes};
use super::{
    Class, Column, ColumnKind, Dataset, Description, Form, Input, LabelSets, LeftOut, OpenOptions, Part, Split,
    TargetKind, TargetSummary, TextUse, first_texts, identity, label_sets, listed, roles, unlabelled, yes_no,
};
use crate::format::{Opening, Table, Value, spans};
use crate::limits::MAX_CLASSES;
use crate::{Error, Fingerprint, IGNORED, Result};

type Splits = BTreeMap<Split, (Vec<Box<dyn Table>>, Fingerprint)>;

pub(super) fn open(
    name: &str,
    found: Found,
    archive: Option<Indexed<'_>>,
    options: &OpenOptions,
    opening: &mut Opening,
) -> Result<Dataset> {
    let (form, files) = (found.form, found.files());
    let (splits, unused_folders) = open_splits(name, found, archive, options, opening)?;
    assemble(name, (form, files), splits, unused_folders, options)
}

/// A data set of one table that is not in a file.
pub(super) fn of_one(
    name: &str,
    form: Form,
    (table, fingerprint): (Box<dyn Table>, Fingerprint),
    options: &OpenOptions,
) -> Result<Dataset> {
    let tables = Vec::from_iter((!table.blocks().is_empty()).then_some(table));
    assemble(name, (form, 0), Splits::from([(Split::Train, (tables, fingerprint))]), Vec::new(), options)
}

fn assemble(
    name: &str,
    (form, files): (Form, usize),
    mut splits: Splits,
    unused_folders: Vec<LeftOut>,
    options: &OpenOptions,
) -> Result<Dataset> {
    let no_samples = || Error::input(name, "it holds no samples");
    let first = splits.get(&Split::Train).and_then(|(tables, _)| tables.first()).ok_or_else(no_samples)?;
    let roles::Roles { columns, input, mut targets, target_kind, features, mut left_out, has_spans, text_lists } =
        roles::assign(&**first, form, options)?;
    let (input_names, all_names) = (input.columns(), first.columns().to_vec());
    if target_kind == Some(TargetKind::Texts) || options.text_use == TextUse::Generation {
        // A completion is joined to its prompt, so the spaces between them count.
        let is_joined = targets.iter().all(|target| target.name.eq_ignore_ascii_case("completion"));
        splits.values_mut().flat_map(|(tables, _)| tables).for_each(|table| table.read_verbatim(is_joined));
    }
    for (tables, _) in splits.values_mut() {
        let adapted = |table: Box<dyn Table>| {
            let find = |name: &String| roles::Finder::new(&*table).find(name).ok();
            match has_spans.then(|| find(&input_names[0]).zip(find(&targets[0].name))).flatten() {
                Some(columns) => spans::as_tags(table, columns.into()),
                None => Ok(first_texts::with_first_texts(table, &text_lists)),
            }
        };
        *tables = std::mem::take(tables).into_iter().map(adapted).collect::<Result<_>>()?;
    }

    let may_hold_sets = form.is_table()
        && form != Form::TextFiles
        && target_kind.is_none()
        && !options.is_first_edition
        && !is_sequence(&input, &targets);
    let sets = match &targets[..] {
        [target] if may_hold_sets => find_sets(&splits, &target.name, options)?,
        _ => None,
    };
    let multi_hot = sets.as_ref().map(|(sets, _)| {
        targets[0].kind = ColumnKind::Array { dtype: DType::U8, shape: vec![sets.classes.len()] };
        label_sets::multi_hot(sets, &targets[0].name)
    });
    let is_text = matches!(form, Form::Csv | Form::JsonLines | Form::Xlsx);
    let schema = Arc::new(Schema {
        name: name.into(),
        input,
        input_names,
        targets,
        features,
        all_names,
        is_text,
        image_rules: options.image_rules(),
    });

    let mut parts = BTreeMap::new();
    for (split, (tables, fingerprint)) in splits {
        let bind = |table| schema.bind(multi_hot.iter().fold(table, |table, wrap| wrap(table)));
        match tables.into_iter().map(bind).collect::<Result<Vec<_>>>() {
            Ok(files) if files.is_empty() => tracing::warn!("{name}: left out the {split} part, which is empty"),
            Ok(files) => {
                let mut part = Part::new(schema.clone(), files, fingerprint);
                part.lists_files =
                    matches!(schema.input, Input::Images { .. }) && (form == Form::Images || form.is_table());
                parts.insert(split, part);
            }
            // A competition's test part has no labels.
            Err(error) if split == Split::Test => tracing::warn!("left out the test part: {error}"),
            Err(error) => return Err(error),
        }
    }
    if !options.is_first_edition && !schema.targets.is_empty() && form.has_names() && is_withheld(&parts)? {
        tracing::warn!("{name}: left out the test part, whose labels are all -1 or missing");
        parts.remove(&Split::Test);
    }
    if schema.targets.iter().any(|target| text_lists.contains(&target.name)) {
        let is_empty = |cells: &[Value<'_>]| matches!(cells[0], Value::Missing);
        left_out.extend(unlabelled::leave_out(&mut parts, "with no answer", "its list is empty", is_empty)?);
    }
    let target = match target_kind.filter(|_| !schema.targets.is_empty()) {
        Some(TargetKind::Tags) => Some(count_tags(&schema, &parts)?),
        Some(kind) => Some(TargetSummary::bare(schema.target_name(), kind)),
        None if sets.is_some() || options.is_before_third_edition || !form.has_names() => {
            summarise(&schema, form, &parts, sets, options)?
        }
        None => summarise_labelled(&schema, form, (&mut parts, &mut left_out), options)?,
    };
    let splits: BTreeMap<_, _> = parts.iter().map(|(&split, part)| (split, part.len())).collect();
    let those = |test: fn(&FeatureKind) -> bool| {
        let kinds = schema.input_names.iter().zip(&schema.features);
        kinds.filter(|(_, kind)| test(kind)).map(|(name, _)| name.clone()).collect()
    };
    let description = Description {
        form,
        files,
        samples: splits.values().sum(),
        splits,
        columns,
        input: schema.input.clone(),
        categories: those(|kind| *kind == FeatureKind::Category),
        dates: those(|kind| matches!(kind, FeatureKind::Date(_))),
        left_out: [left_out, unused_folders].concat(),
        target,
        objects: None,
        pairs: None,
    };
    Ok(Dataset { description, parts, tables: Default::default() })
}

/// Whether the target is as long as an input, and so has a class for each position.
fn is_sequence(input: &Input, targets: &[Column]) -> bool {
    let length = |column: &Column| match &column.kind {
        ColumnKind::Array { shape, .. } => shape.first().copied(),
        _ => None,
    };
    matches!((input, targets), (Input::Arrays { arrays }, [target]) if arrays.iter().any(|array| length(array) == length(target)))
}

fn open_splits(
    name: &str,
    found: Found,
    archive: Option<Indexed<'_>>,
    options: &OpenOptions,
    opening: &mut Opening,
) -> Result<(Splits, Vec<LeftOut>)> {
    let mut folders = ClassFolders::default();
    let (mut image_names, mut splits) = (None, Splits::new());
    for (split, mut entries) in found.splits {
        opening.split = found.shares_files.then_some(split);
        let fingerprint = identity::fingerprint(&entries);
        if found.form == Form::Images && options.labelled && !options.is_first_edition {
            entries = folders.samples(name, split, entries, options)?;
            if entries.is_empty() {
                continue;
            }
        }
        let mut tables = discover::open_tables(name, found.form, entries, options.labelled, opening)?;
        tables.retain(|table| !table.blocks().is_empty());
        if let (true, Some(table)) = (splits.is_empty(), tables.first()) {
            image_names = roles::image_names(&**table, found.form, options)?;
        }
        let mut images = Vec::new();
        let with_images = |table| match &image_names {
            Some(column) => listed::with_images(table, column, archive, options, &mut opening.spool, &mut images),
            None => Ok(table),
        };
        match tables.into_iter().map(with_images).collect::<Result<Vec<_>>>() {
            Err(error) if split == Split::Test => tracing::warn!("left out the test part: {error}"),
            tables => drop(splits.insert(split, (tables?, identity::with_listed(fingerprint, &images)))),
        }
    }
    Ok((splits, [found.left_out, folders.left_out].concat()))
}

fn find_sets(splits: &Splits, target: &str, options: &OpenOptions) -> Result<Option<(LabelSets, Vec<Class>)>> {
    let tables = Vec::from_iter(splits.values().take(2).flat_map(|(tables, _)| tables).map(|table| &**table));
    let declared = tables[0].index().classes.get(target).map_or(&[][..], |names| names);
    let names = if options.classes.is_empty() { declared } else { &options.classes };
    let known =
        label_sets::Known { names, may_combine: options.classes_may_combine, separator: options.label_separator };
    label_sets::find(&tables, target, &known)
}

/// Whether the test part's labels are all -1 or missing, where -1 is no value of the training part's.
fn is_withheld(parts: &BTreeMap<Split, Part>) -> Result<bool> {
    let count = |part: &Part, with_gaps: bool| {
        let mut count = 0;
        part.for_each_target(&mut |_, _, cells| {
            let is_mark = |cell: &Value<'_>| {
                let mut is_mark = true;
                cell.numbers(|number| is_mark &= number == -1.0).map_or(with_gaps && cell.seems_missing(), |()| is_mark)
            };
            count += u64::from(cells.is_ok_and(|cells| cells.iter().all(is_mark)));
            Ok(())
        })?;
        Ok::<_, Error>(count)
    };
    let Some(test) = parts.get(&Split::Test) else { return Ok(false) };
    let train = &parts[&Split::Train];
    Ok(count(test, true)? == test.len()
        && (!train.declared_classes().is_empty() || count(test, false)? == 0 || count(train, false)? == 0))
}

/// Whole floats are as likely counts or ratings, unless there is one for each of an input's pixels.
fn may_be_mask(input: &Input, targets: &[Column]) -> bool {
    let sides = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&side| side > 1));
    let [Column { kind: ColumnKind::Array { dtype, shape }, .. }] = targets else { return true };
    let wanted = sides(shape);
    let has_pixels = |array: &Column| match &array.kind {
        ColumnKind::Array { shape, .. } => sides(shape).windows(wanted.len().max(1)).any(|own| own == wanted),
        _ => false,
    };
    match input {
        _ if !dtype.is_float() => true,
        Input::Arrays { arrays } => arrays.iter().any(has_pixels),
        other => matches!(other, Input::Images { .. }),
    }
}

/// Whether a target that nobody asked for holds sentences, none of which is a known class.
fn is_free_text(target: &TargetSummary, options: &OpenOptions) -> bool {
    let words = || target.classes.iter().map(|class| class.name.split_whitespace().count()).sum::<usize>();
    let is_known = |class: &Class| options.classes.contains(&class.name);
    options.target.is_none()
        && target.has_class_for_each_sample()
        && words() >= 3 * target.classes.len()
        && !target.classes.iter().take(100).any(is_known)
}

fn count_tags(schema: &Schema, parts: &BTreeMap<Split, Part>) -> Result<TargetSummary> {
    let (mut counts, mut summary) = (HashMap::new(), TargetSummary::bare(schema.target_name(), TargetKind::Tags));
    for part in parts.values().take(2) {
        part.for_each_target(&mut |_, _, cells| {
            match cells.ok().and_then(|cells| cells[0].items().ok()) {
                Some(tags) => tags.into_iter().for_each(|tag| *counts.entry(tag).or_insert(0) += 1),
                None => summary.bad += 1,
            }
            let cause = format_args!("the target `{}` has more than {MAX_CLASSES} tags", summary.name);
            if counts.len() > MAX_CLASSES { Err(Error::input(&schema.name, cause)) } else { Ok(()) }
        })?;
    }
    counts.remove(&IGNORED.to_string());
    // Beside 0 and 1 alone, or beside -2, this may be the end of a scale.
    let is_scale = counts.contains_key("-2") || (counts.len() <= 3 && counts.contains_key("1"));
    if !is_scale && let Some(count) = counts.remove("-1") {
        tracing::warn!("{}: left out {count} words whose tag is -1, which stands for no tag", schema.name);
    }
    summary.classes = sorted_classes(counts);
    let numbers: Option<Vec<u32>> = summary.classes.iter().map(|class| class.name.parse().ok()).collect();
    summary.range = numbers.and_then(|numbers| Some((f64::from(*numbers.first()?), f64::from(*numbers.last()?))));
    let declared = parts.values().next().map(Part::declared_classes).unwrap_or_default();
    if summary.range.is_some() && !declared.is_empty() {
        summary.name_classes(declared);
    }
    Ok(summary)
}

/// Leaves out the rows that have a mark for no label, and sums up the others.
fn summarise_labelled(
    schema: &Schema,
    form: Form,
    (parts, left_out): (&mut BTreeMap<Split, Part>, &mut Vec<LeftOut>),
    options: &OpenOptions,
) -> Result<Option<TargetSummary>> {
    let Some(all) = summarise(schema, form, parts, None, options)? else { return Ok(None) };
    let ((marks, doubt), before) = (unlabelled::find(&all, parts, options)?, left_out.len());
    for mark in marks {
        left_out.extend(unlabelled::leave_out_mark(parts, &mark)?);
    }
    left_out.extend(yes_no::leave_out_marked(&all, parts)?);
    let rest = if left_out.len() > before { summarise(schema, form, parts, None, options)? } else { Some(all) };
    let mut rest = rest.map(|rest| TargetSummary { doubt, ..rest });
    rest.iter_mut().try_for_each(|rest| yes_no::settle(rest, parts))?;
    Ok(rest)
}

fn summarise(
    schema: &Schema,
    form: Form,
    parts: &BTreeMap<Split, Part>,
    sets: Option<(LabelSets, Vec<Class>)>,
    options: &OpenOptions,
) -> Result<Option<TargetSummary>> {
    if schema.targets.is_empty() {
        return Ok(None);
    }
    let declared = parts.values().next().map(Part::declared_classes).filter(|names| !names.is_empty());
    let mut tally =
        Tally::new(&schema.targets, declared.is_some() || matches!(form, Form::Idx | Form::Images | Form::TextFiles));
    // The first two are the training part and the one that stands for validation.
    for part in parts.values().take(2) {
        part.for_each_target(&mut |_, _, cells| {
            tally.add(cells.ok());
            Ok(())
        })?;
    }
    let mut summary =
        tally.finish(!options.is_before_third_edition).map_err(|cause| Error::input(&schema.name, cause))?;
    let may_be_mask = options.is_before_third_edition || may_be_mask(&schema.input, &schema.targets);
    summary.mask = summary.mask.filter(|_| may_be_mask && !options.is_first_edition);
    if form.is_table() && sets.is_none() && !options.is_first_edition && is_free_text(&summary, options) {
        let cause = format_args!(
            "`{}` holds free text, another in nearly every row, so it is no target; --target names a column of \
             classes or numbers, and --text A,B takes two texts as a pair",
            summary.name
        );
        return Err(Error::input(&schema.name, cause));
    }
    match (sets, declared) {
        (Some((sets, classes)), _) => (summary.label_separator, summary.classes) = (Some(sets.separator), classes),
        (None, Some(declared)) if !summary.classes.is_empty() || summary.shape.is_empty() => {
            summary.name_classes(declared)
        }
        _ => {}
    }
    Ok(Some(summary))
}
