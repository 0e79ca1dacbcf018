//! The class labels that scikit-learn's classifiers carry in their graphs.
//!
//! No tensor here holds text. A stored list of strings is traced as the positions in it, which is sound as long as
//! nodes only move them.

use std::collections::HashSet;

use crate::Model;
use crate::proto::{NodeProto, TensorProto};

/// ONNX's number for the element type.
pub const STRING_CODE: i32 = 8;
const MOVING: [&str; 6] = ["Flatten", "Gather", "Identity", "Reshape", "Squeeze", "Unsqueeze"];

impl TensorProto {
    /// A vector of strings.
    pub fn strings(name: impl Into<String>, strings: Vec<crate::proto::Bytes>) -> Self {
        let dims = vec![strings.len() as i64];
        Self { name: name.into(), dims, data_type: STRING_CODE, string_data: strings, ..Self::default() }
    }

    pub(crate) fn holds_strings(&self) -> bool {
        self.data_type == STRING_CODE
    }
}

/// Whether a node's output is made of the elements of its first input.
pub(crate) fn moves_elements(node: &NodeProto) -> bool {
    node.is_any(&MOVING) || node.is_ml("ArrayFeatureExtractor")
}

impl Model {
    /// The values of the main graph that are picked from a stored list of strings.
    pub fn string_values(&self) -> HashSet<&str> {
        let lists = self.graph().initializer.iter().filter(|stored| stored.holds_strings());
        let mut strings: HashSet<&str> = lists.map(|stored| stored.name.as_str()).collect();
        for node in &self.graph().node {
            let is_moved = moves_elements(node) && node.input.first().is_some_and(|name| strings.contains(&**name));
            let names_classes = node.is_ml("LinearClassifier")
                && node.get("classlabels_strings").is_some_and(|names| !names.strings.is_empty());
            if is_moved || names_classes {
                strings.extend(node.output.first().map(String::as_str));
            }
        }
        strings
    }
}
