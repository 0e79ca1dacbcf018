//! Plans, back ends and sessions of onnxfit.
//!
//! A [`Session`] runs [`Program`]s over one store of [`Parameters`]. A program builds a graph for the input shapes
//! that it meets, a back end compiles that into a plan, and the session keeps the plans that it used last.
//!
//! ```
//! use onnxfit_runtime::{Program, Session, SessionOptions};
//! use onnxfit_tensor::Tensor;
//!
//! let mut session = Session::new(SessionOptions::default())?;
//! session.parameters_mut().insert("total", &Tensor::scalar(0.0f32))?;
//! let add_up = Program::new(|b, inputs| {
//!     let sum = b.sum_all(inputs[0].1)?;
//!     let total = b.add(b.parameter("total", b.ty(sum))?, sum)?;
//!     b.update("total", total)?;
//!     Ok(b.output("total", total)?)
//! });
//! session.run(&add_up, &[("x", &Tensor::vector(vec![1.0f32, 2.0]))])?;
//! let outputs = session.run(&add_up, &[("x", &Tensor::vector(vec![4.0f32]))])?;
//! assert_eq!(outputs["total"].to_vec::<f32>(), [7.0]);
//! # Ok::<(), onnxfit_runtime::Error>(())
//! ```

mod backend;
mod cpu;
mod error;
pub mod memory;
mod packing;
mod parameters;
mod profile;
mod reference;
mod schedule;
mod session;

pub use error::{BoxedError, Error, Result};
pub use onnxfit_kernels::Isa;
pub use parameters::Parameters;
pub use profile::{Profile, StepTime};
pub use session::{Device, Outputs, Precision, Program, Session, SessionOptions};
