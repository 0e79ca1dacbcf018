//! A field of one's own can follow what an earlier one did to the sample.

use std::fs;

use onnxfit_data::fields::{Collator, Field, SampleContext};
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
