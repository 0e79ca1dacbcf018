//! The workers of a run, and what they say to each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use onnxfit_data::NamedTensors;
use onnxfit_tensor::{DType, Tensor};
use onnxfit_workers::{Group, SharedCounter};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Launcher, Learner, Result, SharedFloats};

/// The first byte of a message.
const VALUE: u8 = 0;
const FAULT: u8 = 1;
/// How many of the differences between two workers are named.
const SHOWN_DIFFERENCES: usize = 6;

static IS_OTHER_WORKER: AtomicBool = AtomicBool::new(false);

/// How workers train one model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Parallel {
    /// Each takes its share of every batch, and all make the same update.
    #[default]
    Sync,
    /// Each takes whole batches from a queue, and updates shared weights without locks. For one machine only.
    Hogwild,
}

/// The options of [`Workers::start`]. Make them with [`new`](Self::new), then set the fields that differ.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerOptions {
    /// The number of processes on this machine, the caller's included. Under an MPI launcher its ranks are the
    /// workers, and this must be their number or 1.
    pub count: usize,
    /// How they train.
    pub parallel: Parallel,
    /// How long one may keep the others waiting before the job ends. The default is 5 minutes.
    pub timeout: Duration,
    /// How many times a run starts new workers after one has died. The default is 10.
    pub restarts: usize,
    /// How they are started.
    pub launcher: Launcher,
}

impl WorkerOptions {
    /// So many synchronous workers, which run this program again.
    pub fn new(count: usize) -> Self {
        let (parallel, launcher) = Default::default();
        Self { count, parallel, timeout: Duration::from_secs(300), restarts: 10, launcher }
    }
}

/// This process's place among the workers of a [run](crate::Runner::parallel) or a [`Pool`](crate::Pool).
///
/// Every worker runs the same code to build its own learner and loaders. Only the main one comes back from the run: the
/// others' processes exit when it is over.
pub struct Workers {
    /// `None` for a worker that is alone, from the start or by now.
    group: Option<Group>,
    index: usize,
    options: WorkerOptions,
    cores: Option<usize>,
    on_this_machine: usize,
    restarts: usize,
    /// What must be the same on every worker, by name.
    pub(crate) facts: BTreeMap<String, String>,
}

impl Workers {
    /// Joins the workers that this process was started as one of, or else starts the others. Call it early, so that
    /// all do their setting up at the same time.
    pub fn start(mut options: WorkerOptions) -> Result<Self> {
        let (wanted, is_hogwild) = (options.count.max(1), options.parallel == Parallel::Hogwild);
        let group = match Group::join(options.timeout)? {
            None if wanted > 1 || is_hogwild => Some(Group::spawn(wanted, &options.launcher, options.timeout)?),
            joined => joined,
        };
        let (index, cores) = (group.as_ref().map_or(0, Group::index), group.as_ref().map(Group::cores));
        IS_OTHER_WORKER.store(index > 0, Ordering::Relaxed);
        options.count = group.as_ref().map_or(1, Group::count);
        let (count, is_mpi) = (options.count, group.as_ref().is_some_and(|group| !group.is_spawned()));
        let on_this_machine = group.as_ref().map_or(1, Group::neighbours);
        let mut workers = Self { group, index, options, cores, on_this_machine, restarts: 0, facts: BTreeMap::new() };
        let refusal = Error::Options(if is_mpi && is_hogwild {
            "Hogwild needs memory that all workers share, which MPI ranks do not have; pass --parallel sync".into()
        } else if is_mpi && wanted > 1 && wanted != count {
            format!("the launcher's {count} ranks are the workers, so --workers cannot be {wanted}; leave it out")
        } else {
            return Ok(workers);
        });
        workers.fail(&refusal);
        Err(refusal)
    }

    /// Whether this process has turned out to be a worker other than the main one, which should not log.
    #[doc(hidden)]
    pub fn is_other_worker() -> bool {
        IS_OTHER_WORKER.load(Ordering::Relaxed)
    }

    /// Which worker this is, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The number of workers.
    pub fn count(&self) -> usize {
        self.options.count
    }

    /// Whether this is worker 0, which logs, writes files and returns from the run.
    pub fn is_main(&self) -> bool {
        self.index == 0
    }

    /// This worker's share of the machine's physical cores, and so a good number of threads.
    pub fn cores(&self) -> usize {
        let logical = std::thread::available_parallelism().map_or(1, usize::from);
        (self.cores.unwrap_or(logical) * onnxfit_threads::physical_cores() / logical).max(1)
    }

    /// The number of workers that share this machine's memory, this one included.
    pub fn on_this_machine(&self) -> usize {
        self.on_this_machine
    }

    /// Which of those this is, from 0, and so which of the machine's GPUs it should take.
    pub fn local_index(&self) -> usize {
        self.group.as_ref().map_or(0, Group::local_index)
    }

    /// Whether this process is a rank of an MPI job in which an earlier rank has the same `work`, and so should not
    /// repeat it. All ranks must ask.
    #[doc(hidden)]
    pub fn is_repeating(work: &[u8]) -> Result<bool> {
        Ok(Group::is_repeating(work, WorkerOptions::new(1).timeout)?)
    }

    /// Ends the job for an error that was met while setting up. The main worker returns from this. Any other hands the
    /// error to the main one, whose run fails with it, and exits.
    pub fn fail(&mut self, error: &Error) {
        if self.tell_of_fault(&error.to_string(), error.is_bad_input()) {
            self.leave();
        }
    }

    /// Leaves the group. Says whether the main worker now knows why.
    fn tell_of_fault(&mut self, message: &str, is_bad_input: bool) -> bool {
        let Some(mut group) = self.group.take() else { return false };
        // A spawned group simply ends with its main worker.
        (self.is_main() && group.is_spawned())
            || group.exchange(&[&[FAULT, is_bad_input.into()][..], message.as_bytes()].concat()).is_ok()
    }

    /// The main worker's exit code is the job's, so the others' is 0. A launcher might otherwise end the main one
    /// before it has saved the run and said what went wrong.
    fn leave(&mut self) {
        self.group = None;
        if !self.is_main() {
            std::process::exit(0);
        }
    }

    /// Waits for the others to be done too, and ends them.
    pub(crate) fn finish(&mut self) -> Result<()> {
        match self.exchange(()) {
            Err(Error::Workers(error)) => tracing::warn!("{error}, after the run had ended"),
            other => drop(other?),
        }
        self.leave();
        Ok(())
    }

    /// The least of all workers' values. Each of them must call this.
    #[doc(hidden)]
    pub fn least(&mut self, own: f64) -> Result<f64> {
        Ok(self.exchange(own)?.into_iter().fold(own, f64::min))
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.group.is_none()
    }

    pub(crate) fn parallel(&self) -> Parallel {
        self.options.parallel
    }

    /// Starts all the other workers anew, after `loss` of one at this step.
    pub(crate) fn restart(&mut self, loss: &Error, step: u64) -> Result<()> {
        let WorkerOptions { count, timeout, restarts: most, ref launcher, .. } = self.options;
        if self.restarts == most {
            return Err(Error::TooManyDeaths { last: loss.to_string(), restarts: most });
        }
        self.restarts += 1;
        tracing::warn!("{loss}; going on from step {step} with new workers (restart {} of {most})", self.restarts);
        self.group = Some(Group::spawn(count, launcher, timeout)?);
        Ok(())
    }

    /// Runs a collective, unless this worker is alone. One that fails ends the group.
    fn together<T>(&mut self, call: impl FnOnce(&mut Group) -> onnxfit_workers::Result<T>) -> Result<Option<T>> {
        Ok(self.group.as_mut().map(call).transpose().inspect_err(|_| self.group = None)?)
    }

    /// Every worker's value, in order.
    ///
    /// A worker that fails says so in place of its next value. So nothing that can fail may stand between an exchange
    /// and a collective of another kind.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(&mut self, own: T) -> Result<Vec<T>> {
        let mut message = vec![VALUE];
        // Unlike JSON, this keeps numbers that are not finite.
        rmp_serde::encode::write_named(&mut message, &own).map_err(Error::other)?;
        let Some(messages) = self.together(|group| group.exchange(&message))? else { return Ok(vec![own]) };
        for (index, message) in messages.iter().enumerate() {
            if let [FAULT, is_bad_input, text @ ..] = &message[..] {
                self.leave();
                let message = String::from_utf8_lossy(text).into_owned();
                return Err(Error::Worker { index, message, is_bad_input: *is_bad_input != 0 });
            }
        }
        let mut own = Some(own);
        let decode = |(index, message): (usize, &Vec<u8>)| match own.take_if(|_| index == self.index) {
            Some(own) => Ok(own),
            None => rmp_serde::from_slice(&message[1..])
                .map_err(|error| Error::other(format!("worker {index} is out of step with the others: {error}"))),
        };
        messages.iter().enumerate().map(decode).collect()
    }

    /// The main worker's side of [`receive`](Self::receive).
    pub(crate) fn send<T: Serialize + DeserializeOwned>(&mut self, value: T) -> Result<()> {
        self.exchange(Some(value)).map(drop)
    }

    pub(crate) fn receive<T: Serialize + DeserializeOwned>(&mut self) -> Result<T> {
        self.exchange(None)?.swap_remove(0).ok_or_else(|| Error::other("the main worker sent nothing"))
    }

    /// As [`receive`](Self::receive), with no time-out.
    pub(crate) fn await_order<T: Serialize + DeserializeOwned>(&mut self) -> Result<T> {
        let set_timeout = |workers: &mut Self, timeout| workers.group.iter_mut().for_each(|g| g.set_timeout(timeout));
        set_timeout(self, Duration::MAX);
        let order = self.receive();
        set_timeout(self, self.options.timeout);
        order
    }

    pub(crate) fn send_tensors(&mut self, tensors: &[(String, Tensor)]) -> Result<()> {
        let header =
            |(name, tensor): &(String, Tensor)| (name.clone(), tensor.dtype() as usize, tensor.shape().to_vec());
        self.send(Vec::from_iter(tensors.iter().map(header)))?;
        for (_, tensor) in tensors {
            self.together(|group| group.broadcast(&mut tensor.bytes().to_vec()))?;
        }
        Ok(())
    }

    pub(crate) fn receive_tensors(&mut self) -> Result<NamedTensors> {
        let headers: Vec<(String, usize, Vec<usize>)> = self.receive()?;
        let tensor = |(name, dtype, shape): (String, usize, Vec<usize>)| {
            let dtype = DType::ALL[dtype];
            let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.size()];
            self.together(|group| group.broadcast(&mut bytes))?;
            Ok((name, Tensor::from_bytes(dtype, shape, &bytes)?))
        };
        headers.into_iter().map(tensor).collect()
    }

    pub(crate) fn sum(&mut self, parts: &mut [&mut [f32]]) -> Result<()> {
        self.together(|group| group.sum(parts)).map(drop)
    }

    pub(crate) fn share(&mut self, floats: usize) -> Result<(SharedFloats, SharedCounter)> {
        let group = self.group.as_mut().ok_or_else(|| Error::other("the workers are gone"))?;
        Ok((group.shared_floats(floats)?, group.shared_counter()?))
    }

    /// Refuses workers that differ from the main one in their learner or in any other of the facts.
    pub(crate) fn check_alike(&mut self, learner: &mut impl Learner) -> Result<()> {
        let mut sizes = Vec::new();
        learner.visit_parameters(&mut |weights| sizes.push(weights.len()));
        let mut facts = self.facts.clone();
        let own = [
            ("the version of onnxfit", env!("CARGO_PKG_VERSION").to_owned()),
            // Weights are packed for the device, and gradients are added as they lie.
            ("the GPU or the instruction set (which ONNXFIT_ISA sets)", learner.machine()),
            ("the size of the model", format!("{} weights in {} parts", sizes.iter().sum::<usize>(), sizes.len())),
            ("the kind of parallelism", format!("{:?}", self.parallel())),
        ];
        facts.extend(own.map(|(name, value)| (name.to_owned(), value)));
        let all = self.exchange(facts)?;
        let Some(index) = all.iter().position(|facts| *facts != all[0]) else { return Ok(()) };
        let names = BTreeSet::from_iter(all[0].keys().chain(all[index].keys()));
        let differences = names.into_iter().filter_map(|name| {
            let [main, other] = [0, index].map(|worker| all[worker].get(name).map_or("unset", String::as_str));
            (main != other).then(|| format!("{name} is {main} on worker 0 and {other} on worker {index}"))
        });
        let differences = Vec::from_iter(differences.take(SHOWN_DIFFERENCES)).join("; ");
        Err(Error::Options(format!("all workers must have the same model, data and settings, but {differences}")))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.tell_of_fault("it left before the run had ended", false);
    }
}
