//! A short text: a URL, a reference to the hub, a list of labels, or a part of the metadata of a saved model.

#![no_main]

use std::sync::{Arc, LazyLock};

use onnxfit_data::dense::{ClassMap, MaskCodes};
use onnxfit_data::{Consumer, Dataset, Features, Image, ImagePipeline, Location, OpenOptions, Rng, redact};
use onnxfit_fuzz::{accepted, encoding, read_batches, write};
use onnxfit_hub::Reference;

/// Larger inputs are rightly slow.
const MAX_SIDE: usize = 64;

static TABLE: LazyLock<Dataset> = LazyLock::new(|| {
    let rows = "size,kind,day,label\n1.5,a,2024-01-31,cat\n,b,2024-02-13 10:00,dog\n3,,,cat\n";
    onnxfit_data::open(write("table.csv", rows.as_bytes()), &OpenOptions::new().consumer(Consumer::Row, None)).unwrap()
});

fn use_pipeline(pipeline: &ImagePipeline) {
    for (height, width, channels) in [(7, 20, 3), (33, 1, 1)] {
        let image = Image::new(height, width, channels, vec![9; height * width * channels]).unwrap();
        accepted(pipeline.apply(&image, Rng::keyed(&[height as u64])));
    }
}

fn use_features(features: Features) {
    accepted(features.extended(TABLE.train()));
    let own = encoding(&TABLE, ImagePipeline::new(1, 1, Default::default())).unwrap();
    accepted(read_batches(TABLE.train(), &own.features(Some(Arc::new(features)))));
}

fn use_codes(codes: &MaskCodes) {
    let count = codes.classes.len();
    drop((codes.to_string(), codes.colours(), codes.for_count(2), codes.for_names(3)));
    codes.includes(&MaskCodes::default().numbered(3));
    if (1..=MaskCodes::MAX_CLASSES).contains(&count) {
        let map = ClassMap { height: 1, width: count, classes: (0..count as u16).collect() };
        drop(codes.read(&codes.to_png(&map)));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    drop((redact(text), Location::from(text).to_string()));
    if let Ok(Some(reference)) = Reference::parse(text.as_ref()) {
        assert_eq!(Reference::parse(reference.to_string().as_ref()).unwrap(), Some(reference));
    }
    accepted(onnxfit_data::read_labels(write("labels.txt", text.as_bytes())));

    let is_small = |own: &ImagePipeline| own.height.max(own.width) <= MAX_SIDE || own.check().is_err();
    serde_json::from_str(text).iter().filter(|own| is_small(own)).for_each(use_pipeline);
    serde_json::from_str(text).into_iter().for_each(use_features);
    serde_json::from_str(text).iter().for_each(use_codes);
});
