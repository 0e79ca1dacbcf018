//! Deciding how images become a model's input.

use onnxfit_data::{Augment, Channels, ImagePipeline, Input, Layout, Normalize, Resize, Scaled};
use onnxfit_onnx::{Dim, Model};
use onnxfit_tensor::DType;

use super::input_scaling::InputScaling;
use super::{facts, ultralytics};
use crate::measure::Levels;
use crate::{ImageSize, Job, Network, Request, Result, registry, word_of};

/// What most pretrained models with a free size were trained at.
const USUAL_SIDE: usize = 224;

/// What a model's input says about its images.
#[derive(Default)]
struct Declared {
    layout: Option<Layout>,
    channels: Option<usize>,
    height: Option<usize>,
    width: Option<usize>,
}

impl Declared {
    fn of(model: &Model, first: Option<[usize; 3]>) -> Self {
        let mut dims = model.inputs().swap_remove(0).shape.unwrap_or_default();
        // torchvision's detectors take one image, with no axis for the batch.
        if dims.len() == 3 && registry::family(model).is_some_and(|family| family.takes_one_image) {
            dims.insert(0, Dim::Unknown);
        }
        Self::new(&dims, first)
    }

    /// `first` is the height, width and channels of the data's first image.
    fn new(dims: &[Dim], first: Option<[usize; 3]>) -> Self {
        let is_colours = |size: &Option<usize>| matches!(size, Some(1 | 3));
        match Vec::from_iter(dims.iter().skip(1).map(Dim::fixed))[..] {
            [channels, height, width] if is_colours(&channels) => {
                Self { layout: Some(Layout::Nchw), channels, height, width }
            }
            [height, width, channels] if is_colours(&channels) => {
                Self { layout: Some(Layout::Nhwc), channels, height, width }
            }
            [_, height, width] => Self { height, width, ..Self::default() },
            [height, width] => Self { layout: None, channels: Some(1), height, width },
            // A flat input takes the images at their own size, or the data does not fit.
            [count] => first.map_or(Self::default(), |[height, width, own]| {
                let channels = count.map(|count| count / (height * width)).filter(|&n| n == 1 || n == 3).unwrap_or(own);
                Self { layout: None, channels: Some(channels), height: Some(height), width: Some(width) }
            }),
            _ => Self::default(),
        }
    }
}

/// The options decide, then what the model stores, then what came with it, then its graph, and last a guess.
pub(crate) fn pipeline(
    network: &Network,
    stored: Option<&ImagePipeline>,
    request: &Request,
    first: Option<[usize; 3]>,
    is_trained: bool,
) -> Result<ImagePipeline> {
    let (mut pipeline, source) = stored.map_or_else(|| from_model(network, request, first, is_trained), as_stored)?;
    let mut sized = pipeline.clone();
    request.image_size.into_iter().for_each(|size| set_size(&mut sized, [size.height, size.width]));
    let is_stated = stored.is_some()
        || pipeline.crop_fraction < 1.0
        || pipeline.scaled.is_some()
        || ultralytics::is_export(network.model());
    if request.resize.is_none() && request.measured.shapes.need_stretching(&sized, is_stated) {
        (pipeline.resize, pipeline.scaled) = (Resize::Stretch, None);
    }
    overruled(pipeline, source, request.image_size, request)
}

/// The height and the width that the model's input declares, if it fixes both.
pub(crate) fn declared_size(model: &Model) -> Option<(usize, usize)> {
    let declared = Declared::of(model, None);
    declared.height.zip(declared.width)
}

pub(crate) fn as_stored(stored: &ImagePipeline) -> Result<(ImagePipeline, String)> {
    Ok((stored.clone().augment(Augment::default()), "stored in the model".to_owned()))
}

/// Applies the options, and logs the result. `source` is where the mean and the standard deviation came from.
pub(crate) fn overruled(
    mut pipeline: ImagePipeline,
    mut source: String,
    size: Option<ImageSize>,
    request: &Request,
) -> Result<ImagePipeline> {
    size.into_iter().for_each(|size| set_size(&mut pipeline, [size.height, size.width]));
    if let Some(resize) = request.resize.filter(|&resize| resize != pipeline.resize) {
        (pipeline.resize, pipeline.scaled) = (resize, None);
    }
    pipeline.channels = request.channels.unwrap_or(pipeline.channels);
    pipeline.layout = request.layout.unwrap_or(pipeline.layout);
    let named = request.normalize.filter(|&normalize| normalize != Normalize::Auto);
    pipeline = named.into_iter().fold(pipeline, ImagePipeline::normalize);
    for (values, given) in [(&mut pipeline.mean, &request.mean), (&mut pipeline.std, &request.std)] {
        given.iter().for_each(|given| *values = given.iter().map(|&value| value as f32).collect());
    }
    let has_numbers = request.mean.is_some() || request.std.is_some();
    if named.is_some() || has_numbers {
        source = "as given".into();
    }
    if has_numbers {
        // They are for the files as they are. A resumed run gives its own so.
        pipeline.levels = request.measured.levels.and_then(Levels::recorded);
    } else if let Some(levels) = request.measured.levels {
        pipeline = levels.apply(pipeline);
        source = format!("{source}; for the images' levels of {} to {}", levels.black, levels.white);
    }
    pipeline.check()?;
    tracing::info!("images: {} ({source})", described(&pipeline));
    Ok(pipeline)
}

/// A processor's exact sizes hold for its own input alone.
fn set_size(pipeline: &mut ImagePipeline, size: [usize; 2]) {
    if size != [pipeline.height, pipeline.width] {
        ([pipeline.height, pipeline.width], pipeline.scaled) = (size, None);
    }
}

/// What a program must do to an image to give the model its input.
pub fn described(pipeline: &ImagePipeline) -> String {
    let ImagePipeline { height, width, mean, std, crop_fraction, .. } = pipeline;
    let [channels, layout, resize] = [word_of(pipeline.channels), word_of(pipeline.layout), word_of(pipeline.resize)];
    let fitting = match pipeline.scaled {
        Some(Scaled::Shorter(side)) => format!("crop at a shorter side of {side}"),
        Some(Scaled::Exact([height, width])) => format!("crop after a stretch to {height}x{width}"),
        Some(Scaled::Within([height, width])) => format!("crop after a fit within {height}x{width}"),
        Some(_) => "crop with no resizing".to_owned(),
        None if pipeline.resize == Resize::Crop && *crop_fraction < 1.0 => {
            format!("crop of the central {:.1}%", 100.0 * crop_fraction)
        }
        None => resize,
    };
    format!("{height}x{width} by {fitting}, {channels}, {layout}, mean {mean:?}, std {std:?}")
}

/// The conventional way to scale the job's images, if nothing states one.
pub(crate) fn guessed_normalisation(job: &Job) -> Result<Option<Normalize>> {
    let Job { opened, request, .. } = job;
    let Input::Images { size, .. } = job.description().input else { return Ok(None) };
    let is_given = request.normalize.is_some_and(|normalize| normalize != Normalize::Auto)
        || request.mean.is_some()
        || request.std.is_some();
    let is_stored = opened.stored.as_ref().is_some_and(|stored| stored.image.is_some());
    let is_finished = opened.family.as_ref().is_some_and(|family| family.takes_one_image);
    if is_given || is_stored || is_finished || ultralytics::is_export(opened.network.model()) {
        return Ok(None);
    }
    let stated = stated(&opened.network, request, size, job.is_trained)?;
    Ok(stated.values.is_none().then_some(stated.guess))
}

/// Also says where the mean and the standard deviation come from.
pub(crate) fn from_model(
    network: &Network,
    request: &Request,
    first: Option<[usize; 3]>,
    is_trained: bool,
) -> Result<(ImagePipeline, String)> {
    let Stated { mut pipeline, values, size, guess } = stated(network, request, first, is_trained)?;
    let size = size.filter(|file| request.image_size.is_none() && values != Some(format!("from {file}")));
    let source = match (values, request.measured.normalisation) {
        (Some(source), _) => source,
        (None, Some(measured)) => {
            pipeline = measured.apply(pipeline);
            format!("{}, which no other usual way beats on a sample; --normalize changes it", measured.name())
        }
        (None, None) => format!("a guess of `{}`; --normalize changes it", word_of(guess)),
    };
    Ok((pipeline, size.map_or(source.clone(), |file| format!("the size from {file}, and the values {source}"))))
}

/// What a model and the files beside it say about its images.
struct Stated {
    pipeline: ImagePipeline,
    /// Where the mean and the standard deviation are from, unless they are those of the `guess`.
    values: Option<String>,
    size: Option<String>,
    guess: Normalize,
}

fn stated(network: &Network, request: &Request, first: Option<[usize; 3]>, is_trained: bool) -> Result<Stated> {
    let model = network.model();
    let input = &model.inputs()[0];
    let declared = Declared::of(model, first);
    let is_gray = declared.channels == Some(1);
    let channels = request.channels.unwrap_or(if is_gray { Channels::Gray } else { Channels::Rgb });
    let [height, width] = match first {
        Some([height, width, _]) if (is_gray || !is_trained) && height.max(width) <= USUAL_SIDE => [height, width],
        _ => [USUAL_SIDE; 2],
    };
    let unit_since = registry::family(model).and_then(|family| family.unit_range_since);
    let takes_unit = ultralytics::is_export(model) || unit_since.is_some_and(|since| since <= request.edition);
    let guess = match channels {
        _ if input.dtype == Some(DType::U8) => Normalize::None,
        Channels::Gray => Normalize::Unit,
        _ if takes_unit => Normalize::Unit,
        _ => Normalize::Imagenet,
    };
    let mut pipeline = ImagePipeline::new(height, width, channels).normalize(guess);
    let own_size =
        declared.height.zip(declared.width).map(<[_; 2]>::from).or(first.map(|[height, width, _]| [height, width]));
    let sources = facts::follow_images(model, &mut pipeline, own_size, request.edition)?;
    let size = [declared.height.unwrap_or(pipeline.height), declared.width.unwrap_or(pipeline.width)];
    set_size(&mut pipeline, size);
    pipeline.layout = declared.layout.unwrap_or_default();

    let mut source = sources.values.as_ref().map(|file| format!("from {file}"));
    let is_given = request.normalize.is_some_and(|normalize| normalize != Normalize::Auto)
        || (request.mean.is_some() && request.std.is_some());
    if input.dtype == Some(DType::U8) {
        (pipeline, source) = (pipeline.normalize(Normalize::None), Some("from the input's type".into()));
    } else if !is_given
        && pipeline.check().is_ok()
        && let Some(scaling) = InputScaling::of(network, &pipeline, request.session.clone())?
    {
        source = leave_to_graph(&scaling, &mut pipeline, source);
    }
    Ok(Stated { pipeline, values: source, size: sources.size, guess })
}

/// Takes out of a pipeline what the graph does itself. `stated` is where its mean and deviation are from, unless they
/// are a guess. Gives where they are from now.
fn leave_to_graph(scaling: &InputScaling, pipeline: &mut ImagePipeline, stated: Option<String>) -> Option<String> {
    let Some(expected) = scaling.expects() else { return stated };
    let takes_bytes = expected == Normalize::None;
    match stated {
        Some(stated) if takes_bytes && pipeline.std.iter().all(|&std| std < 0.02) => Some(stated),
        Some(stated) if takes_bytes && !scaling.is_centring() => {
            pipeline.std.iter_mut().for_each(|std| *std *= scaling.gain() as f32);
            Some(format!("{stated}, less the scaling that the graph does"))
        }
        _ => {
            if scaling.expects_bgr() {
                pipeline.channels = Channels::Bgr;
            }
            *pipeline = pipeline.clone().normalize(expected);
            Some("from the graph, which scales them itself".into())
        }
    }
}
