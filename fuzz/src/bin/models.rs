//! An ONNX file: loaded with its external data, traced, differentiated, and run if it is small.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use onnxfit_data::Rng;
use onnxfit_fuzz::write;
use onnxfit_graph::reference::{self, Tensors};
use onnxfit_graph::{Builder, gradients, verify};
use onnxfit_onnx::proto::{Dimension, DimensionValue, FloatData, GraphProto, ModelProto};
use onnxfit_onnx::{Mode, Model, TraceOptions};
use onnxfit_tensor::{DType, Tensor, TensorType};
use prost::Message;

/// Larger graphs are rightly slow on the reference interpreter.
const MAX_RUN_ELEMENTS: usize = 2000;

fuzz_target!(init: write("weights", &[0; 64]), |input: &[u8]| {
    let Ok(model) = Model::load(write("model.onnx", input)) else { return };
    assert_eq!(Model::from_bytes(model.to_bytes()).unwrap().to_bytes(), model.to_bytes());
    drop((model.check_operators(), model.weights(), model.with_aliases_split()));
    drop((model.with_functions_inlined(), model.with_legal_constants(), model.edit_from_opset_11(DType::F32)));
    drop(run(&model, Mode::AsWritten));
    drop(run(&model, Mode::Training));
});

fn is_small(shape: &[usize]) -> bool {
    shape.iter().map(|&size| size.max(1)).product::<usize>() <= MAX_RUN_ELEMENTS
}

fn run(model: &Model, mode: Mode) -> Result<(), Box<dyn std::error::Error>> {
    let b = Builder::new();
    let mut inputs = Vec::new();
    for spec in model.inputs() {
        let shape: Vec<_> = spec.shape.iter().flatten().map(|dim| dim.fixed().unwrap_or(2)).collect();
        let value = b.input(&spec.name, TensorType::new(spec.dtype.unwrap_or(DType::F32), shape))?;
        inputs.push((spec.name, value));
    }
    let floats: Vec<_> = inputs.iter().map(|input| input.1).filter(|&value| b.dtype(value).is_float()).collect();
    let mut options = TraceOptions::new().mode(mode).random(b.scalar(DType::I64, 7.0), b.scalar(DType::I64, 0.0));
    if mode == Mode::Training && inputs.iter().all(|&(_, value)| is_small(&b.shape(value))) {
        options = options.bridging();
    }
    for (name, value) in model.trace(&b, inputs, &options)?.outputs()? {
        b.output(&name, value)?;
        drop(b.sum_all(value).and_then(|loss| gradients(&b, loss, &floats)));
    }
    let graph = b.finish();
    verify(&graph).unwrap();
    if graph.nodes().iter().flat_map(|node| &node.outputs).all(|&value| is_small(graph.shape(value))) {
        let ones = |value| Tensor::full(graph.dtype(value), graph.shape(value), 1.0);
        let inputs = graph.inputs().map(|(name, value)| (name.to_owned(), ones(value))).collect();
        reference::run(&graph, &inputs, &Tensors::new())?;
    }
    Ok(())
}

// Most changes of bytes break protobuf's lengths and never reach an operator, so three in four change a field instead.
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut rng = Rng::keyed(&[seed.into()]);
    if rng.below(4) > 0
        && let Ok(mut model) = ModelProto::decode(&data[..size])
    {
        match (rng.below(16), model.opset_import.first_mut()) {
            (0, Some(opset)) => opset.version = 7 + rng.below(23) as i64,
            _ => drop(mutate(&mut model.graph, &mut rng)),
        }
        if model.encode(&mut &mut data[..max_size]).is_ok() {
            return model.encoded_len();
        }
    }
    fuzzer_mutate(data, size, max_size)
});

fn pick<'a, T>(items: &'a mut [T], rng: &mut Rng) -> Option<&'a mut T> {
    items.get_mut(rng.below(items.len().max(1)))
}

fn number(rng: &mut Rng) -> i64 {
    let mut edges = [1 << 16, 1 << 24, 1 << 31, 1 << 32, 1 << 62, i64::MAX, -(1 << 31), -i64::MAX, i64::MIN];
    if rng.below(4) == 0 { *pick(&mut edges, rng).unwrap() } else { rng.below(9) as i64 - 3 }
}

fn float(rng: &mut Rng) -> f32 {
    number(rng) as f32 / number(rng) as f32
}

/// Replaces, adds or removes one item.
fn edit<T>(items: &mut Vec<T>, item: T, rng: &mut Rng) {
    let place = rng.below(items.len() + 1);
    match rng.below(4) {
        _ if place == items.len() => items.push(item),
        0 => drop(items.remove(place)),
        _ => items[place] = item,
    }
}

fn mutate(graph: &mut GraphProto, rng: &mut Rng) -> Option<()> {
    match rng.below(8) {
        0 | 1 => {
            let tensor = pick(&mut graph.input, rng)?.r#type.as_mut()?.tensor_type.as_mut()?;
            let dim = Dimension { value: Some(DimensionValue::DimValue(number(rng))), ..Dimension::default() };
            match rng.below(6) {
                0 => tensor.elem_type = rng.below(17) as i32,
                _ => edit(&mut tensor.shape.as_mut()?.dim, dim, rng),
            }
        }
        2 | 3 => {
            let tensor = pick(&mut graph.initializer, rng)?;
            let stored = tensor.to_tensor().ok().filter(|_| tensor.float_data.is_some());
            let mut floats: Vec<f32> = stored.map(|stored| stored.to_vec()).unwrap_or_default();
            match tensor.data_type {
                1 => edit(&mut floats, float(rng), rng),
                _ => edit(&mut tensor.int64_data, number(rng), rng),
            }
            let count = (floats.len() + tensor.int64_data.len()) as i64;
            tensor.float_data = Some(FloatData::Bytes(floats.into_iter().flat_map(f32::to_le_bytes).collect()));
            if tensor.dims.iter().try_fold(1, |product: i64, &size| product.checked_mul(size)) != Some(count) {
                tensor.dims = vec![count];
            }
        }
        4 => {
            let node = pick(&mut graph.node, rng)?;
            let names = if rng.below(3) == 0 { &mut node.output } else { &mut node.input };
            let name = pick(names, rng).filter(|_| rng.below(3) > 0).cloned().unwrap_or_default();
            edit(names, name, rng);
        }
        _ => {
            let attribute = pick(&mut pick(&mut graph.node, rng)?.attribute, rng)?;
            match (&mut attribute.g, &mut attribute.i, &mut attribute.f, &mut attribute.s) {
                (Some(body), ..) => mutate(body, rng)?,
                (_, Some(value), ..) => *value = number(rng),
                (_, _, Some(value), _) => *value = float(rng),
                (.., Some(text)) => {
                    let mut letters = text.to_vec();
                    edit(&mut letters, *pick(&mut b"abijk.,-> ".to_owned(), rng)?, rng);
                    *text = letters.into();
                }
                _ if attribute.floats.is_empty() => edit(&mut attribute.ints, number(rng), rng),
                _ => edit(&mut attribute.floats, float(rng), rng),
            }
        }
    }
    Some(())
}
