//! Reading a part's targets without its inputs.

use onnxfit_tensor::Tensor;

use super::summary::shape_of;
use super::target::Targets;
use super::{Part, Target};
use crate::Result;

/// A tensor holds about this many values, or else one sample.
const VALUES_AT_ONCE: usize = 1 << 16;

impl Part {
    /// Shows all targets as batches would hold them, in the files' order. Bad ones are left out.
    #[doc(hidden)]
    pub fn visit_targets(&self, target: &Target, visit: &mut dyn FnMut(&Tensor)) -> Result<()> {
        let Some(encoder) = self.target_encoder(target)? else { return Ok(()) };
        let most = VALUES_AT_ONCE / shape_of(&self.schema.targets).iter().product::<usize>().max(1);
        let (mut gathered, mut samples) = (Targets::default(), 0);
        self.for_each_target(&mut |_, _, cells| {
            let mut own = Targets::default();
            if cells.is_ok_and(|cells| encoder.push(cells, &mut own).is_ok()) {
                gathered.append(&own);
                samples += 1;
            }
            if samples > most {
                visit(&encoder.finish(std::mem::take(&mut samples), std::mem::take(&mut gathered))?);
            }
            Ok(())
        })?;
        if samples > 0 {
            visit(&encoder.finish(samples, gathered)?);
        }
        Ok(())
    }
}
