//! The settings of an image processor from transformers.

use onnxfit_data::{Channels, Filter, ImagePipeline, Resize, Scaled};
use onnxfit_onnx::Model;
use serde_json::{Value, json};

use super::{File, numbers};
use crate::Result;

const OWN_FILE: &str = "preprocessor_config.json";
/// Pillow's numbers for its filters. Lanczos is nearest to bicubic.
const LANCZOS: u64 = 1;
const BILINEAR: u64 = 2;
const BICUBIC: u64 = 3;
/// ConvNeXT's processor stretches images of this size and more.
const CROP_LIMIT: usize = 384;
/// LeViT's processor resizes to 256/224 of the size that it states.
const LEVIT_CROP: f64 = 0.875;
/// These pad an image to their size, each in its own place and colour.
const PADDING_FAMILIES: [&str; 4] = ["donut", "nougat", "owlv2", "sam"];

/// The file's settings, over the defaults of the processor's class.
pub(super) fn find(model: &Model) -> Result<Option<File>> {
    let joint = File::near(model, "processor_config.json")?.filter(|file| file.value["image_processor"].is_object());
    let file = match joint {
        Some(File { path, mut value }) => File { path, value: value["image_processor"].take() },
        None => match File::near(model, OWN_FILE)? {
            Some(file) => file,
            None => return Ok(None),
        },
    };
    let given = file.value.as_object().ok_or_else(|| file.refuse("it must hold an object of settings"))?;
    let mut value = defaults(&family(&file.value));
    // A size that is one number means what the class's own does.
    value["is_square"] = value["size"]["shortest_edge"].is_null().then(|| value["size"].is_object()).into();
    given.iter().filter(|(_, setting)| !setting.is_null()).for_each(|(key, setting)| value[key] = setting.clone());
    Ok(Some(File { value, ..file }))
}

/// The class's name, in lower case and without its ending.
fn family(settings: &Value) -> String {
    let names = ["image_processor_type", "feature_extractor_type"].map(|key| settings[key].as_str());
    let name = names.into_iter().flatten().next().unwrap_or_default();
    ["ImageProcessor", "FeatureExtractor"]
        .iter()
        .find_map(|end| name.split_once(end))
        .map_or(name, |(start, _)| start)
        .to_lowercase()
}

fn defaults(family: &str) -> Value {
    const HALF: [[f64; 3]; 2] = [[0.5; 3], [0.5; 3]];
    const IMAGENET: [[f64; 3]; 2] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];
    const CLIP: [[f64; 3]; 2] = [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]];
    let (square, edge) =
        (|side: u32| json!({"height": side, "width": side}), |side: u32| json!({"shortest_edge": side}));
    let ([mean, std], resample, size, crop, mut own) = match family {
        "vit" | "siglip2" => (HALF, BILINEAR, square(224), None, json!({})),
        "beit" | "siglip" => (HALF, BICUBIC, square(224), None, json!({"crop_size": 224})),
        "deit" => (HALF, BICUBIC, square(256), Some(224), json!({})),
        "dpt" => (HALF, BICUBIC, square(384), None, json!({})),
        "convnext" => (HALF, BICUBIC, edge(384), None, json!({"crop_pct": 0.875})),
        "efficientnet" => (HALF, BICUBIC, square(346), None, json!({"crop_size": 289, "include_top": true})),
        "mobilenetv1" | "mobilenetv2" => (HALF, BILINEAR, edge(256), Some(224), json!({})),
        "mobilevit" => (HALF, BICUBIC, edge(224), Some(256), json!({"do_flip_channel_order": true})),
        "clip" | "chineseclip" | "bit" => (CLIP, BICUBIC, edge(224), Some(224), json!({})),
        "blip" => (CLIP, BICUBIC, square(384), None, json!({})),
        "owlvit" => (CLIP, BICUBIC, square(768), None, json!({})),
        "dinov3vit" => (IMAGENET, BILINEAR, square(224), None, json!({})),
        "levit" => (IMAGENET, BICUBIC, edge(224), Some(224), json!({})),
        "perceiver" => (IMAGENET, BICUBIC, square(224), Some(256), json!({})),
        "poolformer" => (IMAGENET, BICUBIC, edge(224), Some(224), json!({"crop_pct": 0.9})),
        "pvt" => (IMAGENET, BICUBIC, square(224), None, json!({})),
        "segformer" => (IMAGENET, BILINEAR, square(512), None, json!({})),
        "detr" | "conditionaldetr" | "deformabledetr" | "yolos" => (IMAGENET, BILINEAR, edge(800), None, json!({})),
        "rtdetr" => (IMAGENET, BILINEAR, square(640), None, json!({"do_normalize": false})),
        _ => return json!({}),
    };
    (own["image_mean"], own["image_std"], own["resample"], own["size"]) =
        (json!(mean), json!(std), resample.into(), size);
    own["do_center_crop"] = crop.is_some().into();
    crop.into_iter().for_each(|side: u32| own["crop_size"] = side.into());
    own
}

fn is_on(settings: &Value, key: &str) -> bool {
    settings[key].as_bool().unwrap_or(true)
}

/// Says whether the file gives the scale of the values.
pub(super) fn follow(file: &File, pipeline: &mut ImagePipeline, own_size: Option<[usize; 2]>) -> Result<bool> {
    follow_size(file, pipeline, own_size)?;
    if matches!(file.value["resample"].as_u64(), Some(BICUBIC | LANCZOS)) {
        pipeline.filter = Filter::Bicubic;
    }
    follow_values(file, pipeline)
}

fn side(value: &Value) -> Option<usize> {
    value.as_f64().filter(|&side| side >= 1.0).map(|side| side as usize)
}

/// The size under a key. One number gives a square, or with `is_square` off the shorter side.
fn size(file: &File, key: &str, is_square: bool) -> Result<Option<Scaled>> {
    let value = &file.value[key];
    let pair = |height: &Value, width: &Value| Some([side(height)?, side(width)?]);
    let longest = side(&value["longest_edge"]).map(|side| [side; 2]);
    let size = side(value)
        .map(|side| if is_square { Scaled::Exact([side; 2]) } else { Scaled::Shorter(side) })
        .or(pair(&value["height"], &value["width"]).or(pair(&value[0], &value[1])).map(Scaled::Exact))
        .or(side(&value["shortest_edge"]).map(Scaled::Shorter))
        .or(pair(&value["max_height"], &value["max_width"]).or(longest).map(Scaled::Within));
    if size.is_none() && !value.is_null() {
        return Err(file.refuse(format_args!("`{key}` is {value}, which is no size of an image")));
    }
    Ok(size)
}

fn sides(size: Scaled) -> Option<[usize; 2]> {
    match size {
        Scaled::Exact(sides) | Scaled::Within(sides) => Some(sides),
        Scaled::Shorter(side) => Some([side; 2]),
        _ => None,
    }
}

fn follow_size(file: &File, pipeline: &mut ImagePipeline, own_size: Option<[usize; 2]>) -> Result<()> {
    let (settings, family) = (&file.value, family(&file.value));
    let mut crop = size(file, "crop_size", true)?.filter(|_| is_on(settings, "do_center_crop")).and_then(sides);
    let fraction = settings["crop_pct"].as_f64().filter(|&fraction| fraction > 0.0);
    let is_square = family.is_empty().then(|| crop.is_none() && fraction.is_none()).or(settings["is_square"].as_bool());
    let stated = size(file, "size", settings["default_to_square"].as_bool().or(is_square).unwrap_or(false))?;
    let widened = |side: usize, fraction: f64| Scaled::Shorter((side as f64 / fraction + 1e-6) as usize);
    let scaled = match (stated, fraction, crop) {
        _ if !is_on(settings, "do_resize") => Scaled::Own,
        (None, _, None) => return Ok(()),
        (None, _, Some([height, width])) => Scaled::Shorter(height.max(width)),
        // It crops a share of the shorter side first, and then resizes.
        (Some(Scaled::Exact(size)), _, Some([side, _])) if family == "perceiver" => {
            crop = Some(size);
            Scaled::Shorter(side)
        }
        (Some(Scaled::Shorter(side)), ..) if family == "levit" => widened(side, LEVIT_CROP),
        (Some(Scaled::Shorter(side)), Some(_), None) if side >= CROP_LIMIT => Scaled::Exact([side; 2]),
        (Some(Scaled::Shorter(side) | Scaled::Exact([side, _])), Some(fraction), _) => {
            crop.get_or_insert([side; 2]);
            widened(side, fraction)
        }
        (Some(stated), ..) => stated,
    };
    let padded = size(file, "pad_size", true)?.filter(|_| is_on(settings, "do_pad")).and_then(sides);
    let Some(size @ [height, width]) = crop.or(padded).or(sides(scaled)).or(own_size) else { return Ok(()) };
    [pipeline.height, pipeline.width] = size;
    let whole = sides(scaled).unwrap_or(size);
    pipeline.crop_fraction = (height.max(width) as f64 / whole[0].max(whole[1]) as f64).clamp(0.01, 1.0);
    let keeps_proportions = PADDING_FAMILIES.contains(&family.as_str()) && is_on(settings, "do_pad");
    if keeps_proportions {
        tracing::warn!(
            "{}: images are padded on both sides with gray, which is not quite as this processor pads",
            file.name()
        );
    }
    match scaled {
        _ if keeps_proportions => pipeline.resize = Resize::Letterbox,
        _ if crop.is_none() && padded.is_some_and(|padded| padded != whole) => pipeline.resize = Resize::Letterbox,
        Scaled::Exact(_) if whole == size => pipeline.resize = Resize::Stretch,
        Scaled::Within(_) if crop.is_none() => pipeline.resize = Resize::Letterbox,
        Scaled::Shorter(side) if height == width && height <= side => {}
        _ => pipeline.scaled = crop.map(|_| scaled),
    }
    Ok(())
}

fn follow_values(file: &File, pipeline: &mut ImagePipeline) -> Result<bool> {
    let settings = &file.value;
    // Only MobileViT's processor has this key. It does not normalise, though its file may hold a mean.
    let flips = settings["do_flip_channels"].as_bool().or(settings["do_flip_channel_order"].as_bool());
    if flips == Some(true) && pipeline.channels == Channels::Rgb {
        pipeline.channels = Channels::Bgr;
    }
    let normalizes = settings["do_normalize"].as_bool().unwrap_or(flips.is_none());
    let rescales = is_on(settings, "do_rescale");
    if normalizes && rescales && settings["image_mean"].is_null() {
        return Ok(false);
    }
    let listed = |key: &str, is_used: bool, neutral: f64| -> Result<Vec<f64>> {
        Ok(numbers(file, settings, key, pipeline.channels.count())?.filter(|_| is_used).unwrap_or(vec![neutral]))
    };
    // The file's mean and deviation apply after its own rescaling, and ours on a scale of 0 to 1.
    let full_scale = if rescales { settings["rescale_factor"].as_f64().map_or(1.0, |x| x * 255.0) } else { 255.0 };
    // EfficientNet's processor may subtract 1 first, and may divide by the deviation twice.
    let offset = f64::from(rescales && settings["rescale_offset"] == true);
    let divisions = i32::from(normalizes) + i32::from(settings["include_top"] == true);
    let (mean, std) = (listed("image_mean", normalizes, 0.0)?, listed("image_std", divisions > 0, 1.0)?);
    pipeline.mean = mean.into_iter().map(|mean| ((mean + offset) / full_scale) as f32).collect();
    pipeline.std = std.into_iter().map(|std| (std.powi(divisions) / full_scale) as f32).collect();
    Ok(true)
}

/// The crop and the filter of a run of the first edition. Its settings hold the rest of its pipeline.
pub(super) fn follow_first_edition(model: &Model, pipeline: &mut ImagePipeline) -> Result<()> {
    let Some(File { value, .. }) = File::near(model, OWN_FILE)? else { return Ok(()) };
    let side = |value: &Value| value["height"].as_f64().or(value.as_f64()).or(value["shortest_edge"].as_f64());
    let crop = side(&value["crop_size"]).filter(|_| is_on(&value, "do_center_crop"));
    let fraction = value["crop_pct"].as_f64().or((family(&value) == "levit").then_some(LEVIT_CROP));
    pipeline.crop_fraction = match (side(&value["size"]), crop, fraction) {
        (Some(side), Some(crop), _) => (fraction.unwrap_or(1.0) * crop / side).min(1.0),
        (Some(side), None, Some(fraction)) if side < CROP_LIMIT as f64 => fraction,
        _ => 1.0,
    };
    if value["resample"].as_u64() == Some(BICUBIC) {
        pipeline.filter = Filter::Bicubic;
    }
    Ok(())
}
