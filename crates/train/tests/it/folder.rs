//! The run folder: who may write to it, and what it holds.

use std::fs;
use std::path::Path;

use onnxfit_data::LoaderOptions;
use onnxfit_train::{OnResume, Result, RunFolder, Runner, Schedule, Settings};
use tempfile::tempdir;

use crate::counter::{Counter, MARKUP, counting, saved};
use crate::shapes;
use crate::support::{after_step, assert_refused, entries};

fn open(out: &Path, settings: &str, resume: bool) -> Result<RunFolder> {
    let settings = Settings::new(settings.parse().unwrap())
        .allow(OnResume::Free, ["threads"])
        .allow(OnResume::ChangesBits, ["precision"])
        .allow(OnResume::MayRise, ["epochs", "steps"]);
    RunFolder::open(out, &settings, resume)
}

#[test]
fn a_run_is_never_overwritten() {
    let out = tempdir().unwrap();
    Counter::new(f64::from).runner(&[], counting(2, out.path())).unwrap().run().unwrap();
    assert_refused(Counter::new(f64::from).runner(&[], counting(5, out.path())), "pass --resume");
    assert_eq!(saved(out.path(), "last"), 2.0);
}

#[test]
fn a_resume_without_its_checkpoints_does_not_start_over() {
    let out = tempdir().unwrap();
    let mut options = counting(2, out.path());
    options.resume = true;
    let run = || Counter::new(f64::from).runner(&[], options.clone())?.run();
    run().unwrap();
    fs::remove_dir_all(out.path().join("checkpoints")).unwrap();
    assert_refused(run(), "its checkpoints have been removed");
    assert_eq!(saved(out.path(), "last"), 2.0);
}

#[test]
fn files_that_are_not_a_runs_are_left_alone() {
    let out = tempdir().unwrap();
    let config = out.path().join("config.toml");
    fs::write(&config, "mine = true").unwrap();
    for resume in [false, true] {
        assert_refused(open(out.path(), "", resume), "holds config.toml, but no run to resume");
    }
    assert_refused(open(&config, "", false), "cannot be a run folder");
    assert_eq!(fs::read_to_string(config).unwrap(), "mine = true");
}

#[test]
fn a_resume_may_change_only_what_is_allowed() {
    let out = tempdir().unwrap();
    let resume = |settings| {
        let data = shapes::load(5, 0, LoaderOptions::new(2))?;
        Runner::new(Counter::new(f64::from), data).steps(1).folder(open(out.path(), settings, true)?).run()
    };
    resume("lr = 0.1\nepochs = 2\nthreads = 1").unwrap();
    resume("lr = 0.1\nepochs = 3\nprecision = 'bf16'").unwrap();
    assert_refused(
        resume("lr = 0.2\nepochs = 3\nseed = 1"),
        "`lr` was 0.1 and is now 0.2; `seed` was unset and is now 1",
    );
    assert_refused(resume("lr = 0.1\nepochs = 2"), "`epochs` was 3 and is now 2, but it may only be raised");
    assert_refused(
        resume("lr = 0.1\nepochs = 3\nsteps = 9"),
        "`steps` was unset and is now 9, but a limit cannot be added",
    );
    assert_eq!(Settings::stored(out.path()).unwrap().unwrap()["epochs"].as_integer(), Some(3));
}

#[test]
fn bad_options_leave_the_folder_free() {
    let out = tempdir().unwrap();
    let run = |change: fn(&mut onnxfit_train::RunOptions)| {
        let mut options = counting(2, out.path());
        change(&mut options);
        Counter::new(f64::from).runner(&[], options)?.run()
    };
    assert_refused(run(|options| options.lr = f64::NAN), "the learning rate must be finite");
    assert_refused(run(|options| options.ema = 1.0), "the EMA decay");
    assert_refused(run(|options| options.steps = Some(0)), "at least 1");
    assert_refused(run(|options| (options.steps, options.schedule) = (None, Schedule::Cosine)), "give --steps");
    assert_refused(run(|options| (options.out, options.resume) = (None, true)), "--resume needs --out");
    assert!(run(|_| ()).is_ok());
}

#[test]
fn only_the_newest_checkpoints_are_kept() {
    for (keep, steps) in [(1, &[7][..]), (2, &[6, 7]), (0, &[2, 4, 6, 7])] {
        let out = tempdir().unwrap();
        let mut options = counting(7, out.path());
        (options.checkpoint_every, options.keep_checkpoints) = (Some(2), keep);
        Counter::new(f64::from).runner(&[], options).unwrap().run().unwrap();
        let expected: Vec<_> =
            steps.iter().map(|step| out.path().join(format!("checkpoints/step-{step:08}"))).collect();
        assert_eq!(entries(&out.path().join("checkpoints")), expected);
    }
}

#[test]
fn the_report_is_there_from_the_start_and_shows_names_as_text() {
    let out = tempdir().unwrap();
    let path = out.path().join("report.html");
    let mut options = counting(3, out.path());
    options.settings = Settings::new([(MARKUP.to_owned(), MARKUP.into())].into_iter().collect());
    let early = path.clone();
    let peek = after_step(move |_, _| assert!(fs::read_to_string(&early).unwrap().contains("<p>running</p>")));
    Counter::new(f64::from).runner(&[MARKUP], options).unwrap().hook(peek).run().unwrap();
    let page = fs::read_to_string(path).unwrap();
    assert!(!page.contains("<b onclick") && !page.contains("'x'"));
    for part in ["&#60;b onclick=&#39;x&#39;&#62;&#34;&#38;", "<p>finished</p>", "Confusion matrix", "base64,cG5n"] {
        assert!(page.contains(part), "{part}");
    }
}

#[cfg(windows)]
#[test]
fn a_model_that_another_program_has_open_is_replaced_once_it_is_closed() {
    use std::os::windows::fs::OpenOptionsExt;

    const FILE_SHARE_READ: u32 = 1;
    let out = tempdir().unwrap();
    let run = |steps| {
        let mut options = counting(steps, out.path());
        options.resume = true;
        Counter::new(f64::from).runner(&[], options)?.run()
    };
    run(2).unwrap();
    let model = entries(out.path()).into_iter().find(|path| path.file_stem().is_some_and(|stem| stem == "last"));
    let held = fs::File::options().read(true).share_mode(FILE_SHARE_READ).open(model.unwrap()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            std::thread::sleep(std::time::Duration::from_secs(3));
            drop(held);
        });
        run(5).unwrap();
    });
    assert_eq!(saved(out.path(), "last"), 5.0);
}
