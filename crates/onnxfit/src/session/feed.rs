//! Checking a run's inputs, and cutting them into micro-batches.

use onnxfit_data::{Batch, NamedTensors, TARGET};
use onnxfit_onnx::{Dim, Model, ValueSpec};
use onnxfit_tensor::borrowed;

use super::builder::is_used;
use super::{Tensors, unknown_name};
use crate::{Error, Result, Tensor, TensorType};

/// The inputs of a model.
pub(super) struct Inputs {
    /// Each with whether the session reads it.
    specs: Vec<(ValueSpec, bool)>,
    defaults: Tensors,
    /// The axes before a micro-batch's own.
    leading: Vec<usize>,
}

/// The data of one run: for each input that is read, a tensor with the number of leading axes that it has.
pub(super) struct Feed(Vec<(String, Tensor, usize)>);

impl Inputs {
    pub fn new(model: &Model, defaults: Tensors, leading: Vec<usize>) -> Result<Self> {
        let specs = model.inputs().into_iter().map(|spec| (spec.clone(), is_used(model, &spec.name))).collect();
        let inputs = Self { specs, defaults, leading };
        for (name, data) in &inputs.defaults {
            check("the default data of", inputs.spec(name)?, &[], data)?;
        }
        Ok(inputs)
    }

    fn spec(&self, name: &str) -> Result<&ValueSpec> {
        let specs = || self.specs.iter().map(|(spec, _)| spec);
        specs().find(|spec| spec.name == name).ok_or_else(|| unknown_name("input", name, specs().map(|s| &*s.name)))
    }

    pub fn feed(&self, given: &[(&str, &Tensor)]) -> Result<Feed> {
        self.fill(given, |_| None)
    }

    /// The inputs that are read, from a loader's batch, whose numbers may be of any width.
    pub fn of_batch(&self, batch: &Batch) -> Result<NamedTensors> {
        let is_open = |(spec, is_read): &&(ValueSpec, bool)| {
            *is_read && batch.get(&spec.name).is_none() && !self.defaults.contains_key(&spec.name)
        };
        let open = Vec::from_iter(self.specs.iter().filter(is_open).map(|(spec, _)| &spec.name));
        let spare = Vec::from_iter(batch.inputs().filter(|(name, _)| self.spec(name).is_err()));
        let fitted = |(spec, _): &(ValueSpec, bool)| {
            let data = match (&open[..], &spare[..]) {
                // A lone input needs no name.
                ([name], [(_, data)]) if **name == spec.name && spec.name != TARGET => data,
                _ => batch.get(&spec.name)?,
            };
            let cast = data.cast(spec.dtype.unwrap_or(data.dtype()));
            let is_whole = cast.dtype().is_float() || cast.cast(data.dtype()) == *data;
            Some((spec.name.clone(), if is_whole { cast } else { data.clone() }))
        };
        let given = Vec::from_iter(self.specs.iter().filter_map(fitted));
        let feed = self.feed(&borrowed(&given)).map_err(|error| {
            let names = Vec::from_iter(batch.tensors().iter().map(|(name, _)| name.as_str()));
            Error::input(format!("{error}; a batch holds `{}`", names.join("`, `")))
        });
        Ok(feed?.micro_batch(0))
    }

    /// Like [`feed`](Self::feed), with zeros for any input of a fixed shape that has no data.
    pub fn example(&self, given: &[(&str, &Tensor)]) -> Result<Feed> {
        self.fill(given, |spec| {
            let shape: Vec<usize> = spec.shape.as_ref()?.iter().map(Dim::fixed).collect::<Option<_>>()?;
            let bytes = TensorType::new(spec.dtype?, shape.clone()).checked_bytes()?;
            (bytes as u64 <= onnxfit_graph::MAX_TENSOR_BYTES).then_some(())?;
            Some(Tensor::zeros(spec.dtype?, shape))
        })
    }

    fn fill(&self, given: &[(&str, &Tensor)], stand_in: fn(&ValueSpec) -> Option<Tensor>) -> Result<Feed> {
        for (index, &(name, data)) in given.iter().enumerate() {
            check("the input", self.spec(name)?, &self.leading, data)?;
            if given[..index].iter().any(|&(earlier, _)| earlier == name) {
                return Err(Error::input(format!("the input `{name}` is given twice")));
            }
        }
        let data = |(spec, _): &(ValueSpec, bool)| {
            let name = &spec.name;
            if let Some(&(_, data)) = given.iter().find(|(given, _)| given == name) {
                return Ok((name.clone(), data.clone(), self.leading.len()));
            }
            let missing = || Error::input(format!("the input `{name}` ({spec}) is not given, and has no default data"));
            Ok((name.clone(), self.defaults.get(name).cloned().or_else(|| stand_in(spec)).ok_or_else(missing)?, 0))
        };
        self.specs.iter().filter(|(_, is_read)| *is_read).map(data).collect::<Result<_>>().map(Feed)
    }
}

fn check(what: &str, spec: &ValueSpec, leading: &[usize], data: &Tensor) -> Result<()> {
    let fits = data.shape().strip_prefix(leading).is_some_and(|own| spec.accepts(own));
    if fits && spec.dtype.is_none_or(|dtype| dtype == data.dtype()) {
        return Ok(());
    }
    let stacked = if leading.is_empty() { String::new() } else { format!(" behind leading axes of {leading:?}") };
    Err(Error::input(format!("{what} `{}` must be {spec}{stacked}, but is {}", spec.name, data.ty())))
}

impl Feed {
    /// The inputs of the micro-batch at this position in the run.
    pub fn micro_batch(&self, position: usize) -> NamedTensors {
        let cut = |(name, data, leading): &(String, Tensor, usize)| {
            if *leading == 0 {
                return (name.clone(), data.clone());
            }
            let (outer, own) = data.shape().split_at(*leading);
            let size = data.bytes().len() / outer.iter().product::<usize>();
            let part = Tensor::from_bytes(data.dtype(), own, &data.bytes()[position * size..][..size]);
            (name.clone(), part.expect("an equal share of a tensor's bytes fills its inner axes"))
        };
        self.0.iter().map(cut).collect()
    }
}
