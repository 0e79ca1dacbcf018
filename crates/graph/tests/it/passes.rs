//! Each pass against no passes.

use onnxfit_graph::reference::{self, Tensors};
use onnxfit_graph::{Builder, Graph, Op, Pass, Result, gradients, optimize, verify};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::gradients::random;

/// A training step with something for every pass to find.
fn wasteful(x: &Tensor, w: &Tensor) -> Result<Graph> {
    let b = Builder::new();
    let (x, w) = (b.input("x", x.ty())?, b.parameter("w", w.ty())?);
    b.exp(x)?;
    let scale = b.sqrt(b.add(b.scalar_like(x, 7.0), b.scalar_like(x, 2.0))?)?;
    let shuffled = b.transpose(b.transpose(b.reshape(b.reshape(x, [24])?, [2, 3, 4])?, [1, 2, 0])?, [1, 2, 0])?;
    let product = || b.matmul(b.mul_scalar(b.neg(b.neg(shuffled)?)?, 1.0)?, w);
    let y = b.add(b.pow(product()?, b.scalar_like(x, 2.0))?, b.mul(product()?, scale)?)?;
    let turned = b.concat(&[b.neg(b.narrow(x, 1, 2, 2)?)?, b.narrow(x, 1, 0, 2)?], 1)?;
    b.output("rotated", b.add(b.mul(x, b.cos(x)?)?, b.mul(turned, b.sin(x)?)?)?)?;
    let loss = b.sum_all(b.add(y, b.full(DType::F64, [300, 1, 1, 1], 0.0)?)?)?;
    b.output("loss", loss)?;
    b.update("w", b.sub(w, gradients(&b, loss, &[w])?[0].unwrap())?)?;
    Ok(b.finish())
}

#[test]
fn passes_change_the_graph_but_not_its_results() {
    let (x, w) = (random(&[6, 4], 0, [-1.0, 1.0]), random(&[3, 5], 1, [-1.0, 1.0]));
    let graph = wasteful(&x, &w).unwrap();
    let (inputs, parameters) = (Tensors::from([("x".into(), x)]), Tensors::from([("w".into(), w)]));
    let expected = reference::run(&graph, &inputs, &parameters).unwrap();
    for passes in Pass::PIPELINE.chunks(1).chain([Pass::PIPELINE]) {
        let optimized = optimize(graph.clone(), passes).unwrap();
        verify(&optimized).unwrap();
        assert_ne!(optimized, graph, "{passes:?}");
        assert_eq!(reference::run(&optimized, &inputs, &parameters).unwrap(), expected, "{passes:?}");
    }
    let optimized = optimize(graph, Pass::PIPELINE).unwrap();
    let count = |name: &str| optimized.nodes().iter().filter(|node| node.op.name() == name).count();
    assert_eq!(["Exp", "Sqrt", "Neg", "Pow"].map(count), [0; 4]);
    assert!(optimized.nodes().iter().all(|node| !matches!(&node.op, Op::Constant(tensor) if tensor.count() > 1024)));
}

#[test]
fn a_large_layers_logits_are_computed_once_unless_the_loss_weighs_itself() {
    for (is_squared, losses) in [(false, 0), (true, 1)] {
        let (b, floats) = (Builder::new(), |shape: &[usize]| TensorType::new(DType::F32, shape));
        let [hidden, table] =
            [("hidden", &[2, 300, 8][..]), ("table", &[5000, 8])].map(|x| b.input(x.0, floats(x.1)).unwrap());
        let target = b.input("target", TensorType::new(DType::I64, [2, 300])).unwrap();
        let logits = b.transpose(b.matmul(hidden, b.matrix_transpose(table).unwrap()).unwrap(), [0, 2, 1]).unwrap();
        let terms = b.cross_entropy(logits, target, 1, 0.0).unwrap();
        let loss = b.mean_all(if is_squared { b.square(terms).unwrap() } else { terms }).unwrap();
        b.output("loss", loss).unwrap();
        b.output("gradient", gradients(&b, loss, &[table]).unwrap()[0].unwrap()).unwrap();
        let graph = optimize(b.finish(), Pass::PIPELINE).unwrap();
        let count = |name: &str| graph.nodes().iter().filter(|node| node.op.name() == name).count();
        assert_eq!(["MatMul", "LinearCrossEntropy", "LinearCrossEntropyGrad"].map(count), [0, losses, 1], "{graph}");
    }
}
