//! How a model of sentence-transformers pools its tokens.

use std::path::Path;

use onnxfit_onnx::Model;
use serde_json::Value;

use super::File;
use crate::Result;
use crate::shared::pooling::Pooling;

/// Each way to pool: its name, and the switch by which older files choose it.
const POOLINGS: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "cls_token"),
    (Pooling::Max, "max", "max_tokens"),
    (Pooling::Mean, "mean", "mean_tokens"),
    (Pooling::RootMean, "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "lasttoken"),
];

/// How sentence-transformers pools the model's tokens, and the name of the file that says so.
pub(crate) fn pooling(model: &Model) -> Result<Option<(Vec<Pooling>, String)>> {
    let modules = File::near(model, "modules.json")?;
    let mut listed = modules.iter().filter_map(|modules| modules.value.as_array()).flatten();
    let module = listed.find(|module| module["type"].as_str().is_some_and(|ty| ty.ends_with(".Pooling")));
    let folder =
        module.and_then(|module| Path::new(module["path"].as_str()?).file_name()?.to_str()).unwrap_or("1_Pooling");
    let Some(file) = File::near(model, &format!("{folder}/config.json"))? else { return Ok(None) };
    let named = |name: &Value| {
        let known = POOLINGS.iter().find(|(_, own, _)| name == own);
        known
            .map(|(pooling, ..)| *pooling)
            .ok_or_else(|| file.refuse(format_args!("there is no `pooling_mode` {name}")))
    };
    let ways = match &file.value["pooling_mode"] {
        Value::Null => {
            let chosen = POOLINGS.iter().filter(|(.., switch)| file.value[format!("pooling_mode_{switch}")] == true);
            chosen.map(|(pooling, ..)| *pooling).collect()
        }
        Value::Array(names) => names.iter().take(POOLINGS.len()).map(named).collect::<Result<_>>()?,
        name => vec![named(name)?],
    };
    Ok(Some((ways, file.name())))
}

/// The last word of each module's type, such as `Normalize`.
#[cfg(feature = "text")]
pub(crate) fn module_types(model: &Model) -> Result<Vec<String>> {
    let modules = File::near(model, "modules.json")?;
    let listed = modules.iter().filter_map(|modules| modules.value.as_array()).flatten();
    Ok(listed.filter_map(|module| Some(module["type"].as_str()?.rsplit('.').next()?.to_owned())).collect())
}
