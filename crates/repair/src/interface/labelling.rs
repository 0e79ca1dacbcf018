//! The nodes that turn scores into a label or a dictionary, in a model with no output of scores. They are set aside
//! while it trains.

use std::collections::{HashMap, HashSet};

use onnxfit_onnx::proto::{GraphProto, NodeProto, TensorProto};
use onnxfit_onnx::{Model, ValueSpec};
use onnxfit_tensor::DType;

use crate::Result;

#[derive(Clone, Debug, Default)]
pub(super) struct Labelling {
    scores: String,
    /// Those nodes, the tensors that only they read, and the model's outputs.
    rest: GraphProto,
}

impl Labelling {
    /// The model that ends in its scores, if it ends in labels now.
    pub fn set_aside(model: &Model) -> Result<Option<(Model, Self)>> {
        let nodes = || model.graph().node.iter().rev();
        let choice = nodes().find(|node| node.op_type == "ZipMap").or_else(|| nodes().find(|node| node.is("ArgMax")));
        let has_scores = model.outputs().iter().any(|output| output.dtype.is_some_and(DType::is_float));
        let Some(scores) = choice.and_then(|node| node.input.first()).filter(|_| !has_scores) else { return Ok(None) };
        let dtype = model.inputs().into_iter().filter_map(|input| input.dtype).find(|dtype| dtype.is_float());
        let mut editor = model.edit();
        editor.graph_mut().output.clear();
        editor.set_output(&ValueSpec { name: scores.clone(), dtype: dtype.or(Some(DType::F32)), shape: None });
        editor.prune();
        let (body, mut rest) = (editor.finish()?, model.graph().clone());
        rest.node.retain(|node| node.writes().all(|name| body.producer(name).is_none()));
        rest.initializer.retain(|stored| body.stored(&stored.name).is_none());
        Ok(Some((body, Self { scores: scores.clone(), rest })))
    }

    /// Whether the nodes only pick the likeliest class and name it, and so suit any number of classes.
    pub fn is_plain(&self) -> bool {
        const NAMING: [&str; 11] = [
            "ArgMax",
            "ZipMap",
            "ArrayFeatureExtractor",
            "Gather",
            "Cast",
            "Constant",
            "Flatten",
            "Identity",
            "Reshape",
            "Squeeze",
            "Unsqueeze",
        ];
        self.rest.node.iter().all(|node| NAMING.contains(&node.op_type.as_str()))
    }

    pub fn has_dictionary(&self) -> bool {
        self.rest.node.iter().any(|node| node.op_type == "ZipMap")
    }

    /// A head that follows the scores has left nothing for the nodes to read.
    pub fn put_back(&self, model: &Model) -> Result<Model> {
        if model.graph().output.first().is_none_or(|output| output.name != self.scores) {
            return Ok(model.clone());
        }
        let mut editor = model.edit();
        let read: HashSet<&str> = self.rest.node.iter().flat_map(NodeProto::reads).collect();
        let tensors = Vec::from_iter(self.rest.initializer.iter().filter(|stored| read.contains(&*stored.name)));
        // Repairs may have taken these names meanwhile.
        let own = tensors.iter().map(|stored| &*stored.name).chain(self.rest.node.iter().flat_map(NodeProto::writes));
        let inner = own.filter(|name| self.rest.output.iter().all(|output| output.name != *name));
        let names: HashMap<&str, String> = inner.map(|name| (name, editor.fresh_name(name))).collect();
        for stored in tensors {
            let name = names.get(&*stored.name).unwrap_or(&stored.name).clone();
            editor.push_initializer(TensorProto { name, ..stored.clone() });
        }
        for mut node in self.rest.node.iter().cloned() {
            node.rename(&mut |name| names.get(name).map_or(name, String::as_str).to_owned());
            node.name = editor.fresh_name(node.label());
            editor.add_node(node);
        }
        editor.graph_mut().output.clone_from(&self.rest.output);
        let was_fixed = onnxfit_onnx::fixed_batch(&Vec::from_iter(self.rest.input.iter().take(1).map(ValueSpec::from)));
        if was_fixed.is_some() && onnxfit_onnx::fixed_batch(&model.inputs()).is_none() {
            let tensors =
                editor.graph_mut().output.iter_mut().filter_map(|output| output.r#type.as_mut()?.tensor_type.as_mut());
            tensors.filter_map(|tensor| tensor.shape.as_mut()?.dim.first_mut()).for_each(|batch| batch.value = None);
        }
        Ok(editor.finish()?)
    }
}
