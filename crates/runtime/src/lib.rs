//! The device seam, and the sessions and parameters above it.
//!
//! A [`Session`] runs [`Program`]s over one store of [`Parameters`]. A program builds a graph for the input shapes
//! that it meets, a [`Device`] compiles that into a plan, and the session keeps the plans that it used last.
//!
//! ```
//! use onnxfit_runtime::{Program, Reference, Session, SessionOptions};
//! use onnxfit_tensor::Tensor;
//!
//! let mut session = Session::new(SessionOptions::new(Reference::default()));
//! session.parameters_mut().insert("total", &Tensor::scalar(0.0f32))?;
//! let add_up = Program::new(|b, inputs| {
//!     let sum = b.sum_all(inputs.get("x")?)?;
//!     let total = b.add(b.parameter("total", b.ty(sum))?, sum)?;
//!     b.update("total", total)?;
//!     Ok(b.output("total", total)?)
//! });
//! session.run(&add_up, &[("x", &Tensor::vector(vec![1.0f32, 2.0]))])?;
//! let outputs = session.run(&add_up, &[("x", &Tensor::vector(vec![4.0f32]))])?;
//! assert_eq!(outputs["total"].to_vec::<f32>(), [7.0]);
//! # Ok::<(), onnxfit_error::Error>(())
//! ```

mod device;
pub mod memory;
mod parameters;
mod profile;
mod program;
mod reference;
mod session;

pub use device::{Device, DeviceBuffer, Executable, Precision, Run};
pub use parameters::Parameters;
pub use profile::{Profile, Roofline, StepTime, Traffic};
pub use program::{Inputs, Outputs, Program};
pub use reference::Reference;
pub use session::{Session, SessionOptions};
