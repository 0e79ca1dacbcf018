//! Runs many test cases in one process, as `onnxfit run` does.
//!
//! Each folder within the given one holds `model.onnx` and `input_N.pb`, and gets `output_N.pb` or else `refused.txt`.
//! A model that loads is also written back, as `saved.onnx`.

use std::error::Error;
use std::fs;
use std::path::Path;

use onnxfit_cpu::CpuDevice;
use onnxfit_engine::ModelRunner;
use onnxfit_onnx::Model;
use onnxfit_onnx::proto::TensorProto;
use onnxfit_runtime::SessionOptions;
use prost::Message;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn run_case(folder: &Path) -> Result<()> {
    let model = Model::load(folder.join("model.onnx"))?;
    fs::write(folder.join("saved.onnx"), model.to_bytes())?;
    let mut runner = ModelRunner::new(&model, SessionOptions::new(CpuDevice::new(1, Default::default())?))?;
    let mut inputs = Vec::new();
    for (index, spec) in model.inputs().into_iter().enumerate() {
        let stored = TensorProto::decode(&fs::read(folder.join(format!("input_{index}.pb")))?[..])?;
        inputs.push((spec.name, stored.to_tensor()?));
    }
    let outputs = runner.run(&Vec::from_iter(inputs.iter().map(|(name, tensor)| (name.as_str(), tensor))))?;
    for (index, (name, tensor)) in outputs.iter().enumerate() {
        fs::write(folder.join(format!("output_{index}.pb")), TensorProto::new(name, tensor).encode_to_vec())?;
    }
    Ok(())
}

fn main() -> Result<()> {
    for entry in fs::read_dir(std::env::args_os().nth(1).ok_or("usage: run_cases FOLDER")?)? {
        let folder = entry?.path();
        if let Err(error) = run_case(&folder) {
            fs::write(folder.join("refused.txt"), error.to_string())?;
        }
    }
    Ok(())
}
