//! Sparse updates of embedding tables, against dense ones.

use onnxfit_engine::Trainer;
use onnxfit_graph::{Optimizer, RandomStream, UpdateRule};
use onnxfit_tensor::Tensor;

const ROWS: usize = 13_200;
const WIDTH: usize = 20;

fn noise(key: i64, shape: &[usize]) -> Tensor {
    Tensor::from_fn(shape, |at| RandomStream::new(key, 0).uniform(at as u64) - 0.5)
}

/// Low rows are common, as words are. Some indices count from the end, and the batch's size varies.
fn batch(step: usize) -> [(&'static str, Tensor); 3] {
    let samples = 5 + step % 2;
    let indices = |key: usize| {
        let index = |at: usize| (RandomStream::new(key as i64, 1).uniform(at as u64).powi(4) * ROWS as f32) as i64 - 2;
        Tensor::from_fn([samples, 3], index)
    };
    let target =
        if step == 4 { Tensor::from_fn([samples, 3, 2], |_| f32::NAN) } else { noise(step as i64, &[samples, 3, 2]) };
    [
        ("first", indices(2 * step)),
        ("second", indices(2 * step + 1).cast(onnxfit_tensor::DType::I32)),
        ("target", target),
    ]
}

fn borrowed<'a>(batch: &'a [(&'static str, Tensor)]) -> Vec<(&'static str, &'a Tensor)> {
    batch.iter().map(|(name, tensor)| (*name, tensor)).collect()
}

fn trainer(optimizer: Optimizer, clip_norm: Option<f64>, is_sparse: bool) -> Trainer {
    let (mut session, table, head) = (crate::session(), noise(1, &[ROWS, WIDTH]), noise(2, &[WIDTH, 2]));
    session.parameters_mut().insert("table", &table).unwrap();
    session.parameters_mut().insert("head", &head).unwrap();
    let mut trainer = Trainer::new(session, &["table", "head"].map(String::from), optimizer, clip_norm, move |scope| {
        let (b, table) = (scope.b, scope.b.parameter("table", table.ty())?);
        let features =
            b.mul(b.gather(table, scope.input("first")?, 0)?, b.gather(table, scope.input("second")?, 0)?)?;
        Ok(b.mean_squared_error(b.matmul(features, b.parameter("head", head.ty())?)?, scope.input("target")?)?)
    })
    .unwrap();
    if is_sparse {
        assert_eq!(trainer.start_sparse_updates(&borrowed(&batch(0))).unwrap(), ["table"]);
    }
    trainer
}

/// The bits of every loss, and of the weights and the optimizer's state midway and at the end.
fn outcome(mut trainer: Trainer, steps: usize) -> Vec<Vec<u8>> {
    let mut bits = Vec::new();
    for step in 0..steps {
        trainer.set_lr(0.05 / (1.0 + step as f64 / 9.0));
        if step == 11 {
            trainer.accumulate(&borrowed(&batch(step))).unwrap();
            trainer.apply(1.0).unwrap();
        } else {
            bits.push(trainer.step(&borrowed(&batch(step))).unwrap()[Trainer::LOSS].bytes().to_vec());
        }
        if step == 7 || step + 1 == steps {
            bits.extend(
                ["table", "head"].map(|name| trainer.parameters_mut().unwrap().get(name).unwrap().bytes().to_vec()),
            );
            bits.extend(trainer.state().unwrap().values().map(|state| state.bytes().to_vec()));
        }
    }
    bits
}

#[test]
fn every_optimizer_gives_the_bits_of_dense_updates() {
    use UpdateRule::*;
    let rules = [
        Sgd,
        Momentum { nesterov: false },
        Momentum { nesterov: true },
        Adam { decoupled: false },
        Adam { decoupled: true },
        Adagrad,
        RmsProp,
    ];
    for rule in rules {
        for (weight_decay, clip_norm) in [(0.0, None), (0.1, None), (0.1, Some(0.02))] {
            let mut optimizer = Optimizer::new(rule, 0.05);
            optimizer.weight_decay = weight_decay;
            let [dense, sparse] = [false, true].map(|is_sparse| outcome(trainer(optimizer, clip_norm, is_sparse), 30));
            assert!(dense == sparse, "{rule:?}, decay {weight_decay}, clipped at {clip_norm:?}");
        }
    }
}

#[test]
fn a_run_may_be_longer_than_the_history() {
    let adamw = Optimizer::new(UpdateRule::Adam { decoupled: true }, 0.05);
    assert!(outcome(trainer(adamw, None, false), 1100) == outcome(trainer(adamw, None, true), 1100));
}

#[test]
fn an_index_out_of_range_is_refused_as_by_a_dense_step() {
    let mut inputs = batch(0);
    inputs[0].1.values_mut::<i64>().unwrap()[1] = ROWS as i64;
    let sgd = Optimizer::new(UpdateRule::Sgd, 0.1);
    let [dense, sparse] =
        [false, true].map(|is_sparse| trainer(sgd, None, is_sparse).step(&borrowed(&inputs)).unwrap_err());
    assert!(sparse.is_bad_input() && sparse.to_string() == dense.to_string(), "{sparse}");
}
