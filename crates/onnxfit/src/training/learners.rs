//! A run of any learner, under the options of `train`.

use std::path::Path;

use onnxfit_data::Loader;
use onnxfit_train::{Interrupt, Launcher, Learner, Replica, Runner, Schedule, Workers};

use super::{run_options, workers};
use crate::options::{Checksums, General, rules};
use crate::{Error, Result, TrainOptions};

impl TrainOptions {
    /// The standard run of a learner of your own, with these options for its length, its rate, its folder and its
    /// workers. Any option that is about a model or its data is refused. The learner is made once the workers are known.
    #[doc(hidden)]
    pub fn runner<L: Learner + Replica>(
        self,
        learner: impl FnOnce(&Workers, &mut Loader) -> Result<L>,
        (mut data, validation): (Loader, Vec<(String, Loader)>),
        interrupt: Interrupt,
        launcher: Launcher,
        progress: bool,
    ) -> Result<Runner<L>> {
        let options = self.check().and_then(|()| self.resumed());
        let mut workers = workers::start(options.as_ref().ok(), launcher)?;
        let prepared = options.and_then(|mut options| {
            let of_runner = Vec::from_iter(rules().into_iter().filter(|rule| rule.is_of_runner).map(|rule| rule.name));
            let given = serde_json::to_value(&options).unwrap_or_default();
            let mut names = given.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
            if let Some((name, _)) = names.find(|(name, _)| !of_runner.contains(name)) {
                return Err(Error::input(format!(
                    "--{name} is for ONNX models; a learner takes {}",
                    of_runner.join(", ")
                )));
            } else if options.lr.is_none() || options.epochs.or(options.steps).is_none() {
                return Err(Error::input("a learner needs --lr, and --epochs or --steps"));
            }
            let General { accumulate, patience, ema, keep_checkpoints, .. } = options.general();
            options.schedule.get_or_insert(Schedule::Constant);
            options.warmup.get_or_insert(0);
            let options = options.accumulate(accumulate).patience(patience).ema(ema).keep_checkpoints(keep_checkpoints);
            let learner = learner(&workers, &mut data)?;
            let run = run_options(options, &learner, (Path::new("learner"), &"loader".into()), Checksums::default())?;
            Ok((run, learner))
        });
        let (mut run, learner) = prepared.inspect_err(|error| workers::fail(&mut workers, error))?;
        (run.interrupt, run.progress) = (interrupt, progress);
        Ok(Runner::parallel(workers, learner, data, validation, run)?)
    }
}
