//! Splits, labels and columns, through `open`.

use std::fmt::Write;
use std::sync::Arc;

use onnxfit_data::fields::{CellFault, TextCells, TextEncoder, Tokens};
use onnxfit_data::{
    Batch, Channels, Dataset, Encoding, HoldOut, Image, ImagePipeline, Input, Loader, LoaderOptions, NamedTensors,
    OpenOptions, Part, Result, Split, Target, TargetKind, Tensor, open, read_labels, read_npz, write_npz,
};
use tempfile::TempDir;

pub fn folder<C: AsRef<[u8]>>(files: &[(&str, C)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }
    folder
}

pub fn opened(folder: &TempDir) -> Dataset {
    open(folder, &OpenOptions::new()).unwrap()
}

pub fn whole(part: &Part, encoding: Encoding) -> Result<Batch> {
    Ok(Loader::new(part.reader(&encoding)?, LoaderOptions::new(1 << 20).shuffle(false))?.next_batch()?.unwrap())
}

fn features(part: &Part) -> Vec<i64> {
    whole(part, Encoding::default()).unwrap().get("features").unwrap().to_vec()
}

fn classes(names: &[&str]) -> Target {
    Target::Classes(names.iter().map(|&name| name.into()).collect())
}

fn png() -> Vec<u8> {
    Image::new(2, 2, 1, vec![0, 80, 160, 240]).unwrap().to_png()
}

struct Lengths;

impl TextEncoder for Lengths {
    fn encode(&self, cells: TextCells<'_, '_>) -> Result<Vec<Tokens>, CellFault> {
        Ok(vec![Tokens { ids: cells.text(0)?.bytes().map(u32::from).collect(), ..Tokens::default() }])
    }

    fn collate(&self, samples: &[Vec<Tokens>]) -> NamedTensors {
        vec![("length".into(), Tensor::vector(samples.iter().map(|texts| texts[0].ids.len() as i64).collect()))]
    }
}

#[test]
fn a_held_out_tenth_is_seeded_disjoint_and_fair_to_sorted_classes() {
    let mut text = String::from("x,label\n");
    (0..9000).for_each(|row| writeln!(text, "{row},{}", row / 3000).unwrap());
    let folder = folder(&[("all.csv", text)]);
    let data = opened(&folder);
    let (train, Some(tenth)) = data.for_training(1) else { panic!("no tenth") };
    let held = features(&tenth);
    assert_eq!((train.len(), tenth.len(), held.iter().filter(|&&row| row < 3000).count()), (8100, 900, 300));
    assert_eq!(crate::numbers::sorted([features(&train), held.clone()].concat()), Vec::from_iter(0..9000));
    assert_eq!(features(&data.for_training(1).1.unwrap()), held);
    assert_ne!(features(&data.for_training(2).1.unwrap()), held);
}

#[test]
fn texts_that_differ_in_spelling_or_in_a_word_or_two_stay_together() {
    let (mut rng, mut text) = (onnxfit_data::Rng::keyed(&[1]), String::from("text,target\n"));
    for original in 0..200 {
        let mut words = Vec::from_iter((0..12 + original % 30).map(|_| format!("w{}", rng.below(300))));
        let respelt = format!("  {}!", words.join(" - ").to_uppercase());
        let plain = words.join(" ");
        words[rng.below(6)] = "other".into();
        words.remove(6 + rng.below(6));
        [plain, respelt, words.join(" ")].iter().for_each(|copy| writeln!(text, "{copy},{original}.5").unwrap());
    }
    let how = HoldOut { share: 0.5, seed: 0, group: None, time: None, threads: 2 };
    let folder = folder(&[("a.csv", &text)]);
    let held = opened(&folder).hold_out(&how).unwrap().1.unwrap();
    let batch = whole(&held, Encoding::new(Target::Real).text(Arc::new(Lengths))).unwrap();
    let originals = batch.target().unwrap().to_vec::<f32>();
    assert_eq!((originals.len(), originals.chunk_by(|a, b| a == b).count()), (300, 100));
}

#[test]
fn class_weights_balance_the_draws() {
    let folder = folder(&[("a.csv", format!("x,label\n{}{}", "0,rare\n".repeat(200), "1,usual\n".repeat(1800)))]);
    let encoding = Encoding::new(classes(&["rare", "usual"])).class_weights(vec![9.0, 1.0]);
    let options = LoaderOptions::new(2000).example_sampler(onnxfit_data::sampler::Weighted::examples());
    let mut loader = Loader::new(opened(&folder).train().reader(&encoding).unwrap(), options).unwrap();
    let usual: i64 = loader.next_batch().unwrap().unwrap().target().unwrap().to_vec::<i64>().iter().sum();
    assert!(usual.abs_diff(1000) < 100, "{usual}");
}

#[test]
fn cached_rows_of_a_wide_table_equal_parsed_ones() {
    let row =
        |row: i64| (0..70).map(|column| format!("{},", row * 70 + column)).collect::<String>() + &format!("{row}\n");
    let folder = folder(&[("a.csv", (1..40).map(row).collect::<String>())]);
    let reader = opened(&folder).train().reader(&Encoding::new(Target::Indices(40))).unwrap();
    let mut loader = Loader::new(reader, LoaderOptions::new(40).shuffle(false)).unwrap();
    for _epoch in 0..2 {
        let batch = loader.batches().last().unwrap().unwrap();
        assert_eq!(batch.get("features").unwrap().to_vec::<i64>(), Vec::from_iter(70..2800));
        assert_eq!(batch.target().unwrap().to_vec::<i64>(), Vec::from_iter(1..40));
    }
}

#[test]
fn tiny_data_still_gives_a_validation_sample() {
    let lens = |text| {
        let (train, tenth) = opened(&folder(&[("a.csv", text)])).for_training(3);
        (train.len(), tenth.map(|tenth| tenth.len()))
    };
    assert_eq!((lens("x,y\n1,a\n"), lens("x,y\n1,a\n2,b\n3,a\n")), ((1, None), (2, Some(1))));
}

#[test]
fn the_validation_part_is_preferred_and_a_test_part_stands_in() {
    let files = [("train.csv", "x,y\n1,a\n"), ("test.csv", "x,y\n2,a\n"), ("valid/part-0.csv", "Y,X\nb,3\n")];
    for (count, expected) in [(3, 3), (2, 2)] {
        let folder = folder(&files[..count]);
        let (train, validation) = opened(&folder).for_training(0);
        assert_eq!((features(&train), features(&validation.unwrap())), (vec![1], vec![expected]));
    }
    let without_labels = folder(&[files[0], ("test.csv", "x\n2\n")]);
    assert!(opened(&without_labels).part(Split::Test).is_none());
}

#[test]
fn a_folder_called_train_is_a_class_unless_it_holds_classes() {
    let summary = |paths: &[&str]| {
        let data = opened(&folder(&paths.iter().map(|&path| (path, png())).collect::<Vec<_>>()));
        (data.description().splits.len(), data.description().target.as_ref().unwrap().labels().join(" "))
    };
    assert_eq!(summary(&["car/1.png", "train/1.png", "loose.png"]), (1, "car train".into()));
    assert_eq!(summary(&["set/train/10/1.png", "set/train/9/1.png", "set/val/9/1.png"]), (2, "9 10".into()));
}

#[test]
fn globs_take_wildcards_and_braces_and_notice_a_lost_shard() {
    let folder = folder(&[("s-08.csv", "x,y\n8,a\n"), ("s-09.csv", "x,y\n9,a\n"), ("more/s-10.csv", "x,y\n10,a\n")]);
    let rows = |glob: &str| open(folder.path().join(glob), &OpenOptions::new()).map(|data| features(data.train()));
    assert_eq!(rows("s-*.csv").unwrap(), [8, 9]);
    assert_eq!(rows("**/*.csv").unwrap(), [10, 8, 9]);
    assert_eq!(rows("s-{08..09}.csv").unwrap(), [8, 9]);
    assert!(rows("s-{08..10}.csv").unwrap_err().to_string().ends_with("s-10.csv is missing"));
    assert!(rows("*.npz").unwrap_err().is_bad_input());
}

#[test]
fn a_given_class_list_sets_the_order_and_a_stranger_names_its_row() {
    let folder =
        folder(&[("a.csv", "x,label\n1,1\n2,0\n3,2.0\n"), ("labels.txt", "\u{feff}cat\r\ndog\r\nowl\r\n\r\n")]);
    let data = opened(&folder);
    let targets =
        |target| whole(data.train(), Encoding::new(target)).map(|batch| batch.target().unwrap().to_vec::<i64>());
    assert_eq!(targets(classes(&["2", "1", "0"])).unwrap(), [1, 2, 0]);
    assert_eq!(targets(Target::Classes(read_labels(folder.path().join("labels.txt")).unwrap())).unwrap(), [1, 0, 2]);
    for (target, cause) in
        [(classes(&["0", "1"]), "is not one of"), (Target::Indices(2), "out of range"), (Target::MultiHot, "0 or 1")]
    {
        for error in [data.train().check_targets(&target).unwrap_err(), targets(target).unwrap_err()] {
            let message = error.to_string();
            assert!(message.contains("a.csv, row 4: `label`") && message.contains(cause), "{message}");
        }
    }
}

#[test]
fn targets_are_told_apart() {
    let cases = [
        (Tensor::vector(vec![3i64, 7]), TargetKind::Classes),
        (Tensor::vector(vec![0.5f32, 7.0]), TargetKind::Real),
        (Tensor::new([2, 2], vec![0f32, 1.0, 1.0, 1.0]).unwrap(), TargetKind::MultiHot),
        (Tensor::new([2, 2], vec![0i64, -100, 1, 1]).unwrap(), TargetKind::PerPosition),
    ];
    for (target, kind) in cases {
        let folder = tempfile::tempdir().unwrap();
        let tensors = vec![("x".to_owned(), Tensor::vector(vec![true, false])), ("target".to_owned(), target.clone())];
        write_npz(folder.path().join("a.npz"), &tensors).unwrap();
        assert_eq!(read_npz(folder.path().join("a.npz")).unwrap(), tensors);
        let data = opened(&folder);
        assert_eq!(data.description().target.as_ref().unwrap().kind, kind);
        let form = if target.dtype().is_float() { Target::Real } else { Target::Indices(8) };
        assert_eq!(whole(data.train(), Encoding::new(form)).unwrap().tensors(), tensors);
    }
}

#[test]
fn stored_columns_read_unlabelled_inputs_in_the_same_order() {
    let folder = folder(&[("fit.csv", "id,a,b,price\n7,1,2,0.5\n"), ("new.csv", "B,note,A\n4,hello,3\n")]);
    let fitted = open(folder.path().join("fit.csv"), &OpenOptions::new()).unwrap();
    let options = OpenOptions::new().columns(fitted.description().input.columns()).target("price").unlabelled();
    let new = open(folder.path().join("new.csv"), &options).unwrap();
    assert_eq!((features(new.train()), &new.description().target), (vec![3, 4], &None));
}

#[test]
fn unlabelled_images_are_all_taken_and_named() {
    let folder = folder(&[("a.png", png()), ("train/b/c.PNG", png())]);
    let pipeline = ImagePipeline::new(2, 2, Channels::Gray);
    let data = open(&folder, &OpenOptions::new().unlabelled()).unwrap();
    let batch = whole(data.train(), Encoding::default().images(pipeline.clone())).unwrap();
    assert!(batch.origin(0).path().ends_with("a.png") && batch.origin(1).path().ends_with("c.PNG"));
    assert_eq!(pipeline.image(&batch.slice(1..2).get("image").unwrap().to_vec()).unwrap().to_png(), png());
}

#[test]
fn text_goes_through_the_tokenizer() {
    let folder = folder(&[("a.csv", "text,category\n\"Yes, it is\",a\nNo,b\n")]);
    let data = opened(&folder);
    assert_eq!(data.description().input, Input::Text { column: "text".into() });
    let batch = whole(data.train(), Encoding::default().text(Arc::new(Lengths))).unwrap();
    assert_eq!(batch.get("length").unwrap().to_vec::<i64>(), [10, 2]);
}

#[test]
fn an_edited_file_is_named_on_resume_but_a_copy_resumes() {
    let loader = |text| {
        let reader = opened(&folder(&[("a.csv", text)])).train().reader(&Encoding::default()).unwrap();
        Loader::new(reader, LoaderOptions::new(1)).unwrap()
    };
    let state = loader("x,y\n1,a\n").state();
    loader("x,y\n1,a\n").load_state(&state).unwrap();
    assert!(loader("x,y\n2,a\n").load_state(&state).unwrap_err().to_string().contains("file a.csv was 8 bytes"));
}
