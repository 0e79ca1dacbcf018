//! The `ai.onnx.ml` operators that scikit-learn's pipelines are exported with. Their settings are attributes, so none
//! trains.

use onnxfit_graph::{Extreme, Reduce, Result, Value};
use onnxfit_tensor::{DType, Tensor};

use super::Role::{Data, Discrete};
use super::convolution::lp_norm;
use super::{Operator, many, one};
use crate::ML_DOMAIN as ML;
use crate::trace::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("ArrayFeatureExtractor", &[Data, Discrete], extract).of(ML),
    one("Binarizer", &[Discrete], binarize).of(ML).with("threshold"),
    one("FeatureVectorizer", &[Data], vectorize).of(ML).variadic().with("inputdimensions"),
    one("Imputer", &[Data], impute)
        .of(ML)
        .with("imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64"),
    one("LabelEncoder", &[Discrete], encode_labels).of(ML).with(
        "default_float default_int64 default_string default_tensor keys_floats keys_int64s keys_tensor values_floats \
         values_int64s values_tensor",
    ),
    many("LinearClassifier", &[Data], linear_classifier)
        .of(ML)
        .with("classlabels_ints classlabels_strings coefficients intercepts multi_class post_transform"),
    one("LinearRegressor", &[Data], |n| post_transform(n, linear(n, n.positive("targets", Some(1))?)?))
        .of(ML)
        .with("coefficients intercepts post_transform targets"),
    one("Normalizer", &[Data], normalize).of(ML).with("norm"),
    one("OneHotEncoder", &[Discrete], one_hot).of(ML).with("cats_int64s zeros"),
    one("Scaler", &[Data], scale).of(ML).with("offset scale"),
    // A map from each class to its score is traced as the row of scores.
    one("ZipMap", &[Data], |n| n.input(0)).of(ML).with("classlabels_int64s classlabels_strings"),
];

fn as_floats(n: &Call, x: Value) -> Result<Value> {
    n.b.cast(x, n.scope.options().computed(DType::F32))
}

/// The attribute `{stem}_floats`, `{stem}_int64s` or `{stem}_tensor`, as a vector.
fn list(n: &Call, stem: &str) -> Result<Option<Value>> {
    let floats = n.floats(&format!("{stem}_floats"))?.filter(|values| !values.is_empty());
    let ints = n.ints(&format!("{stem}_int64s"))?.filter(|values| !values.is_empty());
    match (floats, ints, n.tensor(&format!("{stem}_tensor"))?) {
        (Some(floats), ..) => vector(n, floats).map(Some),
        (_, Some(ints), _) => n.indices(&[ints.len()], |at| ints[at]).map(Some),
        (.., Some(stored)) => n.scope.constant(stored).and_then(|x| n.b.reshape(x, [n.b.count(x)])).map(Some),
        _ => Ok(None),
    }
}

fn vector(n: &Call, values: &[f32]) -> Result<Value> {
    n.table(n.scope.options().computed(DType::F32), &[values.len()], |at| values[at].into())
}

/// A lone sample may come as a vector.
fn as_rows(n: &Call, x: Value) -> Result<Value> {
    let shape = n.shape_from(x, 1)?;
    n.b.reshape(x, if shape.len() == 1 { [1, shape[0]] } else { [shape[0], shape[1..].iter().product()] })
}

fn extract(n: &Call) -> Result<Value> {
    let (b, [x, places]) = (n.b, n.inputs()?);
    let x = if b.rank(x) < 2 { as_rows(n, x)? } else { x };
    b.gather(x, b.reshape(places, [b.count(places)])?, b.rank(x) - 1)
}

fn binarize(n: &Call) -> Result<Value> {
    let (b, x) = (n.b, n.input(0)?);
    b.cast(b.greater(as_floats(n, x)?, vector(n, &[n.float("threshold", 0.0)? as f32])?)?, b.dtype(x))
}

fn vectorize(n: &Call) -> Result<Value> {
    let (inputs, widths) = (n.all_inputs()?, n.sizes(n.required("inputdimensions", n.ints("inputdimensions")?)?)?);
    n.require(inputs.len() == widths.len(), "inputdimensions needs one width for each input")?;
    let fitted = |(x, width): (Value, usize)| {
        let rows = as_rows(n, as_floats(n, x)?)?;
        let kept = n.b.shape(rows)[1].min(width);
        n.b.pad(n.b.narrow(rows, 1, 0, kept)?, &[0, 0], &[0, width - kept])
    };
    n.b.concat(&inputs.into_iter().zip(widths).map(fitted).collect::<Result<Vec<_>>>()?, 1)
}

fn impute(n: &Call) -> Result<Value> {
    let (b, x) = (n.b, n.input(0)?);
    let fill = b.cast(n.required("imputed_value_floats", list(n, "imputed_value")?)?, b.dtype(x))?;
    let is_missing = match n.float("replaced_value_float", 0.0)? {
        _ if !b.dtype(x).is_float() => {
            let mark = b.constant(Tensor::scalar(n.int("replaced_value_int64", 0)?));
            b.equal(b.cast(x, DType::I64)?, mark)?
        }
        mark if mark.is_nan() => b.not_equal(x, x)?,
        mark => b.equal(x, b.scalar_like(x, mark))?,
    };
    b.select(is_missing, fill, x)
}

/// Whether each element is each of the keys, along a new last axis. NaN is a key like any other.
fn matches(n: &Call, x: Value, keys: Value) -> Result<Value> {
    let b = n.b;
    let x = b.unsqueeze(b.cast(x, b.dtype(keys))?, b.rank(x))?;
    b.or(b.equal(x, keys)?, b.and(b.not_equal(x, x)?, b.not_equal(keys, keys)?)?)
}

fn encode_labels(n: &Call) -> Result<Value> {
    let (b, x) = (n.b, n.input(0)?);
    let (keys, values) = (n.required("keys", list(n, "keys")?)?, n.required("values", list(n, "values")?)?);
    n.require(b.count(keys) == b.count(values), "the keys and the values differ in number")?;
    let default = match n.tensor("default_tensor")? {
        Some(stored) => n.scope.constant(stored)?,
        None if b.dtype(values).is_float() => b.scalar_like(values, n.float("default_float", -0.0)?),
        None => b.constant(Tensor::scalar(n.int("default_int64", -1)?)),
    };
    let (found, last) = (as_floats(n, matches(n, x, keys)?)?, b.rank(x));
    let value = b.gather(values, b.arg_reduce(Extreme::Max, found, last, false)?, 0)?;
    let is_known = b.cast(b.reduce(Reduce::Max, found, &[last])?, DType::Bool)?;
    b.reshape(b.select(is_known, value, b.cast(default, b.dtype(values))?)?, b.shape(x))
}

/// An unknown category gives zeros, also where `zeros = 0` makes onnxruntime fail on it.
fn one_hot(n: &Call) -> Result<Value> {
    as_floats(n, matches(n, n.input(0)?, n.required("cats_int64s", list(n, "cats")?)?)?)
}

fn scale(n: &Call) -> Result<Value> {
    let setting = |name, default| vector(n, n.floats(name)?.unwrap_or(&[default]));
    n.b.mul(n.b.sub(as_floats(n, n.input(0)?)?, setting("offset", 0.0)?)?, setting("scale", 1.0)?)
}

fn normalize(n: &Call) -> Result<Value> {
    let (b, x) = (n.b, as_floats(n, n.input(0)?)?);
    let axes = [n.axis(-1, b.rank(x))?];
    let norm = match n.choice("norm", &[("MAX", None), ("L1", Some(1)), ("L2", Some(2))])? {
        Some(power) => lp_norm(b, x, power, |powers| b.sum(powers, &axes))?,
        None => b.reduce(Reduce::Max, x, &axes)?,
    };
    b.div(x, b.select(b.equal(norm, b.scalar_like(x, 0.0))?, b.scalar_like(x, 1.0), norm)?)
}

fn linear(n: &Call, outputs: usize) -> Result<Value> {
    let (b, x) = (n.b, as_rows(n, as_floats(n, n.input(0)?)?)?);
    let rows = vector(n, n.required("coefficients", n.floats("coefficients")?)?)?;
    let product = b.matmul(x, b.matrix_transpose(b.reshape(rows, [outputs, b.shape(x)[1]])?)?)?;
    n.floats("intercepts")?.map_or(Ok(product), |intercepts| b.add(product, vector(n, intercepts)?))
}

fn post_transform(n: &Call, scores: Value) -> Result<Value> {
    match n.choice("post_transform", &[("NONE", None), ("SOFTMAX", Some(true)), ("LOGISTIC", Some(false))])? {
        Some(true) => n.b.softmax(scores, 1),
        Some(false) => n.b.sigmoid(scores),
        None => Ok(scores),
    }
}

fn linear_classifier(n: &Call) -> Result<Vec<Value>> {
    let (b, numbers) = (n.b, n.ints("classlabels_ints")?.unwrap_or_default());
    let classes = numbers.len().max(n.texts("classlabels_strings")?.len());
    n.require(n.floats("intercepts")?.map(<[f32]>::len) == Some(classes), "each class needs its own intercept")?;
    let scores = linear(n, classes)?;
    let best = b.squeeze(b.arg_reduce(Extreme::Max, scores, 1, false)?, &[1])?;
    let labels = n.indices(&[classes], |at| numbers.get(at).copied().unwrap_or(at as i64))?;
    Ok(vec![b.gather(labels, best, 0)?, post_transform(n, scores)?])
}
