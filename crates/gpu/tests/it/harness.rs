//! Runs seeded random training steps on the GPU, with poisoned buffers, and translates each shader for every API.

use std::collections::HashSet;
use std::io::Write;
use std::sync::{LazyLock, Mutex};

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use onnxfit_gpu::{GpuDevice, GpuOptions, gpus};
use onnxfit_graph::{Result, Value};
use onnxfit_runtime::memory::MemoryBudget;
use onnxfit_runtime::{Reference, Session, SessionOptions};

pub use crate::case::Case;
use crate::case::Trial;

/// A software driver compiles slowly, so of the cases that the CPU runs, one in so many is run here.
/// `ONNXFIT_ALL_CASES=1` runs them all.
const THINNING: i64 = 8;
/// Small enough that most cases have a tensor which is split, and large enough that none needs too many bindings.
const SMALL_BINDING: usize = 64 << 10;

/// Panics unless a shader is valid with no optional capability, and naga can write it for Metal and for Direct3D.
fn translate(source: &str) {
    static SEEN: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);
    if !SEEN.lock().unwrap().insert(source.into()) {
        return;
    }
    let module =
        naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::empty()).validate(&module);
    let info = info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let options = msl::Options { lang_version: (2, 1), ..Default::default() };
    let (_, metal) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
    assert!(metal.entry_point_names.iter().all(Result::is_ok), "{:?}", metal.entry_point_names);
    let (mut text, options, pipeline) = (String::new(), hlsl::Options::default(), hlsl::PipelineOptions::default());
    let direct3d = hlsl::Writer::new(&mut text, &options, &pipeline).write(&module, &info, None).unwrap();
    assert!(direct3d.entry_point_names.iter().all(Result::is_ok), "{:?}", direct3d.entry_point_names);
}

pub fn checked() -> GpuOptions {
    GpuOptions { poisons: true, inspects: Some(translate), ..GpuOptions::default() }
}

/// A session on the first GPU, if there is one.
pub fn session(options: GpuOptions, memory: MemoryBudget) -> Option<Session> {
    if gpus().is_empty() {
        // This way past the test runner's capture, which hides what a passing test prints.
        _ = writeln!(std::io::stderr(), "skipped: there is no GPU, and no software driver");
        return None;
    }
    Some(Session::new(SessionOptions::new(GpuDevice::new(0, memory, options).unwrap())))
}

/// Checks some of `count` cases of `build`, which gives the forward result.
pub fn check(count: i64, build: impl Fn(&Case) -> Result<Value>) {
    let some =
        if std::env::var_os("ONNXFIT_ALL_CASES").is_some() { count } else { (count / THINNING).max(count.min(3)) };
    check_with(checked(), some, build);
}

/// Checks all `count` cases.
pub fn check_all(count: i64, build: impl Fn(&Case) -> Result<Value>) {
    check_with(checked(), count, build);
}

/// A GPU has no products in bf16.
pub fn check_bf16(_: i64, _: impl Fn(&Case) -> Result<Value>) {}

/// Every fourth case runs again, split into small bindings and in the least memory, and must give the same bits.
pub fn check_with(options: GpuOptions, count: i64, build: impl Fn(&Case) -> Result<Value>) {
    let (budget, split) =
        (MemoryBudget::default(), GpuOptions { binding_bytes: Some(SMALL_BINDING), ..options.clone() });
    let Some(mut plain) = session(options, MemoryBudget::default()) else { return };
    let mut tight = session(split, budget.clone()).unwrap();
    let mut reference = Session::new(SessionOptions::new(Reference::default()).passes(&[]));
    for seed in 0..count {
        let trial = Trial::new(seed, &build);
        let (expected, got) = (trial.run(&mut reference, None), trial.run(&mut plain, None));
        let is_small = expected.iter().map(|(_, tensor)| tensor.bytes().len()).sum::<usize>() < 8 * SMALL_BINDING;
        let repeats = Vec::from_iter((seed % 4 == 0 && is_small).then(|| trial.run(&mut tight, Some(&budget))));
        trial.compare("the GPU", &expected, &got, &repeats);
    }
    let on_host = plain.profile().1.map_or(0, |traffic| traffic.host_calls);
    assert!(
        on_host == 0 || std::thread::current().name().is_some_and(|test| test.contains("empty")),
        "a step left the GPU"
    );
}
