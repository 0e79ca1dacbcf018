//! Giving a model the interface that training works with: a batch along the first axis of each input and output, an
//! output of scores, and a softmax that is one node.

mod axes;
mod independence;
mod labelling;
mod probabilities;
mod scalars;
mod softmax;
mod wrapper;

use onnxfit_onnx::Model;
use onnxfit_runtime::SessionOptions;
use onnxfit_tensor::Tensor;

use crate::{Repair, RepairKind, Repaired, Result, sklearn};
use labelling::Labelling;
use scalars::Scalars;
use wrapper::Wrapper;

/// What sets the interface that is trained apart from the user's own.
#[derive(Clone, Debug, Default)]
pub(crate) struct Changes {
    labelling: Option<Labelling>,
    scalars: Scalars,
    wrapper: Wrapper,
}

impl Changes {
    pub fn suits_new_head(&self, gives_classes: bool) -> bool {
        self.labelling.iter().all(|labelling| labelling.is_plain() && (gives_classes || labelling.has_dictionary()))
    }

    pub fn undo(&self, model: &Model) -> Result<Model> {
        let model = self.scalars.unbind(&self.wrapper.remove(model)?)?;
        self.labelling.iter().try_fold(model, |model, labelling| labelling.put_back(&model))
    }
}

/// A model with that interface.
pub struct Adapted {
    model: Model,
    repairs: Vec<Repair>,
    skipped: Vec<RepairKind>,
    changes: Changes,
}

impl Adapted {
    /// `sample` is a batch of the data, or empty. It gives scalar inputs their values, and settles what a graph leaves open.
    pub fn new(
        model: &Model,
        sample: &[(String, Tensor)],
        skipped: &[RepairKind],
        session: &SessionOptions,
    ) -> Result<Self> {
        let (mut model, mut repairs) = (model.clone(), Vec::new());
        // A head or a softmax cannot be seen inside a function.
        if !skipped.contains(&RepairKind::Nested) && !model.proto().functions.is_empty() {
            let names = model.proto().functions.iter().map(|function| function.name.clone()).collect();
            repairs.push(Repair::applied(RepairKind::Nested, "local functions are written out", names));
            model = model.with_functions_inlined()?;
        }
        // A linear classifier gives its label and its scores from one node, so it comes apart first.
        if !skipped.contains(&RepairKind::Sklearn)
            && let Some((spelt, repair)) = sklearn::spell_out(&model)?
        {
            model = spelt;
            repairs.push(repair);
        }
        let (body, labelling) = Labelling::set_aside(&model)?.unzip();
        let (model, changes) = (body.unwrap_or(model), Changes { labelling, ..Changes::default() });
        model.check_operators()?;
        let mut adapted = Self { model, repairs, skipped: skipped.to_vec(), changes };
        if !skipped.contains(&RepairKind::Axes) {
            adapted.lead_with_batch(sample, session)?;
        }
        if !skipped.contains(&RepairKind::Softmax)
            && let Some((model, repair)) = softmax::gather(&adapted.model, sample)?
        {
            adapted.model = model;
            adapted.repairs.push(repair);
        }
        Ok(adapted)
    }

    /// Whether a sample of the data tells more about a model's inputs than its graph does.
    pub fn learns_from(model: &Model, sample: &[(String, Tensor)]) -> bool {
        !Scalars::given(model, sample).is_empty()
            || axes::takes_one_sample(model, sample)
            || (!sample.is_empty() && axes::has_open_sizes(model))
    }

    fn lead_with_batch(&mut self, sample: &[(String, Tensor)], session: &SessionOptions) -> Result<()> {
        let scalars = Scalars::given(&self.model, sample);
        let bound = scalars.bind(&self.model)?;
        let wrapper = axes::find(&bound, sample, session)?;
        // With one sample in each pass, each sample may have a value of its own.
        if wrapper.as_ref().is_some_and(Wrapper::adds_axis) {
            self.changes.wrapper = axes::one_at_a_time(&self.model, &scalars.steering());
            self.changes.scalars = scalars.steering();
            self.skipped.push(RepairKind::Batch);
        } else {
            (self.changes.scalars, self.changes.wrapper) = (scalars, wrapper.unwrap_or_default());
        }
        let Changes { scalars, wrapper, .. } = &mut self.changes;
        self.model = wrapper.apply(&scalars.bind(&self.model)?)?;
        self.repairs.extend(scalars.repair().into_iter().chain(wrapper.repair()));
        Ok(())
    }

    /// Goes on with the other repairs: [`Repaired::new`] or [`Repaired::for_inference`].
    pub fn then(self, repair: impl FnOnce(&Model, &[RepairKind]) -> Result<Repaired>) -> Result<Repaired> {
        let mut repaired = repair(&self.model, &self.skipped)?;
        repaired.repairs.splice(..0, self.repairs);
        repaired.fixed.extend(self.changes.scalars.names().map(|name| (name.into(), "it is an input".into())));
        repaired.undo.interface = self.changes;
        Ok(repaired)
    }
}
