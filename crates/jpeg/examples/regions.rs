//! Decodes regions of files, for the tests that compare them with libjpeg-turbo's.
//!
//! Each line of the input is `REDUCTION TOP BOTTOM LEFT RIGHT FILE`. For each, the output has a byte that says whether
//! the file was taken, and then the pixels if it was.

use std::error::Error;
use std::io::{Write, stdin, stdout};

use onnxfit_jpeg::{Decoder, Jpeg, Region};

fn main() -> Result<(), Box<dyn Error>> {
    let mut decoder = Decoder::default();
    for line in stdin().lines() {
        let line = line?;
        let [reduction, top, bottom, left, right, path] = Vec::from_iter(line.splitn(6, ' '))[..] else {
            return Err("a line needs five numbers and a file".into());
        };
        let (rows, columns) = (top.parse()?..bottom.parse()?, left.parse()?..right.parse()?);
        let (region, file) = (Region { reduction: reduction.parse()?, rows, columns }, std::fs::read(path)?);
        let within = |jpeg: &Jpeg<'_>| {
            let [height, width] = [jpeg.height(), jpeg.width()].map(|side| side.div_ceil(region.reduction));
            region.rows.end <= height && region.columns.end <= width
        };
        let (jpeg, mut answer) = (Jpeg::open(&file).filter(within), vec![1]);
        let done = jpeg.and_then(|jpeg| decoder.decode(&jpeg, &region, &mut |_, row| answer.extend_from_slice(row)));
        stdout().write_all(if done.is_some() { &answer } else { &[0] })?;
    }
    Ok(())
}
