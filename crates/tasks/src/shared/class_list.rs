//! The list of classes inside a graph, from which scikit-learn's classifiers pick their label.

use std::collections::HashSet;

use onnxfit_onnx::proto::{AttributeProto, Bytes, NodeProto, TensorProto, attribute_type};
use onnxfit_onnx::{Dim, Model, STRING_CODE, ValueSpec};
use onnxfit_tensor::{DType, Tensor};

use crate::shared::head::Layer;
use crate::shared::network::RELABELLING;
use crate::{Metadata, Result};

/// `TypeProto.Sequence` of a map from strings to float tensors, encoded.
const MAPS_FROM_STRINGS: &[u8] = &[0x0a, 10, 0x2a, 8, 0x08, 8, 0x12, 4, 0x0a, 2, 0x08, 1];

/// The node that looks the likeliest class up in a stored list, and that list.
fn lookup(model: &Model) -> Option<(&NodeProto, &TensorProto)> {
    // Beside an output of scores, a Gather may map classes to anything, such as their groups.
    let has_scores = model.outputs().iter().any(|output| output.dtype.is_some_and(DType::is_float));
    let mut lookups = model
        .graph()
        .node
        .iter()
        .rev()
        .filter(|node| node.op_type == "ArrayFeatureExtractor" || (node.is("Gather") && !has_scores));
    lookups.find_map(|node| {
        let [list, index] = &node.input[..] else { return None };
        model.upstream(index).find(|node| !node.is_any(&RELABELLING)).filter(|choice| choice.is("ArgMax"))?;
        let is_list =
            |stored: &&TensorProto| stored.dims.len() == 1 && !stored.ty().is_some_and(|ty| ty.dtype.is_float());
        Some((node, model.stored(list).filter(is_list)?))
    })
}

fn listing(node: &NodeProto) -> Option<&AttributeProto> {
    node.attribute.iter().find(|attribute| {
        attribute.name.starts_with("classlabels_") && attribute.ints.len() + attribute.strings.len() > 0
    })
}

/// The classes in order, or none.
pub fn labels(model: &Model) -> Vec<String> {
    let named = |numbers: &[i64], strings: &[Bytes]| {
        let strings = strings.iter().map(|name| String::from_utf8_lossy(name).into_owned());
        Vec::from_iter(numbers.iter().map(i64::to_string).chain(strings))
    };
    // An ensemble's members have lists of their own, before that of the whole.
    let outer = lookup(model).map(|(node, _)| node);
    let mut later =
        model.graph().node.iter().rev().take_while(|&node| outer.is_none_or(|outer| !std::ptr::eq(node, outer)));
    let listed = later.find_map(listing).map(|list| named(&list.ints, &list.strings));
    let stored = || {
        let (node, list) = lookup(model)?;
        Some(named(
            &model.tensor(&node.input[0]).map(|numbers| numbers.to_vec()).unwrap_or_default(),
            &list.string_data,
        ))
    };
    let are_distinct = |names: &Vec<String>| HashSet::<&String>::from_iter(names).len() == names.len();
    listed.or_else(stored).filter(are_distinct).unwrap_or_default()
}

/// A graph has no labels of true and false, so those are 1 and 0.
fn number(label: &str) -> Option<i64> {
    label.parse().ok().or_else(|| label.to_lowercase().parse::<bool>().ok().map(i64::from))
}

/// Whether the layer behind a value has so many outputs.
fn has_outputs(model: &Model, value: &str, count: usize) -> bool {
    let passes = |node: &NodeProto| node.is_any(&RELABELLING) || node.is("Softmax");
    Layer::before(model, value, passes).is_some_and(|layer| layer.outputs() == count)
}

/// The model with the classes that it was trained on in that list. Names take the place of numbers where they must.
/// One that now `gives_numbers` loses its label.
pub(crate) fn updated(model: &Model, metadata: &Metadata, gives_numbers: bool) -> Result<Model> {
    let (old, new) = (labels(model), &metadata.labels);
    if !old.is_empty() && gives_numbers && !has_outputs(model, &metadata.output, old.len()) {
        let mut editor = model.edit();
        editor.graph_mut().output.clear();
        editor.set_output(&ValueSpec {
            name: metadata.output.clone(),
            dtype: model.inputs()[0].dtype.filter(|dtype| dtype.is_float()).or(Some(DType::F32)),
            shape: Some(vec![Dim::Unknown; 2]),
        });
        editor.prune();
        return Ok(editor.finish()?);
    } else if old.is_empty() || new.is_empty() || old == *new {
        return Ok(model.clone());
    }
    let had_strings = lookup(model).is_some_and(|(_, list)| list.data_type == STRING_CODE)
        || model.graph().node.iter().filter_map(listing).any(|list| list.ints.is_empty());
    let numbers = new.iter().map(|name| number(name)).collect::<Option<Vec<_>>>().filter(|_| !had_strings);
    let strings = Vec::from_iter(new.iter().map(|name| Bytes::from(name.clone())));
    let (mut editor, mut picked) = (model.edit(), Vec::new());
    if let Some((node, old)) = lookup(model) {
        let name = editor.fresh_name("classes");
        editor.push_initializer(match &numbers {
            Some(numbers) => {
                let is_small = numbers.iter().all(|&number| i32::try_from(number).is_ok());
                let dtype = old.ty().map(|ty| ty.dtype).filter(|_| is_small).unwrap_or(DType::I64);
                TensorProto::new(&name, &Tensor::vector(numbers.clone()).cast(dtype))
            }
            None => TensorProto::strings(&name, strings.clone()),
        });
        editor.producer_mut(&node.output[0]).into_iter().for_each(|node| node.input[0].clone_from(&name));
        picked.push(node.output[0].clone());
    }
    let mut dictionaries = Vec::new();
    for node in &mut editor.graph_mut().node {
        if let Some(list) = listing(node).map(|list| list.name.clone()) {
            node.attribute.retain(|attribute| !attribute.name.starts_with("classlabels_"));
            let (name, r#type, strings) = ("classlabels_strings".to_owned(), attribute_type::STRINGS, strings.clone());
            match &numbers {
                Some(numbers) => node.set(&list, numbers.clone()),
                None => node.attribute.push(AttributeProto { name, r#type, strings, ..AttributeProto::default() }),
            }
            if node.op_type == "ZipMap" { &mut dictionaries } else { &mut picked }.push(node.output[0].clone());
        } else if node.input.first().is_some_and(|name| dictionaries.contains(name)) {
            dictionaries.extend(node.output.clone());
        } else if node.input.first().is_some_and(|name| picked.contains(name)) {
            picked.extend(node.output.clone());
            if node.is("Cast") && numbers.is_none() {
                (node.op_type, node.attribute) = ("Identity".into(), Vec::new());
            }
        }
    }
    for output in editor.graph_mut().output.iter_mut().filter(|_| numbers.is_none()) {
        let Some(ty) = &mut output.r#type else { continue };
        if dictionaries.contains(&output.name) {
            ty.sequence_type = Some(Bytes::from_static(MAPS_FROM_STRINGS));
        } else if let Some(tensor) = ty.tensor_type.as_mut().filter(|_| picked.contains(&output.name)) {
            tensor.elem_type = STRING_CODE;
        }
    }
    editor.forget_inner_shapes();
    editor.prune();
    Ok(editor.finish()?)
}
