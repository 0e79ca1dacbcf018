//! The network for pairs of images: residual blocks that learn what to add to the input, as EDSR's do.

use onnxfit_data::dense::TargetImages;
use onnxfit_error::Result;
use onnxfit_onnx::Dim;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_tensor::{DType, Tensor};

use crate::layers::{Layers, Window, batch_of};
use crate::{Built, Recipe, Wishes};

const WIDTH: usize = 32;
/// The dilation of each block's first convolution.
const DILATIONS: [usize; 4] = [1, 2, 2, 1];

pub(crate) fn build(images: &TargetImages, wishes: Wishes) -> Result<Built> {
    let ([inputs, outputs], scale) = (wishes.channels.map_or(images.channels, |given| [given; 2]), images.scale);
    let sample = |channels: usize, sides: [&str; 2]| {
        [Dim::Fixed(channels), Dim::Named(sides[0].into()), Dim::Named(sides[1].into())]
    };
    let mut layers = Layers::new(wishes.seed, &[batch_of("image", sample(inputs, ["height", "width"]))]);
    let window = Window::new(2, 3, 1);
    let middle = layers.store("input.mean", &Tensor::scalar(0.5_f32));
    let centred = layers.apply("input", "Sub", &["image", &middle]);
    let mut x = layers.conv("head", &centred, [inputs, WIDTH], window, true);
    for (block, dilation) in DILATIONS.into_iter().enumerate() {
        let name = format!("body.{block}");
        let inner = layers.conv(&format!("{name}.0"), &x, [WIDTH; 2], Window { dilation, ..window }, true);
        let inner = layers.apply(&name, "Relu", &[&inner]);
        let change = layers.conv(&format!("{name}.1"), &inner, [WIDTH; 2], window, true);
        x = layers.apply(&name, "Add", &[&x, &change]);
    }
    // With a last layer of zeros, it starts by giving its input back.
    let channels = outputs * scale * scale;
    let weight = layers.store("tail.weight", &Tensor::zeros(DType::F32, [channels, WIDTH, 3, 3]));
    let bias = layers.store("tail.bias", &Tensor::zeros(DType::F32, [channels]));
    let (mut change, mut base) = (layers.add("tail", window.node("Conv", &[&x, &weight, &bias])), "image".to_owned());
    if inputs > outputs {
        base = layers.add("skip", NodeProto::new("ReduceMean", &[&base], &[]).with("axes", vec![1_i64]));
    }
    if scale > 1 {
        let shuffle = NodeProto::new("DepthToSpace", &[&change], &[]).with("blocksize", scale as i64);
        change = layers.add("tail", shuffle.with("mode", "CRD"));
        let scales = layers.store("skip.scales", &Tensor::vector(vec![1.0, 1.0, scale as f32, scale as f32]));
        base = layers.add("skip", NodeProto::new("Resize", &[&base, "", &scales], &[]).with("mode", "cubic"));
    }
    let sum = layers.apply("output", "Add", &[&base, &change]);
    let sides = if scale == 1 { ["height", "width"] } else { ["output_height", "output_width"] };
    let model = layers.finish_as(&sum, "output", sample(outputs, sides))?;
    Ok(Built { name: "a residual CNN from image to image", model, recipe: Recipe::default() })
}
