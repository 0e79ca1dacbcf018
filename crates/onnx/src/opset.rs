//! Keeping an edited model legal in its operator set.

use onnxfit_tensor::{DType, Tensor};

use crate::proto::{OperatorSetIdProto, TensorProto};
use crate::{Editor, Model, Result};

/// The first operator set in which a Constant node may hold other elements than floats.
const ANY_CONSTANTS: i64 = 9;
/// Operators that changed on the way to opset 11 in ways that are not followed here.
const CHANGED: [&str; 7] = ["Upsample", "Resize", "TopK", "Scatter", "Scan", "Loop", "If"];
/// Operators that opset 10 no longer has.
const RETIRED: [&str; 7] =
    ["Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh"];
/// Before this, arithmetic broadcasts by other rules.
const OLDEST: i64 = 7;

impl Editor {
    /// Sets the version of an operator set, and changes no node.
    pub fn set_opset(&mut self, domain: &str, version: i64) {
        let sets = &mut self.proto_mut().opset_import;
        sets.retain(|set| crate::node::canonical_domain(&set.domain) != domain);
        sets.insert(0, OperatorSetIdProto { domain: domain.to_owned(), version });
    }
}

impl Model {
    /// A copy in which the integers of Constant nodes are initializers, if its operator set allows them only there.
    pub fn with_legal_constants(&self) -> Result<Model> {
        if self.opset() >= ANY_CONSTANTS {
            return Ok(self.clone());
        }
        let mut editor = self.edit();
        for node in std::mem::take(&mut editor.graph_mut().node) {
            match (node.constant_tensor().filter(|x| x.ty().is_some_and(|ty| !ty.dtype.is_float())), &node.output[..]) {
                (Some(stored), [name]) => editor.push_initializer(TensorProto { name: name.clone(), ..stored.clone() }),
                _ => editor.graph_mut().node.push(node),
            }
        }
        editor.finish()
    }

    /// Starts to edit the model in opset 11 or later, if it can be raised that far. Its floats have the type `float`.
    pub fn edit_from_opset_11(&self, float: DType) -> Result<Option<Editor>> {
        let opset = self.opset();
        if opset >= 11 {
            return Ok(Some(self.edit()));
        }
        let model = self.with_functions_inlined()?;
        if opset < OLDEST || model.graph().node.iter().any(|node| node.is_any(&CHANGED) || node.is_any(&RETIRED)) {
            return Ok(None);
        }
        let mut editor = model.edit();
        editor.set_opset("", 11);
        let proto = editor.proto_mut();
        proto.ir_version = proto.ir_version.max(6);
        proto.graph.input.retain(|input| model.stored(&input.name).is_none());

        let mut nodes = std::mem::take(&mut editor.graph_mut().node);
        for node in &mut nodes {
            // These settings have become inputs.
            let moved: &[&str] = match node.op_type.as_str() {
                "Clip" => &["min", "max"],
                "Pad" => &["pads", "value"],
                "Slice" if opset < 10 => &["starts", "ends", "axes"],
                _ => &[],
            };
            for &name in moved {
                let setting = node.get(name).map(|attribute| match &attribute.ints[..] {
                    [] => Tensor::full(float, [], attribute.f.unwrap_or_default().into()),
                    ints => Tensor::vector(ints.to_vec()),
                });
                let hint = format!("{}/{name}", node.label());
                node.input.push(setting.map(|setting| editor.add_initializer(&hint, &setting)).unwrap_or_default());
            }
            let is_per_element = |name: &String| model.stored(name).is_some_and(|stored| stored.dims.len() > 1);
            if node.int("spatial") == Some(0) && node.input.iter().any(is_per_element) {
                return Ok(None);
            }
            node.attribute.retain(|attribute| !moved.contains(&attribute.name.as_str()) && attribute.name != "spatial");
        }
        editor.graph_mut().node = nodes;
        Ok(Some(editor))
    }
}
