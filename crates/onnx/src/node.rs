//! Making and reading nodes.

use onnxfit_tensor::Tensor;

use crate::proto::{AttributeProto, GraphProto, NodeProto, TensorProto, attribute_type};

/// The domain of the operators for classical machine learning.
pub const ML_DOMAIN: &str = "ai.onnx.ml";
/// The domain of onnxruntime's own operators.
pub const MICROSOFT_DOMAIN: &str = "com.microsoft";

/// A Rust value that can be a node's attribute.
pub trait AttributeValue {
    /// An attribute that holds this value and has no name yet.
    fn into_attribute(self) -> AttributeProto;
}

macro_rules! attribute_values {
    ($($ty:ty: $kind:ident, $field:ident = $convert:expr;)*) => {
        $(impl AttributeValue for $ty {
            fn into_attribute(self) -> AttributeProto {
                AttributeProto { r#type: attribute_type::$kind, $field: $convert(self), ..AttributeProto::default() }
            }
        })*
    };
}

attribute_values! {
    i64: INT, i = Some;
    f32: FLOAT, f = Some;
    &str: STRING, s = |text: &str| Some(text.to_owned().into());
    Vec<i64>: INTS, ints = Vec::from;
    Vec<f32>: FLOATS, floats = Vec::from;
    &Tensor: TENSOR, t = |tensor| Some(Box::new(TensorProto::new("", tensor)));
    TensorProto: TENSOR, t = |stored| Some(Box::new(stored));
    GraphProto: GRAPH, g = |graph| Some(Box::new(graph));
}

/// The default domain has two spellings. This gives the empty one.
pub(crate) fn canonical_domain(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

impl NodeProto {
    /// A node of the default domain, with no name and no attributes.
    pub fn new(op_type: &str, inputs: &[&str], outputs: &[&str]) -> Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        Self { op_type: op_type.to_owned(), input: owned(inputs), output: owned(outputs), ..Self::default() }
    }

    /// The same node with one attribute set.
    pub fn with(mut self, name: &str, value: impl AttributeValue) -> Self {
        self.set(name, value);
        self
    }

    /// Sets an attribute, replacing any of the same name.
    pub fn set(&mut self, name: &str, value: impl AttributeValue) {
        self.attribute.retain(|attribute| attribute.name != name);
        self.attribute.push(AttributeProto { name: name.to_owned(), ..value.into_attribute() });
    }

    /// The attribute with this name.
    pub fn get(&self, name: &str) -> Option<&AttributeProto> {
        self.attribute.iter().find(|attribute| attribute.name == name)
    }

    /// An integer attribute.
    pub fn int(&self, name: &str) -> Option<i64> {
        self.get(name).map(|attribute| attribute.i.unwrap_or_default())
    }

    /// A float attribute.
    pub fn float(&self, name: &str) -> Option<f32> {
        self.get(name).map(|attribute| attribute.f.unwrap_or_default())
    }

    /// An attribute that is a list of integers.
    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        self.get(name).map(|attribute| attribute.ints.as_slice())
    }

    /// An attribute that is a list of floats.
    pub fn floats(&self, name: &str) -> Option<&[f32]> {
        self.get(name).map(|attribute| attribute.floats.as_slice())
    }

    /// A string attribute.
    pub fn text(&self, name: &str) -> Option<&str> {
        std::str::from_utf8(self.get(name)?.s.as_deref()?).ok()
    }

    /// Whether this is the named operator of the default domain.
    pub fn is(&self, op_type: &str) -> bool {
        self.op_type == op_type && canonical_domain(&self.domain).is_empty()
    }

    /// Whether this is one of the named operators of the default domain.
    pub fn is_any(&self, op_types: &[&str]) -> bool {
        op_types.iter().any(|op_type| self.is(op_type))
    }

    /// Whether this is the named operator of [`ML_DOMAIN`].
    pub fn is_ml(&self, op_type: &str) -> bool {
        self.op_type == op_type && self.domain == ML_DOMAIN
    }

    /// The activation that a FusedConv or a FusedGemm ends with, as a node with no inputs and outputs.
    pub fn fused_activation(&self) -> Option<NodeProto> {
        let mut node = Self::new(self.text("activation").filter(|name| !name.is_empty())?, &[], &[]);
        let names = if node.is("Clip") { ["min", "max"] } else { ["alpha", "beta"] };
        for (name, &value) in names.into_iter().zip(self.floats("activation_params").unwrap_or_default()) {
            // A HardSwish comes with the settings of the HardSigmoid that it was made from.
            if !node.is("HardSwish") {
                node.set(name, value);
            }
        }
        for name in ["alpha", "beta", "gamma"] {
            self.float(&format!("activation_{name}")).into_iter().for_each(|value| node.set(name, value));
        }
        Some(node)
    }

    /// Whether a Gemm leaves its product and its bias at their own size.
    pub fn is_unscaled(&self) -> bool {
        ["alpha", "beta"].iter().all(|factor| self.float(factor).is_none_or(|value| value == 1.0))
    }

    /// What messages call the node: its name or, if it has none, its first output's.
    pub fn label(&self) -> &str {
        std::iter::once(&self.name).chain(&self.output).find(|name| !name.is_empty()).unwrap_or(&self.op_type)
    }

    /// The graphs among the attributes, such as an If's branches.
    pub fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attribute.iter().flat_map(|attribute| attribute.g.as_deref().into_iter().chain(&attribute.graphs))
    }

    /// The graphs among the attributes, for changing.
    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut GraphProto> {
        let attributes = self.attribute.iter_mut();
        attributes.flat_map(|attribute| attribute.g.as_deref_mut().into_iter().chain(&mut attribute.graphs))
    }

    /// Every value that the node reads: its inputs, and what its subgraphs take from outside.
    pub fn reads(&self) -> Vec<&str> {
        let inputs = self.input.iter().map(String::as_str).filter(|name| !name.is_empty());
        inputs.chain(self.subgraphs().flat_map(GraphProto::captures)).collect()
    }

    /// The names of the outputs that are not left out.
    pub fn writes(&self) -> impl Iterator<Item = &str> {
        self.output.iter().map(String::as_str).filter(|name| !name.is_empty())
    }

    /// The tensor in a Constant node's `value`.
    pub fn constant_tensor(&self) -> Option<&TensorProto> {
        self.get("value").filter(|_| self.is("Constant"))?.t.as_deref()
    }
}
