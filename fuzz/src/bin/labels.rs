//! The annotations of two images: VOC's XML and list, YOLO's `data.yaml` and labels, or a COCO file.

#![no_main]

use onnxfit_data::{Image, OpenOptions};
use onnxfit_fuzz::{folder, may_leave_the_folder, parts, read, write};

fn write_images() {
    let image = Image::new(12, 16, 1, vec![0; 12 * 16]).unwrap().to_png();
    for form in ["voc", "yolo", "coco"] {
        write(&format!("{form}/images/1.png"), &image);
        write(&format!("{form}/images/2.png"), &image);
    }
}

libfuzzer_sys::fuzz_target!(init: write_images(), |input: &[u8]| {
    if may_leave_the_folder(input) {
        return;
    }
    let (form, names): (_, &[&str]) = match input.first() {
        None | Some(b'/' | b'\\') => return,
        Some(b'<') => ("voc", &["Annotations/1.xml", "ImageSets/Main/train.txt"]),
        Some(b'{') => ("coco", &["train.json"]),
        Some(_) => ("yolo", &["data.yaml", "labels/1.txt", "train.txt"]),
    };
    for (name, contents) in names.iter().zip(parts::<3>(input)) {
        write(&format!("{form}/{name}"), contents);
    }
    read(&folder().join(form), &OpenOptions::new());
});
