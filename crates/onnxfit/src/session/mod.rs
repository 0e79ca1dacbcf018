//! Building graphs, and running and training them one step at a time.
//!
//! A [`Builder`] makes an ONNX graph, or adds to a loaded one. A [`Session`] runs or trains it, and returns the values
//! and gradients that are anchored. A [`Harness`] does all that in one call, for tests.
//!
//! ```
//! use onnxfit::session::{Builder, Optimizer, Return, Session, SessionOptions, gradient_of};
//! use onnxfit::{DType, Tensor};
//!
//! let mut b = Builder::new();
//! let x = b.input("x", DType::F32, &[-1]);
//! let target = b.input("target", DType::F32, &[-1]);
//! let slope = b.weight("slope", &Tensor::scalar(0.0f32));
//! let y = b.mul(&x, &slope);
//! b.output(&y);
//! let loss = b.mean_squared_error(&y, &target);
//! b.set_loss(&loss);
//!
//! let options = SessionOptions::new().anchor(gradient_of(&slope), Return::Final);
//! let mut session = Session::training(&b, Optimizer::sgd(0.5), &options)?;
//! let (x, target) = (Tensor::vector(vec![1.0f32, -1.0]), Tensor::vector(vec![3.0f32, -3.0]));
//! let results = session.run(&[("x", &x), ("target", &target)])?;
//! assert_eq!(results["gradient(slope)"].to_vec::<f32>(), [-6.0]);
//! assert_eq!(session.read_weights()?["slope"].to_vec::<f32>(), [3.0]);
//! # Ok::<(), onnxfit::Error>(())
//! ```

mod anchors;
mod builder;
mod engine;
mod export;
mod feed;
mod gradient_check;
mod harness;
mod learner;
mod operator;
mod optimizer;
mod options;
mod shorthands;
mod steps;
mod tracer;
mod weights;

pub use crate::Device;
pub use anchors::{Return, gradient_of};
pub use builder::Builder;
pub use harness::Harness;
pub use learner::{GraphLearner, GraphSnapshot, GraphStats};
pub use operator::{Attribute, Op};
pub use optimizer::Optimizer;
pub use options::{Pass, PassLevel, SessionOptions};
pub use steps::Session;

/// Tensors by name.
pub type Tensors = std::collections::BTreeMap<String, crate::Tensor>;

/// The error for a name that is not among `valid`, which it lists.
fn unknown_name<'a>(kind: &str, name: &str, valid: impl IntoIterator<Item = &'a str>) -> crate::Error {
    let valid: Vec<String> = valid.into_iter().map(|name| format!("`{name}`")).collect();
    let listed =
        if valid.is_empty() { "it has none".to_owned() } else { format!("its {kind}s are {}", valid.join(", ")) };
    crate::Error::input(format!("the model has no {kind} `{name}`; {listed}"))
}
