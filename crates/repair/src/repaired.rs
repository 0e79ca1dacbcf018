//! Applying the repairs in order.

use std::collections::BTreeMap;

use onnxfit_onnx::Model;
use onnxfit_runtime::SessionOptions;

use crate::provenance::Provenance;
use crate::{Repair, RepairKind, Result, Undo};
use crate::{batch, biases, constants, fused, keras, merged, mode, names, nested, quantized, sklearn, tables, tied};

/// Gives the changed model, and the names of what it changed.
type Rewrite = fn(&Model) -> Result<(Model, Vec<String>)>;

/// A model made fit for training. It computes what the original does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Repaired {
    /// The model to train.
    pub model: Model,
    /// What was done to it, and what could not be.
    pub repairs: Vec<Repair>,
    /// Tensors that gradients reach but that should not train, each with the reason.
    pub fixed: BTreeMap<String, String>,
    /// Readable names for the tensors that the exporter left anonymous.
    pub aliases: BTreeMap<String, String>,
    /// Turns the trained model back into the user's own graph.
    pub undo: Undo,
}

impl Repaired {
    /// Applies each repair that is not `skipped`. Folded BatchNorm needs data: see [`FoldedNorms`](crate::FoldedNorms).
    pub fn new(model: &Model, skipped: &[RepairKind], session: &SessionOptions) -> Result<Self> {
        quantized::refuse(model)?;
        let mut repaired = Self::unchanged(model)?;
        let provenance = Provenance::new(model);
        let is_wanted = |kind| !skipped.contains(&kind);
        repaired.rewrite(skipped, RepairKind::Nested, "weights inside functions and subgraphs train", nested::lift)?;
        repaired.rewrite(
            skipped,
            RepairKind::Fused,
            "layers that onnxruntime fused are apart again",
            fused::take_apart,
        )?;
        repaired.rewrite_for_scoring(skipped)?;
        if is_wanted(RepairKind::Constants) {
            let model = &repaired.model.clone();
            let mut in_nodes = constants::find(model);
            if !in_nodes.is_empty() && is_wanted(RepairKind::Tables) {
                let fixed = tables::find(model, &provenance)?;
                in_nodes.retain(|name| !fixed.contains_key(name));
            }
            repaired.model = constants::promote(model, &in_nodes)?;
            repaired.record(RepairKind::Constants, "weights in Constant nodes are initializers, and train", in_nodes);
        }
        let is_keras = is_wanted(RepairKind::Keras) && keras::is_source_of(model);
        if is_keras {
            repaired.rewrite(
                skipped,
                RepairKind::Keras,
                "normalisation layers are whole again",
                keras::restore_norms,
            )?;
        }
        if is_wanted(RepairKind::Merged) {
            let (model, copies) = merged::split(&repaired.model, &provenance, is_keras)?;
            repaired.model = model;
            repaired.record(RepairKind::Merged, "tensors that were merged for being equal train apart", copies);
        }
        if is_wanted(RepairKind::Biases) {
            let (model, biases) = if is_keras {
                keras::restore_biases(&repaired.model)?
            } else {
                biases::restore(&repaired.model, &provenance)?
            };
            repaired.model = model;
            repaired.record(RepairKind::Biases, "biases that were left out for being zero are back", biases);
        }
        if is_wanted(RepairKind::Tied) {
            let (model, copies) = tied::tie(&repaired.model)?;
            (repaired.model, repaired.undo.transposed) = (model, copies.clone());
            repaired.record(RepairKind::Tied, "a transposed copy of an embedding follows the embedding", copies);
        }
        if is_wanted(RepairKind::Tables) {
            repaired.fixed = tables::find(&repaired.model, &provenance)?;
            let names = repaired.fixed.keys().cloned().collect();
            repaired.record(RepairKind::Tables, "fixed tensors that are stored like weights do not train", names);
        }
        if is_wanted(RepairKind::Sklearn) {
            let mut steps = sklearn::fitted_steps(&repaired.model);
            steps.retain(|name, _| !repaired.fixed.contains_key(name));
            repaired.record(
                RepairKind::Sklearn,
                "the pipeline's fitted steps do not train",
                steps.keys().cloned().collect(),
            );
            repaired.fixed.extend(steps);
        }
        if !is_wanted(RepairKind::Constants) {
            let in_nodes = constants::find(&repaired.model).into_iter();
            repaired.fixed.extend(in_nodes.map(|name| (name, "it is a Constant node".to_owned())));
        }
        repaired.aliases = names::aliases(&repaired.model, &provenance);
        if is_wanted(RepairKind::Batch) { repaired.with_free_batch(session) } else { Ok(repaired) }
    }

    /// Applies only the repairs that scoring gains from, unless they are `skipped`.
    pub fn for_inference(model: &Model, skipped: &[RepairKind], session: &SessionOptions) -> Result<Self> {
        let mut repaired = Self::unchanged(model)?;
        repaired.rewrite_for_scoring(skipped)?;
        if skipped.contains(&RepairKind::Batch) { Ok(repaired) } else { repaired.with_free_batch(session) }
    }

    fn unchanged(model: &Model) -> Result<Self> {
        model.check_operators()?;
        let (repairs, fixed, aliases, undo) = Default::default();
        Ok(Self { model: model.clone(), repairs, fixed, aliases, undo })
    }

    fn with_free_batch(mut self, session: &SessionOptions) -> Result<Self> {
        if let Some((model, repair)) = batch::free(&self.model, session)? {
            self.model = model;
            self.repairs.insert(0, repair);
        }
        Ok(self)
    }

    fn rewrite_for_scoring(&mut self, skipped: &[RepairKind]) -> Result<()> {
        let summary = "layers that were exported in training mode are scored and saved in inference mode";
        self.rewrite(skipped, RepairKind::Mode, summary, mode::switch_off)
    }

    fn rewrite(&mut self, skipped: &[RepairKind], kind: RepairKind, summary: &str, rewrite: Rewrite) -> Result<()> {
        if !skipped.contains(&kind) {
            let (model, names) = rewrite(&self.model)?;
            if !names.is_empty() {
                self.model = model;
            }
            self.record(kind, summary, names);
        }
        Ok(())
    }

    fn record(&mut self, kind: RepairKind, summary: &str, names: Vec<String>) {
        if !names.is_empty() {
            self.repairs.push(Repair::applied(kind, summary, names));
        }
    }
}
