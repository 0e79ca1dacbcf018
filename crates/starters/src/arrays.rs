//! Telling vectors, sequences and images apart, and measuring their scale, on a sample of the data.

use onnxfit_data::{Column, ColumnKind, Encoding, Loader, LoaderOptions, OnBadSample, Part, Target};
use onnxfit_tensor::{DType, Tensor};

use crate::outputs::without_ones;

const BATCH_SIZE: usize = 16;
/// The sample ends at whichever of these it reaches first.
const MEASURED_SAMPLES: usize = 4096;
const MEASURED_VALUES: usize = 1 << 21;
/// A shorter row is a list of features, however smooth.
const SHORTEST_SIGNAL: usize = 64;
const SMALLEST_IMAGE: usize = 8;
/// Neighbours along an axis of time or space correlate more than this.
const CONTINUOUS: f64 = 0.3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Its elements are in no order.
    Vector,
    /// Channels at each step of a sequence, or at each pixel of an image.
    Grid { channels_last: bool },
}

/// One input of a network.
pub(crate) struct Array {
    pub name: String,
    /// A sample's shape in the data.
    pub given: Vec<usize>,
    /// As `given`, with an axis for a grid's channels, and no other of size 1.
    pub shape: Vec<usize>,
    pub form: Form,
    /// The mean and the standard deviation of each channel, shaped to go with `given`.
    pub moments: Option<[Tensor; 2]>,
}

impl Array {
    /// One whose values the loader or the first layer scales.
    pub fn as_it_is(name: &str, shape: Vec<usize>, form: Form) -> Self {
        Self { name: name.into(), given: shape.clone(), shape, form, moments: None }
    }

    /// A grid's channels, and its size along the other axes.
    pub fn grid(&self) -> Option<(usize, &[usize])> {
        let Form::Grid { channels_last } = self.form else { return None };
        let (channels, positions) = if channels_last { self.shape.split_last() } else { self.shape.split_first() }?;
        Some((*channels, positions))
    }
}

pub(crate) fn measure(part: &Part, columns: &[Column]) -> Result<Vec<Array>, String> {
    let samples = sample(part, columns);
    let array = |(column, values): (&Column, Vec<f32>)| {
        let ColumnKind::Array { dtype, shape: given } = &column.kind else {
            return Err(format!("`{}` is no array", column.name));
        };
        let (shape, form) = form(given, *dtype, &values).filter(|_| !given.contains(&0)).ok_or_else(|| {
            format!(
                "no starter suits `{}`, whose samples have the shape {given:?}; there are starters for vectors, \
                 sequences and images, so give a model",
                column.name
            )
        })?;
        let mut array = Array { name: column.name.clone(), given: given.clone(), shape, form, moments: None };
        // The run itself standardises a lone vector, and folds that into the first layer.
        if form != Form::Vector || columns.len() > 1 {
            array.moments = Some(moments(&array, &values));
        }
        Ok(array)
    };
    columns.iter().zip(samples).map(array).collect()
}

/// The values of each array in some samples. Whatever is wrong with the data is reported when it is read in earnest.
fn sample(part: &Part, columns: &[Column]) -> Vec<Vec<f32>> {
    let mut values = vec![Vec::new(); columns.len()];
    let order = LoaderOptions::new(BATCH_SIZE).shuffle(true).threads(0).cache_size(0).on_bad_sample(OnBadSample::Skip);
    let Ok(mut loader) = part.reader(&Encoding::new(Target::None)).and_then(|reader| Loader::new(reader, order)) else {
        return values;
    };
    for batch in loader.batches().map_while(Result::ok).take(MEASURED_SAMPLES / BATCH_SIZE) {
        for (column, values) in columns.iter().zip(&mut values) {
            values.extend(batch.get(&column.name).map(Tensor::to_vec::<f32>).unwrap_or_default());
        }
        if values.iter().any(|values| values.len() >= MEASURED_VALUES) {
            break;
        }
    }
    values
}

fn form(given: &[usize], dtype: DType, values: &[f32]) -> Option<(Vec<usize>, Form)> {
    let [first, last] = [false, true].map(|channels_last| Form::Grid { channels_last });
    let shape = without_ones(given);
    let has_channel_axis = shape.len() < given.len();
    Some(match shape[..] {
        [steps] if steps >= SHORTEST_SIGNAL && continuity(values, steps, steps) > CONTINUOUS => (vec![1, steps], first),
        [steps] if steps >= SMALLEST_IMAGE && has_channel_axis => (vec![1, steps], first),
        [] | [_] => (vec![shape.iter().product()], Form::Vector),
        [rows, columns]
            if rows.min(columns) >= SMALLEST_IMAGE && (rows == columns || dtype == DType::U8 || has_channel_axis) =>
        {
            (vec![1, rows, columns], first)
        }
        // Time comes first, unless the longer last axis looks like it.
        [rows, columns] => {
            let are_few = rows <= SMALLEST_IMAGE && columns >= 8 * rows;
            let is_time_last = columns > rows && (are_few || continuity(values, rows * columns, columns) > CONTINUOUS);
            (shape, if is_time_last { first } else { last })
        }
        [planes, _, columns] => (shape, if planes < columns { first } else { last }),
        _ => return None,
    })
}

/// The mean and the standard deviation of the finite values in each of `count` groups.
fn group_moments(values: &[f32], count: usize, group: impl Fn(usize) -> usize) -> Vec<(f64, f64)> {
    let mut sums = vec![(0.0, 0.0, 0.0); count];
    for (at, value) in values.iter().map(|&value| f64::from(value)).enumerate().filter(|(_, value)| value.is_finite()) {
        let (seen, mean, squares) = &mut sums[group(at)];
        let before = value - *mean;
        *seen += 1.0;
        *mean += before / *seen;
        *squares += before * (value - *mean);
    }
    let finish =
        |(seen, mean, squares): (f64, f64, f64)| (mean, if squares > 0.0 { (squares / seen).sqrt() } else { 1.0 });
    sums.into_iter().map(finish).collect()
}

/// How strongly neighbours in a row of `len` correlate, on average, once each of a sample's elements is standardised.
/// The sign does not count, since it is negative for a high tone.
fn continuity(values: &[f32], sample_size: usize, len: usize) -> f64 {
    let moments = group_moments(values, sample_size, |at| at % sample_size);
    let standard = |(&value, (mean, deviation)): (&f32, &(f64, f64))| (f64::from(value) - mean) / deviation;
    let standard = Vec::from_iter(values.iter().zip(moments.iter().cycle()).map(standard));
    let correlation = |row: &[f64]| {
        let mean = row.iter().sum::<f64>() / len as f64;
        let lagged = row.windows(2).map(|pair| (pair[0] - mean) * (pair[1] - mean)).sum::<f64>();
        Some(lagged.abs() / row.iter().map(|value| (value - mean).powi(2)).sum::<f64>())
            .filter(|ratio| ratio.is_finite())
    };
    let found = Vec::from_iter(standard.chunks_exact(len).filter_map(correlation));
    // Chance alone gives a short row this much.
    found.iter().sum::<f64>() / found.len().max(1) as f64 - (len as f64).sqrt().recip()
}

fn moments(array: &Array, values: &[f32]) -> [Tensor; 2] {
    let size = array.shape.iter().product::<usize>();
    let (count, stride) = match (array.grid(), array.form) {
        (Some((channels, _)), Form::Grid { channels_last: false }) => (channels, size / channels),
        (Some((channels, _)), _) => (channels, 1),
        (None, _) => (size, 1),
    };
    let found = group_moments(values, count, |at| at / stride % count);
    let is_channels =
        |axis: usize| array.given[axis] == count && array.given[axis + 1..].iter().product::<usize>() == stride;
    let shape = Vec::from_iter((0..array.given.len()).map(|axis| if is_channels(axis) { count } else { 1 }));
    let deviation = |at: usize| Some(found[at].1 as f32).filter(|deviation| deviation.is_normal()).unwrap_or(1.0);
    [Tensor::from_fn(shape.clone(), |at| found[at].0 as f32), Tensor::from_fn(shape, deviation)]
}
