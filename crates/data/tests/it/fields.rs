//! A field of one's own can follow what an earlier one did to the sample.

use std::fs;
use std::sync::Arc;

use onnxfit_data::fields::{Collator, Field, SampleContext, TextEncoder, Tokens};
use onnxfit_data::{
    Augment, Batch, Channels, Encoding, IMAGE, Image, ImagePipeline, Loader, LoaderOptions, NamedTensors, OpenOptions,
    Result, Rows, Samples, Tensor, open,
};

/// One number for each sample.
#[derive(Clone)]
struct Measure(fn(&mut SampleContext) -> Result<f64>, Vec<f64>);

impl Field for Measure {
    fn start<'a>(&'a self, _: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>> {
        Ok(Box::new(self.clone()))
    }

    fn follows_tokens(&self) -> bool {
        true
    }
}

impl Collator for Measure {
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()> {
        self.1.push(self.0(sample)?);
        Ok(())
    }

    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()> {
        tensors.push(("target/measure".into(), Tensor::vector(self.1)));
        Ok(())
    }
}

fn first_batch(path: &std::path::Path, encoding: &Encoding) -> Result<Batch> {
    let reader = open(path, &OpenOptions::new())?.train().reader(encoding)?;
    Ok(Loader::new(reader, LoaderOptions::new(16).shuffle(false))?.next_batch()?.unwrap())
}

#[test]
fn a_point_follows_the_random_crop_and_mirror() {
    let folder = tempfile::tempdir().unwrap();
    let line = Image::new(64, 64, 1, (0..64 * 64).map(|at| if at % 64 == 28 { 255 } else { 0 }).collect()).unwrap();
    for number in 0..16 {
        let class = folder.path().join(["a", "b"][number % 2]);
        fs::create_dir_all(&class).unwrap();
        fs::write(class.join(format!("{number}.png")), line.to_png()).unwrap();
    }
    let pipeline = ImagePipeline::new(64, 64, Channels::Gray);
    let column = Measure(|sample| Ok(sample.crop.unwrap().placement.to_input([28.5, 0.0, 28.5, 0.0])[0]), Vec::new());
    let encoding = Encoding::default().images(pipeline.clone().augment(Augment::standard(&pipeline))).field(column);
    let batch = first_batch(folder.path(), &encoding).unwrap();

    let columns = batch.get("target/measure").unwrap().to_vec::<f64>();
    assert!(columns.iter().any(|column| (column - 28.5).abs() > 3.0));
    for (image, column) in batch.get(IMAGE).unwrap().to_vec::<f32>().chunks(64 * 64).zip(columns) {
        let row = &image[32 * 64..][..64];
        let brightest = (0..64).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap();
        assert!((brightest as f64 + 0.5 - column).abs() <= 1.0, "{brightest} {column}");
    }
}

#[test]
fn a_span_follows_the_tokens() {
    struct Words;

    impl TextEncoder for Words {
        fn encode(&self, text: &str, with_offsets: bool) -> Result<Tokens> {
            let start = |word: &str| word.as_ptr().addr() - text.as_ptr().addr();
            let offsets = text.split(' ').filter(|_| with_offsets).map(|word| start(word)..start(word) + word.len());
            Ok(Tokens { offsets: offsets.collect(), ..Tokens::default() })
        }

        fn collate(&self, _: &[Tokens]) -> NamedTensors {
            Vec::new()
        }
    }

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("spans.csv");
    let token = |sample: &mut SampleContext| {
        let byte: usize = sample.target_texts()?[0].parse().unwrap();
        let found = sample.token_offsets.iter().position(|token| token.contains(&byte));
        Ok(found.ok_or_else(|| sample.target_error("it lies outside the text"))? as f64)
    };
    let encoding = Encoding::default().text(Arc::new(Words)).field(Measure(token, Vec::new()));
    fs::write(&path, "text,target\nshe lives in Lyon,13\nOslo is cold today,0\n").unwrap();
    assert_eq!(first_batch(&path, &encoding).unwrap().get("target/measure").unwrap().to_vec::<f64>(), [3.0, 0.0]);
    fs::write(&path, "text,target\nshe lives in Lyon,13\nOslo is cold today,99\n").unwrap();
    let refusal = first_batch(&path, &encoding).unwrap_err().to_string();
    assert!(refusal.contains("spans.csv") && refusal.ends_with("`target`: it lies outside the text"), "{refusal}");
}
