//! Which operators are supported, and what a model uses that is not.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use crate::labels::moves_elements;
use crate::model::opset_version;
use crate::node::canonical_domain;
use crate::operators::{self, Operator, Role};
use crate::proto::NodeProto;
use crate::structure::visit_nodes;
use crate::tensor::supported_dtype;
use crate::{Error, ML_DOMAIN, Model, Result};

const OLDEST_OPSET: i64 = 7;
const NEWEST_OPSET: i64 = 29;
const NODES_SHOWN: usize = 5;
const NO_STRINGS: &str = "string elements are not supported, except as the labels of classes";

/// One way in which a model's nodes are unsupported.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unsupported {
    /// The operator, after its domain if that is not the default one.
    pub operator: String,
    /// What about it is unsupported. It may be empty if the operator is unknown.
    pub detail: String,
    /// The labels of the nodes.
    pub nodes: Vec<String>,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<String> = self.nodes.iter().take(NODES_SHOWN).map(|node| format!("`{node}`")).collect();
        write!(f, "{}, at {}", self.operator, shown.join(", "))?;
        if self.nodes.len() > NODES_SHOWN {
            write!(f, " and {} more nodes", self.nodes.len() - NODES_SHOWN)?;
        }
        if self.detail.is_empty() { Ok(()) } else { write!(f, ": {}", self.detail) }
    }
}

impl Model {
    /// Checks every node, in subgraphs and called functions too, and reports all that are unsupported at once.
    pub fn check_operators(&self) -> Result<()> {
        self.check_inlined_size()?;
        let mut found: BTreeMap<(String, String), Vec<String>> = BTreeMap::new();
        let mut called = HashSet::new();
        let strings = self.string_values();
        let mut pending = vec![&self.graph().node];
        while let Some(nodes) = pending.pop() {
            visit_nodes(nodes, &mut |node| {
                let function = self.function(node).filter(|&function| called.insert(std::ptr::from_ref(function)));
                pending.extend(function.map(|function| &function.node));
                let mut computed_with = node.input.iter().skip(moves_elements(node).into());
                let misuse = computed_with.any(|name| strings.contains(name.as_str())).then(|| NO_STRINGS.to_owned());
                if let Some(detail) = refusal(self, node).or(misuse) {
                    found
                        .entry((qualified(&node.domain, &node.op_type), detail))
                        .or_default()
                        .push(node.label().into());
                }
            });
        }
        if !found.is_empty() {
            let operators =
                found.into_iter().map(|((operator, detail), nodes)| Unsupported { operator, detail, nodes });
            return Err(Error::Unsupported { model: self.label(), operators: operators.collect() });
        }
        for value in self.graph().input.iter().chain(&self.graph().output) {
            let mut source = self.producer(&value.name);
            while let Some(node) = source.filter(|node| node.is("Identity")) {
                source = node.input.first().and_then(|name| self.producer(name));
            }
            if strings.contains(value.name.as_str()) || source.is_some_and(|node| node.is_ml("ZipMap")) {
                continue;
            }
            let reason = match value.r#type.as_ref().map(|ty| &ty.tensor_type) {
                Some(Some(tensor)) if tensor.elem_type != 0 => supported_dtype(tensor.elem_type.into()).err(),
                Some(None) => Some("inputs and outputs other than tensors are not supported".to_owned()),
                _ => None,
            };
            if let Some(reason) = reason {
                return Err(self.invalid(format!("'{}': {reason}", value.name)));
            }
        }
        Ok(())
    }
}

fn qualified(domain: &str, name: &str) -> String {
    if canonical_domain(domain).is_empty() { name.to_owned() } else { format!("{domain}.{name}") }
}

/// Why a node cannot be traced, whatever its inputs.
pub(crate) fn refusal(model: &Model, node: &NodeProto) -> Option<String> {
    if model.function(node).is_some() {
        return None;
    }
    let Some(operator) = operators::find(node) else {
        let is_quantized = ["uantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention"]
            .iter()
            .any(|part| node.op_type.contains(part));
        let advice = if is_quantized {
            "the model is quantized; use the float model that it was made from"
        } else if node.domain == ML_DOMAIN && node.op_type.starts_with("Tree") {
            "decision trees have no weights for gradients to change; fit them again with the library that made them"
        } else if node.domain == ML_DOMAIN && node.op_type.starts_with("SVM") {
            "a support vector machine is not trained by gradients; fit it again with the library that made it"
        } else if node.domain == "com.microsoft.nchwc" {
            "onnxruntime laid the model out for one CPU; use the original, or save it with ORT_ENABLE_EXTENDED"
        } else {
            ""
        };
        return Some(advice.to_owned());
    };
    operator_refusal(operator, node, opset_version(&model.proto().opset_import, "")).or_else(|| {
        let stored = node.input.iter().filter_map(|name| model.stored(name)).filter(|x| !x.holds_strings());
        stored.filter_map(|tensor| supported_dtype(tensor.data_type.into()).err()).next()
    })
}

pub(crate) fn operator_refusal(operator: &Operator, node: &NodeProto, opset: Option<i64>) -> Option<String> {
    // The oldest versions of an operator differ only in their attributes, but for these three.
    let is_timeless = node.attribute.is_empty() && !["BatchNormalization", "Dropout", "PRelu"].contains(&operator.name);
    let versions = if is_timeless { 1 } else { OLDEST_OPSET }..=NEWEST_OPSET;
    if let Some(opset) = opset.filter(|opset| operator.domain.is_empty() && !versions.contains(opset)) {
        return Some(format!(
            "opset {opset} is outside {OLDEST_OPSET} to {NEWEST_OPSET}; onnx.version_converter can change it"
        ));
    }
    if node.input.len() > operator.inputs.len() && !operator.variadic {
        return Some(format!("it takes at most {} inputs", operator.inputs.len()));
    }
    // ONNX leaves the names that start with two underscores to each tool's own notes.
    let known =
        |name: &str| name.starts_with("__") || operator.attributes.split_whitespace().any(|known| known == name);
    if let Some(unknown) = node.attribute.iter().find(|attribute| !known(&attribute.name)) {
        return Some(format!("the attribute '{}' is not supported", unknown.name));
    }
    let code = node.get("to").filter(|to| to.ref_attr_name.is_empty())?.i?;
    supported_dtype(code).err()
}

/// The text of `docs/operators.md`.
pub fn operator_reference() -> String {
    let mut text = format!(include_str!("operators/reference.md"), oldest = OLDEST_OPSET, newest = NEWEST_OPSET);
    for (family, operators) in operators::FAMILIES {
        text += &format!("\n## {family}\n\n| Operator | Attributes | Static inputs |\n|---|---|---|\n");
        let mut operators: Vec<&Operator> = operators.iter().collect();
        operators.sort_by_key(|operator| (operator.domain, operator.name));
        for operator in operators {
            let fixed = operator.inputs.iter().enumerate().filter(|(_, role)| **role == Role::Static);
            let fixed: Vec<String> = fixed.map(|(index, _)| index.to_string()).collect();
            let attributes: Vec<&str> = operator.attributes.split_whitespace().collect();
            let name = qualified(operator.domain, operator.name);
            text += &format!("| {name} | {} | {} |\n", attributes.join(", "), fixed.join(", "));
        }
    }
    text
}
