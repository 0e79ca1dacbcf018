//! Runs one seeded random training step on every device, instruction set and thread count.

use onnxfit_cpu::{CpuDevice, Isa};
use onnxfit_graph::{Result, Value};
use onnxfit_runtime::memory::MemoryBudget;
use onnxfit_runtime::{Precision, Reference, Session, SessionOptions};

pub use crate::case::Case;
use crate::case::Trial;

/// Checks `count` cases of `build`, which gives the forward result. One session serves them all, so that each case
/// finds the arena full of the last one's leavings.
pub fn check(count: i64, build: impl Fn(&Case) -> Result<Value>) {
    check_on(&Isa::available(), Precision::F32, count, build);
}

/// On the CPU, that leaves none out.
pub use check as check_all;

/// As [`check`], with products in bf16. Their operands must be among the multiples of 1/16 that it holds exactly.
pub fn check_bf16(count: i64, build: impl Fn(&Case) -> Result<Value>) {
    match Isa::available()[0].with_bf16() {
        Some(_) => check_on(&Isa::available()[..1], Precision::Bf16, count, build),
        None => eprintln!("skipped: this CPU has no AVX-512 BF16"),
    }
}

fn check_on(isas: &[Isa], precision: Precision, count: i64, build: impl Fn(&Case) -> Result<Value>) {
    let mut reference = Session::new(SessionOptions::new(Reference::default()).passes(&[]));
    // The session of three threads gets the least memory that it can do with, so it recomputes all it can.
    let budget = MemoryBudget::default();
    let session = |isa: Isa, threads| {
        // Nor does the size of the cache change a bit.
        let isa = if threads == 2 { isa.with_cache(32 << 10) } else { isa };
        let memory = if threads == 3 { budget.clone() } else { MemoryBudget::default() };
        Session::new(SessionOptions::new(CpuDevice::with_isa(isa, threads, memory).unwrap()).precision(precision))
    };
    let at_each_thread_count = |isa| (isa, [1, 2, 3, 16, 64].map(|threads| session(isa, threads)));
    let mut sessions: Vec<_> = isas.iter().copied().map(at_each_thread_count).collect();
    for seed in 0..count {
        let trial = Trial::new(seed, &build);
        let expected = trial.run(&mut reference, None);
        for (isa, sessions) in &mut sessions {
            let many = 3 + seed as usize % 2;
            let [one, others @ ..] =
                [0, 1, 2, many].map(|index| trial.run(&mut sessions[index], (index == 2).then_some(&budget)));
            trial.compare(isa, &expected, &one, &others);
        }
    }
}
