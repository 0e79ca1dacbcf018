//! A run that stops and resumes equals one left alone.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use onnxfit_data::{self as data, ChunkReader, Loader, LoaderOptions, NamedTensors, Samples, Tensor};
use onnxfit_train::{Interrupt, OnResume, RunOptions, Runner, Schedule, Settings, StopReason};
use tempfile::{TempDir, tempdir};

use crate::counter::{Counter, counting, saved};
use crate::model::Softmax;
use crate::shapes;
use crate::support::{after_step, assert_refused, assert_same_run, column, entries, error_of, softmax, stateful};

fn undisturbed(options: impl Fn(&Path) -> RunOptions) -> TempDir {
    let out = tempdir().unwrap();
    assert_eq!(softmax(options(out.path())).unwrap().run().unwrap().reason, StopReason::Completed);
    out
}

fn interrupt_at(last_step: u64, options: RunOptions) {
    let interrupt = options.interrupt.clone();
    let signal = after_step(move |_, step| {
        if step == last_step {
            interrupt.raise(15);
        }
    });
    let outcome = softmax(options).unwrap().hook(signal).run().unwrap();
    assert_eq!((outcome.exit_code(), outcome.progress.step), (143, last_step));
}

#[test]
fn a_signal_after_every_step_changes_nothing() {
    for (schedule, ema) in [(Schedule::Plateau, 0.8), (Schedule::Cosine, 0.0)] {
        let options = |out: &Path| {
            let mut options = stateful(3, out);
            (options.schedule, options.ema) = (schedule, ema);
            options
        };
        let out = tempdir().unwrap();
        (1..=39).for_each(|step| interrupt_at(step, options(out.path())));
        softmax(options(out.path())).unwrap().run().unwrap();
        assert_same_run(out.path(), undisturbed(options).path());
    }
}

#[test]
fn time_limits_and_a_raised_length_change_nothing() {
    let out = tempdir().unwrap();
    for _ in 0..8 {
        let mut options = stateful(1, out.path());
        options.time_limit = Some(Duration::ZERO);
        assert_eq!(softmax(options).unwrap().run().unwrap().reason, StopReason::TimeLimit);
    }
    for epochs in [1, 2, 2, 4, 4] {
        softmax(stateful(epochs, out.path())).unwrap().run().unwrap();
    }
    assert_same_run(out.path(), undisturbed(|out| stateful(4, out)).path());
}

#[test]
fn early_stopping_holds_when_the_time_runs_out_in_the_same_step() {
    let out = tempdir().unwrap();
    let mut options = counting(100, out.path());
    (options.patience, options.time_limit, options.resume) = (1, Some(Duration::ZERO), true);
    for step in [1, 2, 3, 3] {
        let outcome = Counter::new(f64::from).runner(&["val"], options.clone()).unwrap().run().unwrap();
        assert_eq!((outcome.progress.step, outcome.reason == StopReason::EarlyStopping), (step, step == 3));
    }
}

#[test]
fn a_snapshot_that_was_not_scored_yet_is_scored_after_the_resume() {
    let out = tempdir().unwrap();
    let mut options = counting(6, out.path());
    (options.eval_every, options.resume) = (Some(2), true);
    let (interrupt, seen) = (options.interrupt.clone(), options.interrupt.clone());
    let stuck = Counter::new(move |_| {
        while seen.signal().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_millis(100));
        2.0
    });
    let signal = after_step(move |_, step| {
        if step == 3 {
            interrupt.raise(2);
        }
    });
    stuck.runner(&["val"], options.clone()).unwrap().hook(signal).run().unwrap();
    options.interrupt = Interrupt::default();
    Counter::new(f64::from).runner(&["val"], options).unwrap().run().unwrap();
    assert_eq!(column(out.path(), "eval", "step"), [2.0, 4.0, 6.0]);
    assert_eq!(saved(out.path(), "best"), 2.0);
}

#[test]
fn damage_to_any_file_of_the_newest_checkpoint_falls_back_to_the_one_before() {
    let expected = undisturbed(|out| stateful(2, out));
    let harms: [fn(&Path); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| fs::write(path, &fs::read(path).unwrap()[..20]).unwrap(),
        |path| {
            let mut bytes = fs::read(path).unwrap();
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
            fs::write(path, bytes).unwrap();
        },
    ];
    for file in ["manifest.json", "state.json", "weights.safetensors", "optimizer.safetensors", "ema.safetensors"] {
        for harm in harms {
            let out = tempdir().unwrap();
            interrupt_at(17, stateful(2, out.path()));
            let newest = out.path().join("checkpoints/step-00000017");
            harm(&newest.join(file));
            softmax(stateful(2, out.path())).unwrap().run().unwrap();
            assert!(newest.with_extension("damaged").is_dir(), "{file}");
            assert_same_run(out.path(), expected.path());
        }
    }
}

#[test]
fn a_run_that_cannot_be_resumed_is_refused_and_left_as_it_is() {
    let out = undisturbed(|out| stateful(1, out));
    let resume = || softmax(stateful(2, out.path()))?.run();
    let config = || fs::read_to_string(out.path().join("config.toml")).unwrap();
    let stored = config();
    let resume_on = |samples, sets: &[(&str, usize, u64)]| {
        let load = |samples, seed| shapes::load(samples, seed, LoaderOptions::new(16)).unwrap();
        let sets = sets.iter().map(|&(name, samples, seed)| (name.into(), load(samples, seed))).collect();
        let mut options = stateful(2, out.path());
        options.settings = Settings::new("threads = 2".parse().unwrap()).allow(OnResume::Free, ["threads"]);
        Runner::standard(Softmax::default(), load(samples, 1), sets, options)?.run()
    };
    assert_refused(resume_on(201, &[("val", 60, 2), ("other", 60, 3)]), "201");
    assert_refused(resume_on(200, &[("val", 60, 2), ("other", 61, 3)]), "validation set `other`");
    assert_refused(resume_on(200, &[("val", 60, 2)]), r#"were ["val", "other"] and are now ["val"]"#);
    assert_eq!(config(), stored);

    let checkpoints = entries(&out.path().join("checkpoints"));
    fs::write(checkpoints[1].join("manifest.json"), r#"{"version": 3}"#).unwrap();
    assert_refused(resume(), "format version 3, which needs a later release");
    checkpoints.iter().for_each(|path| fs::write(path.join("manifest.json"), "").unwrap());
    assert_refused(resume(), "no earlier one is sound");
    assert_eq!(entries(&out.path().join("checkpoints")), checkpoints);
    assert_same_run(out.path(), undisturbed(|out| stateful(1, out)).path());
}

/// Ten samples, of which only so many can be read.
struct Outage(usize);

impl ChunkReader for Outage {
    type Chunk = Range<usize>;

    fn chunk_count(&self) -> usize {
        1
    }

    fn read_chunk(&self, _: usize) -> data::Result<Range<usize>> {
        Ok(0..10)
    }

    fn decode(&self, samples: &Samples<'_, Range<usize>>) -> data::Result<NamedTensors> {
        if samples.iter().any(|sample| sample.id.record >= self.0) {
            return Err(data::Error::input("store", "no answer"));
        }
        Ok(vec![("x".into(), Tensor::from_fn([samples.iter().count()], |_| 0f32))])
    }
}

#[test]
fn data_that_cannot_be_read_loses_no_step() {
    let out = tempdir().unwrap();
    let run = |readable| {
        let mut options = counting(100, out.path());
        (options.epochs, options.eval_every, options.resume) = (Some(1), None, true);
        let data = Loader::new(Outage(readable), LoaderOptions::new(2).shuffle(false))?;
        Runner::standard(Counter::new(f64::from), data, vec![], options)?.run()
    };
    assert!(error_of(run(7)).to_string().contains("no answer"));
    assert_eq!(saved(out.path(), "last"), 3.0);
    assert!(out.path().join("checkpoints/step-00000003").is_dir());
    assert_eq!(run(10).unwrap().progress.samples, 10);
    assert_eq!(column(out.path(), "train", "step").last(), Some(&5.0));
}
