//! Times each tile on the layers of common models, beside the one that the table in `src/tiles.rs` chooses.
//!
//!     cargo run --release -p onnxfit-gpu --example sweep -- [GPU] [BATCH] [PART OF A LAYER'S NAME]
//!
//! Each row gives a pass's GFLOP/s, by the GPU's own clock. Where a tile beats the table's on many rows, move it up.

use std::error::Error;

use onnxfit_gpu::{GpuDevice, GpuOptions, Tile};
use onnxfit_graph::{Window, gradients};
use onnxfit_runtime::{Program, Session, SessionOptions};
use onnxfit_tensor::Tensor;

/// A name, the input and output channels, the image's side, the window's, and the stride. A window of 1 is a dense layer.
const LAYERS: [(&str, [usize; 5]); 9] = [
    ("stem", [3, 64, 224, 7, 2]),
    ("3x3, 64", [64, 64, 56, 3, 1]),
    ("3x3, 128, strided", [64, 128, 56, 3, 2]),
    ("3x3, 256", [256, 256, 14, 3, 1]),
    ("3x3, 512", [512, 512, 7, 3, 1]),
    ("1x1, thin", [96, 24, 56, 1, 1]),
    ("1x1, wide", [256, 1024, 14, 1, 1]),
    ("dense, 384 to 1536", [384, 1536, 11, 1, 1]),
    ("dense, 3072 to 768", [3072, 768, 14, 1, 1]),
];
const PASSES: [&str; 3] = ["convolution", "convolution input gradient", "weight gradient"];
const RUNS: usize = 6;

/// The GFLOP/s of each pass.
fn rates(gpu: usize, tile: Option<Tile>, batch: usize, sizes: [usize; 5]) -> Result<[f64; 3], Box<dyn Error>> {
    let [inputs, outputs, side, kernel, stride] = sizes;
    let options = GpuOptions { tile, is_profiled: true, ..GpuOptions::default() };
    let mut session = Session::new(SessionOptions::new(GpuDevice::new(gpu, Default::default(), options)?));
    let ramp = |shape: [usize; 4]| Tensor::from_fn(shape, |at| (at % 13) as f32 / 13.0 - 0.5);
    let leaves = [("x", ramp([batch, inputs, side, side])), ("weight", ramp([outputs, inputs, kernel, kernel]))];
    leaves.iter().try_for_each(|(name, tensor)| session.parameters_mut().insert(name, tensor))?;
    let program = Program::new(move |b, _| {
        let [x, weight] = [0, 1].map(|at| b.parameter(leaves[at].0, leaves[at].1.ty()));
        let (x, weight) = (x?, weight?);
        let y = b.conv(x, weight, Window::new([kernel; 2]).with_padding(kernel / 2).with_stride(stride).into())?;
        for (name, gradient) in ["dx", "dw"].into_iter().zip(gradients(b, b.sum_all(b.square(y)?)?, &[x, weight])?) {
            gradient.into_iter().try_for_each(|gradient| b.output(name, b.sum_all(gradient)?))?;
        }
        Ok(())
    });
    (0..RUNS).try_for_each(|_| session.run(&program, &[]).map(drop))?;
    let steps = session.profile().0;
    let rate =
        |pass| steps.iter().find(|step| step.kind == pass).map_or(0.0, |step| step.flops / step.time.as_secs_f64());
    Ok(PASSES.map(|pass| rate(pass) / 1e9))
}

fn main() -> Result<(), Box<dyn Error>> {
    let number = |at: usize, default: usize| std::env::args().nth(at).map_or(Ok(default), |text| text.parse());
    let (gpu, batch) = (number(1, 0)?, number(2, 32)?);
    println!("{}\n", GpuDevice::new(gpu, Default::default(), GpuOptions::default())?.info());
    let tiles = Vec::from_iter([None].into_iter().chain(Tile::candidates().map(Some)));
    let name = |tile: &Option<Tile>| tile.map_or("Table".to_owned(), |tile| tile.to_string());
    println!("| Layer | Pass | {} |", Vec::from_iter(tiles.iter().map(name)).join(" | "));
    println!("{}|", "|---".repeat(2 + tiles.len()));
    let wanted = std::env::args().nth(3).unwrap_or_default();
    for (layer, sizes) in LAYERS.into_iter().filter(|(layer, _)| layer.contains(&wanted)) {
        let all = tiles.iter().map(|&tile| rates(gpu, tile, batch, sizes)).collect::<Result<Vec<_>, _>>()?;
        for (at, pass) in ["forward", "input", "weight"].into_iter().enumerate() {
            let cells = Vec::from_iter(all.iter().map(|rates| format!("{:.1}", rates[at])));
            println!("| {layer} | {pass} | {} |", cells.join(" | "));
        }
    }
    Ok(())
}
