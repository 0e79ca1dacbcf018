//! A schedule as text.

use std::fmt;

use crate::{Buffer, Kernel, Schedule, View};

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b{}", self.buffer.0)?;
        if self.offset > 0 {
            write!(f, "+{}", self.offset)?;
        }
        write!(f, " {}", self.ty)?;
        match self.packing {
            Some(_) => f.write_str(" packed"),
            None if self.is_row_major() => Ok(()),
            None => write!(f, " by {:?}", self.strides),
        }
    }
}

fn list(views: &[View]) -> String {
    Vec::from_iter(views.iter().map(View::to_string)).join(", ")
}

/// What has been fused into the kernel.
fn fused(kernel: &Kernel) -> Vec<String> {
    match kernel {
        Kernel::Elementwise(chain) => chain.instructions.iter().map(|one| one.op.name().to_owned()).collect(),
        Kernel::MatMul { epilogue, .. } | Kernel::Conv { epilogue, .. } | Kernel::BatchNorm { epilogue, .. } => {
            let named = |operand: Option<usize>, name: &str| operand.map(|_| name.to_owned());
            let terms =
                [named(epilogue.scale, "scale"), named(epilogue.bias, "bias"), named(epilogue.addend, "addend")];
            let gate = epilogue.slope.map(|kind| format!("slope of {kind:?}")).or(named(epilogue.gate, "gate"));
            let rest = [epilogue.activation.map(|kind| format!("{kind:?}")), gate];
            terms.into_iter().chain(rest).flatten().collect()
        }
        Kernel::BatchNormGrad { activation: Some(kind), .. } => vec![format!("{kind:?}")],
        Kernel::Interpret(op) => vec![op.name().to_owned()],
        _ => Vec::new(),
    }
}

/// The buffers outside the arena, the steps, and the outputs. `{:?}` shows all else.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, buffer) in self.buffers.iter().enumerate() {
            match buffer {
                Buffer::Arena { .. } => {}
                Buffer::Input(position) => writeln!(f, "b{id} = input {position}")?,
                Buffer::Parameter { name, .. } => writeln!(f, "b{id} = parameter {name}")?,
                Buffer::Constant { tensor, .. } => writeln!(f, "b{id} = constant {}", tensor.ty())?,
            }
        }
        for step in &self.steps {
            let fused = fused(&step.kernel);
            let fused = if fused.is_empty() { String::new() } else { format!(" ({})", fused.join(", ")) };
            writeln!(f, "{}{fused}: {} -> {}", step.kernel.name(), list(&step.reads), list(&step.writes))?;
        }
        self.graph.outputs().iter().zip(&self.outputs).try_for_each(|((name, _), view)| writeln!(f, "{name} = {view}"))
    }
}
