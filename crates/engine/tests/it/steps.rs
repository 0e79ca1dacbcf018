//! Fused and accumulated steps, the guard against divergence, and the moving average.

use onnxfit_engine::Trainer;
use onnxfit_graph::{Optimizer, UpdateRule};
use onnxfit_tensor::{DType, Tensor};

fn rows(range: std::ops::Range<usize>) -> Tensor {
    Tensor::from_fn([range.len(), 3], |index| (range.start * 3 + index) as f32 / 7.0)
}

fn trainer(clip_norm: Option<f64>) -> Trainer {
    let (mut session, names) = (crate::session(), ["w", "unused"].map(String::from));
    let weight = Tensor::from_fn([3, 2], |index| 0.5 + index as f32);
    names.iter().for_each(|name| session.parameters_mut().insert(name, &weight).unwrap());
    let adamw = Optimizer::new(UpdateRule::Adam { decoupled: true }, 0.1);
    Trainer::for_example(session, &names, adamw, clip_norm, &[("x", &rows(0..4))], move |scope| {
        let b = scope.b;
        let y = b.matmul(scope.input("x")?, b.parameter("w", weight.ty())?)?;
        Ok(b.mean_all(b.named("root", || b.sqrt(y))?)?)
    })
    .unwrap()
}

fn values(trainer: &Trainer, name: &str) -> Vec<f32> {
    trainer.parameters().get(name).unwrap().to_vec()
}

#[test]
fn parts_add_up_to_the_fused_step() {
    for clip_norm in [None, Some(0.01)] {
        let (mut whole, mut parts) = (trainer(clip_norm), trainer(clip_norm));
        for _ in 0..3 {
            whole.step(&[("x", &rows(0..4))]).unwrap();
            parts.accumulate(&[("x", &rows(0..2))]).unwrap();
            parts.accumulate(&[("x", &rows(2..4))]).unwrap();
            parts.apply(0.5).unwrap();
        }
        assert_eq!(Vec::from_iter(whole.trained()), ["w"]);
        for name in ["w", "optimizer/exp_avg/w"] {
            let [left, right] = [&whole, &parts].map(|one| values(one, name));
            assert!(left.iter().zip(&right).all(|(a, b)| (a / b - 1.0).abs() < 1e-5), "{left:?} {right:?}");
        }
    }
}

#[test]
fn a_loss_that_is_not_finite_updates_nothing_and_is_traced_to_its_node() {
    let mut trainer = trainer(None);
    assert_eq!(trainer.find_non_finite(&[("x", &rows(0..4))]).unwrap(), None);
    let (before, negative) = (values(&trainer, "w"), Tensor::full(DType::F32, [4, 3], -1.0));
    assert!(trainer.step(&[("x", &negative)]).unwrap()[Trainer::LOSS].to_vec::<f32>()[0].is_nan());
    assert_eq!((values(&trainer, "w"), values(&trainer, "optimizer/exp_avg/w")), (before, vec![0.0; 6]));
    assert_eq!(trainer.find_non_finite(&[("x", &negative)]).unwrap().unwrap(), "node `root` (Sqrt)");

    assert!(trainer.has_finite_weights().unwrap());
    trainer.parameters_mut().unwrap().flat_mut("w").unwrap()[4] = f32::INFINITY;
    assert!(!trainer.has_finite_weights().unwrap());
}

#[test]
fn the_average_follows_its_formula_to_the_bit() {
    let mut trainer = trainer(None);
    trainer.reset_average().unwrap();
    let mut expected = values(&trainer, "w");
    for _ in 0..5 {
        trainer.step(&[("x", &rows(0..4))]).unwrap();
        trainer.update_average(0.3).unwrap();
        expected.iter_mut().zip(values(&trainer, "w")).for_each(|(average, w)| *average += 0.3 * (w - *average));
    }
    assert_eq!(trainer.average().unwrap().get("w").unwrap().to_vec::<f32>(), expected);
}
