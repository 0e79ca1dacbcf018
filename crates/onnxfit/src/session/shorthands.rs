//! Common operators and losses, spelled so that they hold in every opset.

use onnxfit_graph::IGNORED_TARGET;

use super::{Builder, Op};

impl Builder {
    /// `left + right`, with broadcasting.
    pub fn add(&mut self, left: &str, right: &str) -> String {
        self.op("Add", &[left, right])
    }

    /// `left - right`, with broadcasting.
    pub fn sub(&mut self, left: &str, right: &str) -> String {
        self.op("Sub", &[left, right])
    }

    /// `left * right`, element by element and with broadcasting.
    pub fn mul(&mut self, left: &str, right: &str) -> String {
        self.op("Mul", &[left, right])
    }

    /// The matrix product.
    pub fn matmul(&mut self, left: &str, right: &str) -> String {
        self.op("MatMul", &[left, right])
    }

    /// `max(x, 0)`.
    pub fn relu(&mut self, x: &str) -> String {
        self.op("Relu", &[x])
    }

    /// The mean squared difference of two values of the same shape.
    pub fn mean_squared_error(&mut self, prediction: &str, target: &str) -> String {
        let difference = self.sub(prediction, target);
        let terms = self.mul(&difference, &difference);
        self.mean_loss(&terms, prediction, target)
    }

    /// The mean absolute difference of two values of the same shape.
    pub fn mean_absolute_error(&mut self, prediction: &str, target: &str) -> String {
        let difference = self.sub(prediction, target);
        let terms = self.op("Abs", &[&difference]);
        self.mean_loss(&terms, prediction, target)
    }

    /// The mean binary cross-entropy of logits against probabilities of the same shape.
    pub fn binary_cross_entropy(&mut self, logits: &str, target: &str) -> String {
        let (softplus, product) = (self.op("Softplus", &[logits]), self.mul(logits, target));
        let terms = self.sub(&softplus, &product);
        self.mean_loss(&terms, logits, target)
    }

    /// The mean cross-entropy of `[N, C, ...]` logits against `[N, ...]` integer labels. The label -100 is ignored.
    pub fn cross_entropy(&mut self, logits: &str, labels: &str) -> String {
        self.op(
            Op::new("SoftmaxCrossEntropyLoss").with("ignore_index", IGNORED_TARGET).named("loss"),
            &[logits, labels],
        )
    }

    fn mean_loss(&mut self, terms: &str, prediction: &str, target: &str) -> String {
        let loss = self.op(Op::new("ReduceMean").with("keepdims", 0).named("loss"), &[terms]);
        self.compared.insert(loss.clone(), [prediction, target].map(str::to_owned));
        loss
    }
}
