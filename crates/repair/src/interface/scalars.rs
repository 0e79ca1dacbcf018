//! Inputs that hold one value for a whole batch, such as a sampling rate. They often choose a branch, so they are
//! stored as the input's default while the model trains.

use onnxfit_onnx::proto::ValueInfoProto;
use onnxfit_onnx::{Model, ValueSpec};
use onnxfit_tensor::Tensor;

use crate::{Repair, RepairKind, Result};

#[derive(Clone, Debug, Default)]
pub(super) struct Scalars {
    values: Vec<(String, Tensor)>,
    /// All the inputs, as the model declares them.
    declared: Vec<ValueInfoProto>,
}

impl Scalars {
    /// The first sample's value for each scalar input that the data has.
    pub fn given(model: &Model, sample: &[(String, Tensor)]) -> Self {
        let value = |input: ValueSpec| {
            let (_, column) = sample.iter().find(|(name, _)| *name == input.name)?;
            let is_scalar = input.shape?.is_empty() && column.shape().first() == Some(&column.count());
            let first = *column.to_vec::<f64>().first().filter(|_| is_scalar)?;
            Some((input.name, Tensor::full(input.dtype?, [], first)))
        };
        Self { values: model.inputs().into_iter().filter_map(value).collect(), declared: model.graph().input.clone() }
    }

    /// Those that may decide a branch or a shape.
    pub fn steering(&self) -> Self {
        let values = self.values.iter().filter(|(_, value)| !value.dtype().is_float()).cloned().collect();
        Self { values, declared: self.declared.clone() }
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.values.iter().map(|(name, _)| name.as_str())
    }

    pub fn repair(&self) -> Option<Repair> {
        let shown = |(name, value): &(String, Tensor)| format!("{name} = {}", value.to_vec::<f64>()[0]);
        let summary = "an input with one value for all samples takes that of the data";
        (!self.is_empty()).then(|| Repair::applied(RepairKind::Axes, summary, self.values.iter().map(shown).collect()))
    }

    pub fn bind(&self, model: &Model) -> Result<Model> {
        if self.is_empty() {
            return Ok(model.clone());
        }
        let mut editor = model.edit();
        self.values.iter().for_each(|(name, value)| editor.set_initializer(name, value));
        Ok(editor.finish()?)
    }

    pub fn unbind(&self, model: &Model) -> Result<Model> {
        if self.is_empty() {
            return Ok(model.clone());
        }
        let mut editor = model.edit();
        self.names().for_each(|name| editor.remove_initializer(name));
        let inputs = &mut editor.graph_mut().input;
        inputs.extend(self.declared.iter().filter(|input| self.names().any(|name| name == input.name)).cloned());
        inputs.sort_by_key(|input| self.declared.iter().position(|old| old.name == input.name).unwrap_or(usize::MAX));
        Ok(editor.finish()?)
    }
}
