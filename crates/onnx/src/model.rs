//! A loaded model.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use onnxfit_tensor::{DType, SharedTensor, Tensor};
use prost::Message;

use crate::error::{Error, Result};
use crate::node::canonical_domain;
use crate::proto::{Bytes, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto};
use crate::{Editor, ValueSpec, external, file, structure};

/// A well-formed ONNX model, with all its tensors in memory and its nodes in order. Clones share everything.
#[derive(Clone)]
pub struct Model(Arc<Contents>);

struct Contents {
    proto: ModelProto,
    path: Option<PathBuf>,
    initializers: HashMap<String, usize>,
    producers: HashMap<String, usize>,
    consumers: HashMap<String, Vec<usize>>,
    functions: HashMap<[String; 3], usize>,
}

fn function_key(domain: &str, name: &str, overload: &str) -> [String; 3] {
    [canonical_domain(domain), name, overload].map(str::to_owned)
}

fn model_label(path: Option<&Path>) -> String {
    path.map_or("the model".to_owned(), |path| path.display().to_string())
}

fn invalid(path: Option<&Path>, reason: impl Into<String>) -> Error {
    Error::Invalid { model: model_label(path), reason: reason.into() }
}

pub(crate) fn opset_version(imports: &[OperatorSetIdProto], domain: &str) -> Option<i64> {
    imports.iter().filter(|set| canonical_domain(&set.domain) == domain).map(|set| set.version).max()
}

impl Model {
    /// Reads a model, and any external data beside it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::checked(file::read(path)?, Some(path.to_owned()))
    }

    /// Decodes a model that has no external data.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        Self::from_proto(file::decode(&bytes[..], &bytes[..]).map_err(|reason| invalid(None, reason))?)
    }

    /// Checks a model that has no external data.
    pub fn from_proto(proto: ModelProto) -> Result<Self> {
        Self::checked(proto, None)
    }

    pub(crate) fn checked(mut proto: ModelProto, path: Option<PathBuf>) -> Result<Self> {
        external::load(&mut proto, path.as_deref())
            .and_then(|()| structure::validate(&mut proto))
            .map_err(|reason| invalid(path.as_deref(), reason))?;
        structure::stored_tensors(&mut proto).into_iter().for_each(|(_, tensor)| tensor.settle_type());
        let initializers = proto.graph.initializer.iter().map(|tensor| tensor.name.clone()).zip(0..).collect();
        let mut producers = HashMap::new();
        let mut consumers: HashMap<String, Vec<usize>> = HashMap::new();
        for (index, node) in proto.graph.node.iter().enumerate() {
            producers.extend(node.writes().map(|name| (name.to_owned(), index)));
            for name in node.reads().into_iter().collect::<HashSet<_>>() {
                consumers.entry(name.to_owned()).or_default().push(index);
            }
        }
        let keys =
            proto.functions.iter().map(|function| function_key(&function.domain, &function.name, &function.overload));
        let functions = keys.zip(0..).collect();
        Ok(Self(Arc::new(Contents { proto, path, initializers, producers, consumers, functions })))
    }

    /// Writes the model atomically; equal models give equal bytes. Past 2 GB, weights go into `<path>.data`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(path.as_ref(), self.proto().encoded_len() >= file::MAX_FILE_BYTES - 16)
    }

    /// Like [`save`](Self::save), with the weights in `<path>.data` whatever their size.
    pub fn save_with_external_data(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(path.as_ref(), true)
    }

    fn write(&self, path: &Path, separate: bool) -> Result<()> {
        file::save(self.proto().clone(), path, separate).map_err(|cause| Error::Write { path: path.to_owned(), cause })
    }

    /// The model as the contents of one file.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.proto().encode_to_vec()
    }

    /// Writes what [`to_bytes`](Self::to_bytes) gives, a piece at a time.
    pub fn write_to(&self, out: &mut dyn std::io::Write) -> std::io::Result<()> {
        file::encode(self.proto().clone(), file::Order::ByTag, out)
    }

    /// The file that the model, or the one that it was edited from, was read from.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// The whole message.
    pub fn proto(&self) -> &ModelProto {
        &self.0.proto
    }

    /// The main graph.
    pub fn graph(&self) -> &GraphProto {
        &self.0.proto.graph
    }

    /// The version of the default operator set, or 0 if the model does not use it.
    pub fn opset(&self) -> i64 {
        opset_version(&self.proto().opset_import, "").unwrap_or(0)
    }

    /// The inputs that a caller must give. Initializers that are also listed as inputs are not among them.
    pub fn inputs(&self) -> Vec<ValueSpec> {
        let inputs = self.graph().input.iter();
        inputs.filter(|input| !self.0.initializers.contains_key(&input.name)).map(ValueSpec::from).collect()
    }

    /// The outputs.
    pub fn outputs(&self) -> Vec<ValueSpec> {
        self.graph().output.iter().map(ValueSpec::from).collect()
    }

    /// The value of a metadata key.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.proto().metadata_props.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
    }

    /// The node of the main graph that computes a value.
    pub fn producer(&self, value: &str) -> Option<&NodeProto> {
        self.0.producers.get(value).map(|&index| &self.graph().node[index])
    }

    /// The node that computes a value, then the one that computes that node's first input, and so on.
    pub fn upstream<'a>(&'a self, value: &str) -> impl Iterator<Item = &'a NodeProto> + use<'a> {
        std::iter::successors(self.producer(value), |node| self.producer(node.input.first()?))
    }

    /// The nodes of the main graph that read a value, themselves or in a subgraph, in order.
    pub fn consumers(&self, value: &str) -> impl Iterator<Item = &NodeProto> + use<'_> {
        self.0.consumers.get(value).into_iter().flatten().map(|&index| &self.graph().node[index])
    }

    /// The tensor stored under a name, as an initializer or in a Constant node.
    pub fn stored(&self, name: &str) -> Option<&TensorProto> {
        match self.0.initializers.get(name) {
            Some(&index) => Some(&self.graph().initializer[index]),
            None => self.producer(name)?.constant_tensor(),
        }
    }

    /// A copy of the tensor stored under a name, in its stored type.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let stored = self.stored(name).ok_or_else(|| self.invalid(format!("it stores no tensor named '{name}'")))?;
        stored.to_tensor().map_err(|reason| self.invalid(format!("tensor '{name}': {reason}")))
    }

    /// The tensor stored under a name, as `dtype`, for a device to take. If that is its stored type and it is a large
    /// weight, the device then holds the only copy, for the model too.
    pub fn shared(&self, name: &str, dtype: DType) -> Result<SharedTensor> {
        let shared = self.stored(name).and_then(TensorProto::shared).filter(|shared| shared.ty().dtype == dtype);
        shared.map_or_else(|| Ok(SharedTensor::new(self.tensor(name)?.cast(dtype))), Ok)
    }

    /// Bad input, for this reason, under the name of the model's file.
    pub fn refusal(&self, reason: impl fmt::Display) -> onnxfit_error::Error {
        onnxfit_error::Error::in_file(self.label(), reason)
    }

    /// Starts a changed copy of the model. Weights are shared, not copied.
    pub fn edit(&self) -> Editor {
        Editor::open(self.proto().clone(), self.0.path.clone())
    }

    /// A copy with new values for some stored tensors. Each must keep its shape, and is cast to its stored type.
    pub fn with_weights<S: AsRef<str>>(&self, weights: impl IntoIterator<Item = (S, Tensor)>) -> Result<Self> {
        let mut proto = self.proto().clone();
        for (name, tensor) in weights {
            let name = name.as_ref();
            let slot = match (self.0.initializers.get(name), self.0.producers.get(name)) {
                (Some(&index), _) => Some(&mut proto.graph.initializer[index]),
                (_, Some(&index)) if self.stored(name).is_some() => {
                    proto.graph.node[index].attribute.iter_mut().find_map(|attribute| attribute.t.as_deref_mut())
                }
                _ => None,
            };
            let slot = slot.ok_or_else(|| self.invalid(format!("it stores no tensor named '{name}'")))?;
            let ty = slot.checked_type().map_err(|reason| self.invalid(format!("tensor '{name}': {reason}")))?;
            if ty.shape != tensor.shape() {
                return Err(self.invalid(format!("tensor '{name}' is {ty}, but its new value is {}", tensor.ty())));
            }
            slot.assign(&tensor.cast(ty.dtype));
        }
        Self::checked(proto, self.0.path.clone())
    }

    /// A copy with one metadata key set.
    pub fn with_metadata(&self, key: &str, value: &str) -> Result<Self> {
        let mut editor = self.edit();
        editor.set_metadata(key, value);
        editor.finish()
    }

    /// The model-local function that a node calls.
    pub fn function(&self, node: &NodeProto) -> Option<&FunctionProto> {
        if self.0.functions.is_empty() {
            return None;
        }
        let key = function_key(&node.domain, &node.op_type, &node.overload);
        self.0.functions.get(&key).map(|&index| &self.proto().functions[index])
    }

    pub(crate) fn producer_index(&self, value: &str) -> Option<usize> {
        self.0.producers.get(value).copied()
    }

    pub(crate) fn label(&self) -> String {
        model_label(self.path())
    }

    pub(crate) fn invalid(&self, reason: impl Into<String>) -> Error {
        invalid(self.path(), reason)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("path", &self.path()).field("nodes", &self.graph().node.len()).finish()
    }
}
