//! Data and losses that a program gives in the place of files.

use std::ops::Range;
use std::sync::mpsc::channel;

use onnxfit::data::{self, ChunkReader, Image, NamedTensors, Rng, Samples, image_column, text_column};
use onnxfit::{DType, Data, EvalOptions, Inspection, Loss, Tensor, TrainOptions};
use serde_json::{Value, json};

use crate::support::{Workspace, band, blobs, cnn, mlp};

const ROWS: usize = 90;
const CHUNK_ROWS: usize = 16;

/// Gives what a function makes of the numbers of a batch's rows.
struct Reader<F>(F);

impl<F: Fn(&[usize]) -> NamedTensors + Send + Sync + 'static> ChunkReader for Reader<F> {
    type Chunk = Range<usize>;

    fn chunk_count(&self) -> usize {
        ROWS.div_ceil(CHUNK_ROWS)
    }

    fn read_chunk(&self, index: usize) -> data::Result<Range<usize>> {
        Ok(CHUNK_ROWS * index..ROWS.min(CHUNK_ROWS * (index + 1)))
    }

    fn decode(&self, samples: &Samples<'_, Range<usize>>) -> data::Result<NamedTensors> {
        Ok(self.0(&Vec::from_iter(samples.iter().map(|sample| sample.chunk.start + sample.id.record))))
    }
}

fn reader(decode: impl Fn(&[usize]) -> NamedTensors + Send + Sync + 'static) -> Data {
    Data::reader(Reader(decode))
}

fn options(workspace: &Workspace, run: &str) -> TrainOptions {
    TrainOptions::new().epochs(3).batch_size(16).no_shuffle(true).threads(1).out(workspace.path(run))
}

/// The head's weights after a run, and its scores.
fn trained(workspace: &Workspace, run: &str, data: impl Into<Data>) -> (Vec<f32>, onnxfit::Metrics) {
    let mut outcome = onnxfit::train(workspace.path("model.onnx"), data, options(workspace, run)).unwrap();
    (workspace.weight(&format!("{run}/last.onnx"), "head.weight"), outcome.metrics.remove(0).1)
}

fn answers(workspace: &Workspace, model: &str, data: impl Into<Data>) -> Vec<Value> {
    let rows = onnxfit::predict(workspace.path(model), [data.into()], &EvalOptions::new()).unwrap();
    rows.map(|row| json!(row.unwrap().answer)).collect()
}

#[test]
fn arrays_and_a_reader_do_what_their_file_does() {
    let workspace = Workspace::with_blobs(&mlp(4, 3).finish(&[3]), 3);
    let ((x, target), file) = (blobs(ROWS, 3), workspace.path("data.npz"));
    let values = x.to_vec::<f32>();
    let rows = reader(move |rows| {
        let x = Tensor::from_fn([rows.len(), 4], |at| values[4 * rows[at / 4] + at % 4]);
        vec![("x".into(), x), ("target".into(), Tensor::from_fn([rows.len()], |at| (rows[at] % 3) as i64))]
    });
    let (expected, model) = (trained(&workspace, "file", &file), workspace.path("file/last.onnx"));
    let scores = |data: Data| onnxfit::evaluate(&model, data, &EvalOptions::new()).unwrap();
    for (run, data) in [("arrays", Data::arrays([("x", x), ("target", target)]).unwrap()), ("reader", rows)] {
        assert_eq!(trained(&workspace, run, data.clone()), expected);
        assert_eq!(scores(data.clone()), scores(Data::from(&file)));
        assert_eq!(answers(&workspace, "file/last.onnx", data), answers(&workspace, "file/last.onnx", &file));
    }
}

#[test]
fn arrays_of_different_lengths_are_refused() {
    let error = Data::arrays([("x", blobs(5, 2).0), ("target", blobs(4, 2).1)]).unwrap_err();
    assert!(error.is_bad_input() && error.to_string().contains("`target`"), "{error}");
}

#[test]
fn a_readers_images_and_names_do_what_class_folders_do() {
    let (workspace, mut rng) = (Workspace::new(&cnn(5)), Rng::keyed(&[1]));
    let class = |row: usize| ["ash", "birch"][2 * row / ROWS];
    let image = |row: usize| {
        let (pixels, times) = (band(2 * row / ROWS, &mut rng), 1 + row % 2);
        let larger = (0..64 * times * times).map(|at| pixels[at / (8 * times) / times * 8 + at % (8 * times) / times]);
        Image::new(8 * times, 8 * times, 1, larger.collect()).unwrap()
    };
    let images = Vec::from_iter((0..ROWS).map(image));
    for (row, image) in images.iter().enumerate() {
        workspace.write(&format!("photos/{}/{row:02}.png", class(row)), image.to_png());
    }
    let data = reader(move |rows| {
        let (images, names): (Vec<_>, Vec<_>) = rows.iter().map(|&row| (images[row].clone(), class(row))).unzip();
        vec![image_column("photo", &images), text_column("target", &names)]
    });
    let (photos, options) = (workspace.path("photos"), options(&workspace, "run").lr(0.05));
    onnxfit::train(workspace.path("model.onnx"), data.clone(), options).unwrap();
    let answered = answers(&workspace, "run/last.onnx", data);
    assert_eq!(answered, answers(&workspace, "run/last.onnx", photos));
    assert_eq!([&answered[0]["label"], &answered[ROWS - 1]["label"]], ["ash", "birch"]);
}

#[test]
fn a_readers_texts_are_a_column_of_text() {
    let data = reader(|rows| {
        let texts = Vec::from_iter(rows.iter().map(|&row| "très ".repeat(1 + row)));
        vec![text_column("review", &texts), ("target".into(), Tensor::from_fn([rows.len()], |at| rows[at] as i64 % 2))]
    });
    let Inspection::Data(found) = onnxfit::inspect(data, &EvalOptions::new()).unwrap() else { panic!("no data") };
    assert!(matches!(&found.input, data::Input::Text { column } if column == "review"), "{found}");
    assert_eq!(found.target.unwrap().labels(), ["0", "1"]);
}

#[cfg(feature = "text")]
#[test]
fn texts_are_answered_as_their_file_is() {
    use onnxfit::session::{Builder, Op};

    let (workspace, mut b) = (Workspace::new(&cnn(2)), Builder::with_opset(13));
    let ids = b.input("input_ids", DType::I64, &[-1, -1]);
    let table = b.weight("table", &Tensor::new([3, 2], vec![0f32, 0.0, 1.0, 0.0, 0.0, 2.0]).unwrap());
    let rows = b.op("Gather", &[&table, &ids]);
    let scores = b.op(Op::new("ReduceMax").with("axes", [1]).with("keepdims", 0), &[&rows]);
    b.output(&scores);
    b.save(workspace.path("words.onnx")).unwrap();
    let model = json!({"type": "WordLevel", "vocab": {"[UNK]": 0, "good": 1, "bad": 2}, "unk_token": "[UNK]"});
    workspace.write("tokenizer.json", json!({"model": model, "pre_tokenizer": {"type": "Whitespace"}}).to_string());
    workspace.write("texts.csv", "text\nvery good\nbad\n\"good, not bad\"\n");
    let answered = answers(&workspace, "words.onnx", Data::texts(["very good", "bad", "good, not bad"]));
    assert_eq!(answered, answers(&workspace, "words.onnx", workspace.path("texts.csv")));
    assert_eq!(Vec::from_iter(answered.iter().map(|answer| &answer["label"])), [0, 1, 1]);
}

#[test]
fn a_loss_may_ask_for_the_shapes_of_a_new_head() {
    let (workspace, (sender, seen)) = (Workspace::with_blobs(&mlp(4, 7).finish(&[7]), 3), channel());
    let eager = Loss::new(|b, output, target| b.cross_entropy(output, target)).unwrap();
    let deferred = Loss::with_shapes(move |b, output, target| {
        sender.send([b.type_of(output)?, b.type_of(target)?]).unwrap();
        Ok(b.cross_entropy(output, target))
    });
    let [eager, deferred] = [("eager", eager), ("deferred", deferred)].map(|(run, loss)| {
        let options = options(&workspace, run).loss_graph(loss);
        onnxfit::train(workspace.path("model.onnx"), workspace.path("data.npz"), options).unwrap().metrics
    });
    assert_eq!(eager, deferred);
    assert_eq!(Vec::from_iter(seen.try_iter()), [[(DType::F32, vec![None, Some(3)]), (DType::I64, vec![None])]]);
}
