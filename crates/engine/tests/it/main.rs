//! The training step on the CPU.

mod sparse;
mod steps;

use onnxfit_cpu::CpuDevice;
use onnxfit_runtime::{Session, SessionOptions};

fn session() -> Session {
    Session::new(SessionOptions::new(CpuDevice::new(2, Default::default()).unwrap()))
}
