//! The state that a streaming model hands from one call to the next.

use onnxfit_onnx::{Model, ValueSpec};
use onnxfit_tensor::DType;

use crate::shared::hidden::is_answer;

/// Operators by which a state is shared out among layers.
const SHARING: [&str; 9] =
    ["Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather"];
const WORDS: [&str; 5] = ["state", "hidden", "cell", "cache", "memory"];
const MAX_STEPS: usize = 6;

#[derive(Clone, Debug, Default)]
pub(crate) struct CarriedState {
    pub inputs: Vec<String>,
    /// The state after the call.
    pub outputs: Vec<String>,
}

impl CarriedState {
    /// A state starts a recurrent layer, or else follows the data, is named as a state and comes back as an output.
    pub fn of(model: &Model) -> Self {
        let (inputs, mut outputs, mut found) = (model.inputs(), model.outputs(), Self::default());
        let first = outputs.first().map(|output| output.name.clone()).unwrap_or_default();
        for (place, input) in inputs.iter().enumerate().filter(|(_, input)| input.dtype.is_some_and(DType::is_float)) {
            // An output of the state's shape may as well be the answer, as the first one and a head's are.
            let is_state = |output: &ValueSpec| {
                is_named(&output.name) || (output.name != first && !is_answer(model, &output.name))
            };
            let alike = (0..outputs.len())
                .filter(|&at| outputs.len() > 1 && is_alike(input, &outputs[at]) && is_state(&outputs[at]));
            let later = alike.max_by_key(|&at| is_named(&outputs[at].name));
            let is_called_so = place > 0 && later.is_some() && is_named(&input.name);
            if is_called_so || starts_recurrence(model, &input.name, MAX_STEPS) {
                found.inputs.push(input.name.clone());
                found.outputs.extend(later.map(|later| outputs.remove(later).name));
            }
        }
        if found.inputs.len() < inputs.len() { found } else { Self::default() }
    }
}

fn is_alike(input: &ValueSpec, output: &ValueSpec) -> bool {
    let Some((given, returned)) = input.shape.as_ref().zip(output.shape.as_ref()) else { return false };
    let mut sizes = given.iter().zip(returned).filter_map(|(given, returned)| given.fixed().zip(returned.fixed()));
    input.dtype == output.dtype && given.len() == returned.len() && sizes.all(|(given, returned)| given == returned)
}

/// Also takes `h`, `c0` and `h_in`.
fn is_named(name: &str) -> bool {
    let name = name.to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_alphabetic());
    WORDS.iter().any(|word| name.contains(word)) || words.any(|word| ["h", "c", "hx", "cx", "hn", "cn"].contains(&word))
}

fn starts_recurrence(model: &Model, value: &str, steps: usize) -> bool {
    model.consumers(value).any(|node| {
        let is_initial =
            node.is_any(&["LSTM", "GRU", "RNN"]) && node.input.iter().skip(5).take(2).any(|name| name == value);
        let is_shared_out = steps > 0 && node.is_any(&SHARING) && node.input[0] == value;
        is_initial || (is_shared_out && node.writes().any(|part| starts_recurrence(model, part, steps - 1)))
    })
}
