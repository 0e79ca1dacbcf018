//! The `pretrained_cfg` in the `config.json` of a model from timm.

use onnxfit_data::{Filter, ImagePipeline, Resize, Scaled};
use onnxfit_onnx::Model;

use super::{File, numbers};
use crate::Result;

/// What timm crops to where a file does not say.
const USUAL_CROP: f64 = 0.875;

/// Older files hold the settings at the top.
pub(super) fn find(model: &Model) -> Result<Option<File>> {
    let nested = |File { path, mut value }| {
        let is_nested = value["pretrained_cfg"].is_object();
        let is_timm = is_nested || value["architecture"].is_string();
        is_timm.then(|| File { path, value: if is_nested { value["pretrained_cfg"].take() } else { value } })
    };
    Ok(File::config(model, "input_size")?.or(File::config(model, "pretrained_cfg")?).and_then(nested))
}

/// Says whether the file gives the scale of the values.
pub(super) fn follow(file: &File, pipeline: &mut ImagePipeline, own_size: Option<[usize; 2]>) -> Result<bool> {
    let settings = &file.value;
    let size_of = |key: &str| {
        serde_json::from_value(settings[key].clone()).ok().map(|[_, height, width]: [usize; 3]| [height, width])
    };
    // A model may have been exported at the larger size that it is tested at.
    let (size, test_size) = (size_of("input_size"), size_of("test_input_size"));
    let is_test_size = test_size.is_some() && test_size == own_size && test_size != size;
    let size = if is_test_size { test_size } else { size }.unwrap_or([pipeline.height, pipeline.width]);
    let fraction = settings["test_crop_pct"]
        .as_f64()
        .filter(|_| is_test_size)
        .or(settings["crop_pct"].as_f64())
        .unwrap_or(USUAL_CROP);
    if !(0.01..=4.0).contains(&fraction) {
        return Err(file.refuse(format_args!("`crop_pct` must be 0.01 to 4, not {fraction}")));
    }
    // timm rounds down here.
    let scaled = size.map(|side| (side as f64 / fraction) as usize);
    ([pipeline.height, pipeline.width], pipeline.crop_fraction) =
        (size, (size[0] as f64 / scaled[0].max(1) as f64).min(1.0));
    match settings["crop_mode"].as_str() {
        Some("squash") => {
            (pipeline.resize, pipeline.scaled) = (Resize::Stretch, (scaled != size).then_some(Scaled::Exact(scaled)))
        }
        Some("border") => pipeline.resize = Resize::Letterbox,
        _ => pipeline.scaled = (fraction > 1.0).then_some(Scaled::Shorter(scaled[0].min(scaled[1]))),
    }
    if matches!(settings["interpolation"].as_str(), Some("bicubic" | "lanczos")) {
        pipeline.filter = Filter::Bicubic;
    }
    let [mean, std] = ["mean", "std"].map(|key| numbers(file, settings, key, pipeline.channels.count()));
    let Some(statistics) = mean?.zip(std?) else { return Ok(false) };
    [pipeline.mean, pipeline.std] =
        <[_; 2]>::from(statistics).map(|values| values.into_iter().map(|x| x as f32).collect());
    Ok(true)
}
