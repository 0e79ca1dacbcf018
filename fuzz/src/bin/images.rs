//! An image's file: its header and EXIF rotation, and decoding it whole, for a crop, and as a mask.

#![no_main]

use onnxfit_data::OpenOptions;
use onnxfit_data::dense::{MaskCodes, Picture};
use onnxfit_fuzz::{allow_caught_library_panics, read, with_png_checksums, write};

libfuzzer_sys::fuzz_target!(init: allow_caught_library_panics(), |input: &[u8]| {
    let file = with_png_checksums(input);
    write("images/1.jpg", &file);
    write("labels/1.txt", b"0 0.5 0.5 0.5 0.5");
    read(&write("data.yaml", b"train: images\nnames: [cat]"), &OpenOptions::new());

    drop(Picture::decode(&file, 3));
    // With soft edges, any value counts as the nearest class.
    let mut codes = MaskCodes::default().numbered(3);
    codes.is_soft = true;
    if let Ok(map) = codes.read(&file) {
        assert_eq!(map.classes.len(), map.height * map.width);
    }
});
