//! Deciding a classifier's head, labels and criterion.

use onnxfit_data::{Input, TargetKind, TargetSummary};
use serde::Deserialize;

use super::classes::{DataClasses, ModelClasses, amount_among};
use super::criterion::Criterion;
use super::need::{array_need, one_label_need};
use crate::shared::examined::Examined;
use crate::shared::feed::without_ones;
use crate::shared::head_fit::{HeadFit, classes_in};
use crate::shared::labels::respelt;
use crate::shared::network::Activation;
use crate::shared::{facts, scores};
use crate::{Edition, Error, HeadChoice, Job, Purpose, Result};

fn stored_criterion(job: &Job) -> Option<Criterion> {
    Criterion::deserialize(&job.opened.stored_for_output()?.criterion).ok()
}

/// The criterion and the labels for samples that have no targets.
pub(super) fn for_answers(job: &Job) -> Result<(Criterion, Vec<String>)> {
    let examined @ Examined { network, output, .. } = job.examined()?;
    let (criterion, labels) = match stored_criterion(job).zip(job.opened.stored_for_output()) {
        Some((criterion, stored)) => (criterion, stored.labels.clone()),
        None => {
            let is_multi_label = output.len() == 1 && facts::is_multi_label(network.model())?;
            let criterion = if is_multi_label { Criterion::Binary } else { Criterion::guess(network, output) };
            let classes = criterion.classes(output).or(output.last().copied());
            let own = examined.own_labels(job).zip(classes).and_then(|(own, classes)| own.for_classes(classes));
            (criterion, own.unwrap_or_default().to_vec())
        }
    };
    let labels = job.request.labels.clone().unwrap_or(labels);
    match criterion.classes(output).filter(|&classes| ![0, classes].contains(&labels.len())) {
        Some(classes) => Err(Error::input(format!("there are {} labels, but {classes} classes", labels.len()))),
        None => Ok((criterion, labels)),
    }
}

/// Gives the network a head for the data's classes, unless it has one. Gives the criterion and the labels.
pub(super) fn for_targets(job: &Job, fit: &mut HeadFit) -> Result<(Criterion, Vec<String>)> {
    let (examined, target) = (job.examined()?, fit.target()?);
    let target = &super::masks::decoded(target, examined);
    target.mask.iter().for_each(|coding| tracing::info!("the target `{}` holds {coding}", target.name));
    let is_current = job.request.edition > Edition::First;
    let has_no_classes =
        job.request.labels.is_none() && job.description().form.has_names() && target.has_class_for_each_sample();
    if is_current && job.purpose == Purpose::Train && has_no_classes {
        let cause = format!(
            "the target `{}` has {} classes, nearly one for each sample, so it is no classification; --target names \
             another column, and --task regress learns numbers",
            target.name,
            target.classes.len()
        );
        return Err(Error::in_file(examined.sample.origin(0).path(), cause));
    }
    let is_guess = job.request.labels.is_none() && job.request.task.is_none() && job.request.edition >= Edition::Third;
    if is_guess
        && job.purpose == Purpose::Train
        && job.description().form.has_names()
        && let Some(amount) = amount_among(&target.classes)
    {
        let cause = format!(
            "the target `{}` holds amounts such as {amount:?}; write them as plain numbers to learn those, or give \
             --task classify to make {} classes of them",
            target.name,
            target.classes.len()
        );
        return Err(Error::in_file(examined.sample.origin(0).path(), cause));
    }
    if let Some(outputs) = lacking_head(job, examined, target) {
        fit.lacks_head(outputs)?;
    }
    let (file, given) = (examined.sample.origin(0).path().to_owned(), job.request.labels.as_ref());
    let is_one_label = target.shape.iter().product::<usize>() == 1;
    // A lone logit tells two classes apart.
    let classes =
        if is_one_label { fit.output.iter().product::<usize>().max(2) } else { classes_in(target, &fit.output) };
    let known =
        match examined.own_labels(job).filter(|_| fit.lacking.is_none()).and_then(|own| own.for_classes(classes)) {
            Some(own) if is_one_label => respelt(own, &target.labels()),
            Some(own) => own.to_vec(),
            None => job.opened.stored_for_output().map_or(Vec::new(), |stored| stored.labels.clone()),
        };
    let (mut need, mut labels) = if is_one_label {
        let is_array = matches!(job.description().input, Input::Arrays { .. });
        one_label_need(&file, target, ModelClasses { count: classes, names: &known }, is_array, (given, fit.choice))?
    } else {
        array_need(target, &fit.output, given)
    };
    // A head that has a place for it was made with that class in mind.
    let has_place = need.is_met && fit.lacking.is_none();
    let doubt = target.doubt.as_ref().filter(|doubt| match doubt.is_among_columns {
        true => job.request.task.is_none() && stored_criterion(job) != Some(Criterion::Binary),
        false => !has_place && given.is_none() && labels.contains(&doubt.name),
    });
    if let Some(doubt) = doubt {
        return Err(Error::input(doubt.to_string()));
    }
    // Columns of yes and no name their classes. Those of the model's own names were read in its order.
    let lists_labels = target.label_separator.is_some();
    let columns =
        if lists_labels { target.labels() } else { Vec::from_iter(target.name.split(',').map(str::to_owned)) };
    let is_compared = examined.is_unknown || (lists_labels && given.is_none());
    let are_named = is_compared && !is_one_label && columns.len() == classes && known.len() == classes;
    if are_named && respelt(&known, &columns) != columns {
        if fit.choice == HeadChoice::Keep {
            let (name, known) = (&target.name, known.join(", "));
            let cause =
                format!("the targets `{name}` are not the model's classes, {known}; --labels names its outputs");
            return Err(Error::in_file(file, cause));
        }
        (labels, need.is_met) = (columns.clone(), false);
    }
    if labels.is_empty() && need.is_met && fit.choice != HeadChoice::New && known.len() == classes {
        labels = known;
    }
    if labels.is_empty() && is_current && target.kind == TargetKind::MultiHot && target.shape == [columns.len()] {
        labels = columns;
    }
    let has_several_labels = target.kind == TargetKind::MultiHot && !target.one_hot;
    let is_barred = fit.network.activation() == Some(Activation::Softmax) && has_several_labels;
    if fit.meet(need, is_barred, true)? {
        fit.set_activation(fit.network.activation().map(|own| match fit.output[..] {
            [classes] if classes > 1 && without_ones(&target.shape).is_empty() => Activation::Softmax,
            _ if has_several_labels => Activation::Sigmoid,
            _ => own,
        }))?;
    }
    // A multi-label model stays one, even on data in which each sample happens to have a single label.
    let is_one_hot = target.one_hot && stored_criterion(job) != Some(Criterion::Binary);
    let criterion = Criterion::choose(&fit.network, &fit.output, &target.shape, is_one_hot);
    Ok((
        criterion.ok_or_else(|| scores::shape_error(&examined.sample, &fit.network, &fit.output, &target.shape))?,
        labels,
    ))
}

/// The outputs of the head that these targets need, if the model's output holds features and cannot be that head's.
fn lacking_head(job: &Job, examined: &Examined, target: &TargetSummary) -> Option<usize> {
    let (hidden, output) = (examined.hidden?, &examined.output);
    let each = hidden.at_each_position(&target.shape, output)?;
    let outputs = match &job.request.labels {
        _ if each > 1 => each,
        Some(labels) => labels.len(),
        None if output.len() == 1 => DataClasses::new(&target.classes).names().len(),
        None => (target.range?.1 as usize).saturating_add(1).max(2),
    };
    let is_answer = (!hidden.is_certain || hidden.ends_like_head) && hidden.could_be(outputs, output);
    (!is_answer).then_some(outputs)
}
