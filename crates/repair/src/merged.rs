//! Tensors that an exporter stores once because they happen to be equal.
//!
//! A tensor that the source code really shares must stay one. What tells the two apart is whether its readers belong
//! to the same layer.

use std::collections::{BTreeMap, HashMap};

use onnxfit_onnx::proto::{NodeProto, TensorProto};
use onnxfit_onnx::{Model, WeightKind};

use crate::provenance::{Provenance, is_anonymous, module_of};
use crate::tables::{self};
use crate::{Result, names};

/// The `torch.export` exporter merges no tensor with more elements.
const LARGEST_MERGED: usize = 1024;

/// A node's position, and one of its inputs.
type Reader = (usize, usize);

/// The model with a copy for each layer, and the names of the copies.
pub(crate) fn split(original: &Model, provenance: &Provenance, is_keras: bool) -> Result<(Model, Vec<String>)> {
    let model = without_repeats(original)?.with_aliases_split()?;
    let mut readers: BTreeMap<&str, Vec<Reader>> = BTreeMap::new();
    for (position, node) in model.graph().node.iter().enumerate() {
        for (input, name) in node.input.iter().enumerate().filter(|(_, name)| model.stored(name).is_some()) {
            readers.entry(name).or_default().push((position, input));
        }
    }
    let mut editor = model.edit();
    for weight in model.weights().into_iter().filter(|weight| weight.kind == WeightKind::Trainable) {
        let (Some(readers @ [_, _, ..]), Some(stored)) =
            (readers.get(&*weight.name).map(Vec::as_slice), model.stored(&weight.name))
        else {
            continue;
        };
        if tables::reason(&model, provenance, &weight)?.is_some() {
            continue;
        }
        let is_vector = weight.ty.shape.contains(&weight.ty.count());
        let is_untrained =
            (is_vector || is_keras) && model.stored(&weight.name).and_then(TensorProto::uniform_value).is_some();
        let layer_of = |node| match provenance.parameters_of(node) {
            Some(parameters) if is_untrained || weight.ty.count() <= LARGEST_MERGED => {
                parameters.into_iter().map(str::to_owned).collect()
            }
            None if is_untrained => layer_marks(&model, node, &weight.name, is_keras),
            _ => Vec::new(),
        };
        let mut marked =
            Vec::from_iter(readers.iter().map(|&reader| (reader, layer_of(&model.graph().node[reader.0]))));
        // The tensor's own layer keeps it.
        marked.sort_by_key(|(_, marks)| !marks.contains(&weight.name));
        for layer in layers(marked.into_iter()).into_iter().skip(1) {
            let (position, input) = layer[0];
            let node = &model.graph().node[position];
            let hint = match provenance.parameters_of(node).as_deref() {
                Some(&[only]) if model.stored(only).is_none() => Some(only.to_owned()),
                _ => names::by_reader(&model, node, input),
            };
            let name = editor.fresh_name(hint.as_ref().unwrap_or(&weight.name));
            layer.iter().for_each(|&(position, input)| editor.graph_mut().node[position].input[input] = name.clone());
            editor.push_initializer(TensorProto { name, ..stored.clone() });
        }
    }
    let model = editor.finish()?;
    let copies = model.graph().initializer[original.graph().initializer.len()..].iter();
    let copies = copies.filter(|copy| copy.ty().is_some_and(|ty| ty.dtype.is_float()));
    let copies = copies.map(|copy| copy.name.clone()).collect();
    Ok((model, copies))
}

/// The older exporter works a layer's weights out once for each call, and then makes the repeats Identity nodes, as it
/// does for equal weights of different layers. This has all calls of one layer read the same tensor. Untrained biases
/// that it joins wrongly are split again, by their layers' matrices.
fn without_repeats(model: &Model) -> Result<Model> {
    let layer = |name: &str| {
        let reader = model.consumers(name).find(|node| !node.is("Identity"))?;
        Some((reader.op_type.clone(), module_of(reader).map(|module| without_call(&module))))
    };
    let mut editor = model.edit();
    for node in model.graph().node.iter().filter(|node| node.is("Identity")) {
        let ([source], [alias]) = (&node.input[..], &node.output[..]) else { continue };
        let is_inner = model.graph().output.iter().all(|output| output.name != *alias);
        if model.stored(source).is_some() && is_anonymous(alias) && is_inner && layer(source) == layer(alias) {
            editor.replace_uses(alias, source);
            editor.remove_producer(alias);
        }
    }
    Ok(editor.finish()?)
}

/// A module's path without the numbers of its calls: the second call of `norm` is named `norm_1`.
fn without_call(module: &str) -> String {
    let parts = module.split('.').map(|part| match part.rsplit_once('_') {
        Some((stem, call)) if call.parse::<usize>().is_ok() => stem,
        _ => part,
    });
    Vec::from_iter(parts).join(".")
}

/// Groups readers that have a mark in common. Those with no mark form one group.
fn layers(marked: impl Iterator<Item = (Reader, Vec<String>)>) -> Vec<Vec<Reader>> {
    let mut groups: Vec<Vec<Reader>> = Vec::new();
    let mut group_of: HashMap<String, usize> = HashMap::new();
    for (reader, mut marks) in marked {
        marks.resize(marks.len().max(1), String::new());
        let group = marks.iter().find_map(|mark| group_of.get(mark).copied()).unwrap_or(groups.len());
        groups.resize(groups.len().max(group + 1), Vec::new());
        groups[group].push(reader);
        group_of.extend(marks.into_iter().map(|mark| (mark, group)));
    }
    groups
}

/// What identifies the layer of a node that has no exporter's notes: its matrix, or its module, or else itself.
fn layer_marks(model: &Model, node: &NodeProto, shared: &str, is_keras: bool) -> Vec<String> {
    let before = node.input.iter().filter_map(|name| model.producer(name)).filter(|_| node.is("Add"));
    let is_matrix = |name: &&String| *name != shared && model.stored(name).is_some_and(|stored| stored.dims.len() > 1);
    let matrix = std::iter::once(node).chain(before).flat_map(|node| &node.input).find(is_matrix);
    let lone_norm = || node.op_type.ends_with("Normalization").then(|| node.label().to_owned());
    matrix
        .cloned()
        // Keras numbers its layers as PyTorch does the calls of one.
        .or_else(|| is_keras.then(|| node.label().to_owned()))
        .or_else(|| module_of(node).map(|module| without_call(&module)))
        .or_else(lone_norm)
        .into_iter()
        .collect()
}
