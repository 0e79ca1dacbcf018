//! The network that trains: the detector's layers alone, for a batch of images. Saving puts them back into the whole.

use std::collections::{HashMap, HashSet};

use onnxfit_data::ImagePipeline;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model, ValueSpec};
use onnxfit_tensor::{DType, Tensor};

use super::geometry::Geometry;
use super::parts::{Maps, Parts};
use super::pooler::Pooler;
use super::walk::{ancestors, input, output};
use crate::Result;

/// Starts the name of each node that the saved model does not get.
const OWN: &str = "onnxfit/training";
/// The stand-in regions are the cells of grids with so many to a side.
const GRIDS: [usize; 3] = [1, 2, 4];

/// Adds a node that serves training alone, and gives its output.
pub fn add_own(editor: &mut Editor, mut node: NodeProto) -> String {
    node.name = editor.fresh_name(OWN);
    node.output = vec![node.name.clone()];
    let name = node.name.clone();
    editor.add_node(node);
    name
}

/// Has `value` be a copy of `other` for training.
pub fn stand_in(editor: &mut Editor, value: &str, other: &str) {
    editor.remove_producer(value);
    let name = editor.fresh_name(OWN);
    editor.add_node(NodeProto { name, ..NodeProto::new("Identity", &[other], &[value]) });
}

/// The outputs are the heads' raw predictions. The mask head is left out unless there are `masks`.
pub fn cut(model: &Model, parts: &Parts, geometry: &Geometry, pipeline: &ImagePipeline, masks: bool) -> Result<Model> {
    let (mut editor, mut images) = (model.edit(), model.inputs().swap_remove(0));
    images.shape = Some([Dim::Unknown].into_iter().chain(pipeline.shape().map(Dim::Fixed)).collect());
    editor.set_input(&images);
    parts.transform.batched(&mut editor, &images.name, geometry);
    let mut outputs = Vec::from_iter(parts.maps().flat_map(|maps| &maps.values));
    let mut poolers = Vec::new();
    if let Some(heads) = parts.heads() {
        outputs.extend([&heads.logits.0, &heads.boxes.0]);
        poolers.push(&heads.pooler);
    }
    if let Some(head) = parts.mask_head().filter(|_| masks) {
        outputs.push(&head.logits.0);
        poolers.push(&head.pooler);
    }
    for pooler in poolers {
        pool_fixed_regions(&mut editor, pooler, geometry.anchors.size);
        outputs.extend(pooler.levels.iter().map(|(features, _)| features));
    }
    parts.maps().for_each(|maps| tie_levels(model, &mut editor, maps));
    hold_frozen_norms(model, &mut editor);
    editor.graph_mut().output.clear();
    for name in outputs {
        editor.set_output(&ValueSpec { name: name.clone(), dtype: Some(DType::F32), shape: None });
    }
    editor.forget_inner_shapes();
    editor.prune();
    Ok(editor.finish()?)
}

/// A step binds its own regions in their place. These let the network run by itself, as it does to be calibrated.
fn pool_fixed_regions(editor: &mut Editor, pooler: &Pooler, [height, width]: [usize; 2]) {
    let cell = |side: usize, at: usize| {
        let edges = [at % side * width, at / side * height, (at % side + 1) * width, (at / side + 1) * height];
        edges.map(|edge| edge as f32 / side as f32)
    };
    let cells = Vec::from_iter(GRIDS.into_iter().flat_map(|side| (0..side * side).map(move |at| cell(side, at))));
    let tensors =
        [Tensor::from_fn([cells.len(), 4], |at| cells[at / 4][at % 4]), Tensor::zeros(DType::I64, [cells.len()])];
    let [corners, images] =
        tensors.map(|tensor| add_own(editor, NodeProto::new("Constant", &[], &[]).with("value", &tensor)));
    let (features, grid) = &pooler.levels[0];
    let pool = NodeProto::new("RoiAlign", &[features, &corners, &images], &[])
        .with("output_height", grid.bins[0] as i64)
        .with("output_width", grid.bins[1] as i64)
        .with("spatial_scale", grid.scale as f32);
    let pooled = add_own(editor, pool);
    stand_in(editor, &pooler.pooled, &pooled);
}

/// A head that serves all levels has one GroupNorm for them, of which the exporter writes a copy for each.
fn tie_levels(model: &Model, editor: &mut Editor, maps: &Maps) {
    for level in &maps.values[1..] {
        let is_shared = |(first, own): &(&NodeProto, &NodeProto)| {
            first.op_type == own.op_type && (!own.is("Conv") || input(first, 1) == input(own, 1))
        };
        let mut pairs =
            Vec::from_iter(model.upstream(&maps.values[0]).zip(model.upstream(level)).take_while(is_shared));
        pairs.truncate(pairs.iter().rposition(|(_, own)| own.is("Conv")).unwrap_or(0));
        for (first, own) in pairs.into_iter().filter(|(_, own)| own.is_any(&["Mul", "Add"])) {
            let [shared, copy] = [first, own].map(|node| model.tensor(input(node, 1)).ok());
            if let Some(node) = editor.producer_mut(output(own)).filter(|_| shared.is_some() && shared == copy) {
                node.input[1].clone_from(&first.input[1]);
            }
        }
    }
}

/// FrozenBatchNorm2d is a product and a sum after a convolution. As Constant nodes, its tensors are no weights.
fn hold_frozen_norms(model: &Model, editor: &mut Editor) {
    let mut held = HashSet::new();
    for sum in model.graph().node.iter().filter(|node| node.is("Add")) {
        let mut before = model.upstream(input(sum, 0));
        let (Some(product), Some(layer)) = (before.next(), before.next()) else { continue };
        if product.is("Mul") && layer.is("Conv") {
            // They are computed from the layer's buffers, unless the exporter has done that.
            let operands = [product, sum].map(|node| input(node, 1));
            let computing = ancestors(model, operands);
            if !computing.iter().any(|node| node.is("Conv")) {
                held.extend(computing.into_iter().flat_map(NodeProto::reads).chain(operands));
            }
        }
    }
    for stored in model.graph().initializer.iter().filter(|stored| held.contains(&*stored.name)) {
        let Ok(tensor) = model.tensor(&stored.name) else { continue };
        editor.remove_initializer(&stored.name);
        let name = editor.fresh_name(OWN);
        editor.add_node(NodeProto { name, ..NodeProto::new("Constant", &[], &[&stored.name]).with("value", &tensor) });
    }
}

/// The `whole` detector with the layers of the network that was [`cut`] from it.
pub fn put_back(whole: &Model, trained: &Model) -> Result<Model> {
    let layers = trained.graph().node.iter().filter(|node| !node.name.starts_with(OWN));
    let layers = HashMap::<_, _>::from_iter(layers.map(|node| (output(node), node)));
    let mut editor = whole.edit();
    for node in &mut editor.graph_mut().node {
        if let Some(&layer) = layers.get(output(node)) {
            node.clone_from(layer);
        }
    }
    for stored in &trained.graph().initializer {
        match editor.graph_mut().initializer.iter_mut().find(|own| own.name == stored.name) {
            Some(own) => own.clone_from(stored),
            None => editor.push_initializer(stored.clone()),
        }
    }
    editor.prune();
    Ok(editor.finish()?)
}
