//! The built-in hooks. Each can also be read from a configuration, through [`HookRegistry`](crate::HookRegistry).

mod intervals;
mod log;
mod metrics_log;
mod progress_bar;
mod schedule;
mod stopping;
mod tensorboard;

pub use intervals::{Checkpoints, Evaluate, Interval, LossReports};
pub use metrics_log::MetricsLog;
pub use progress_bar::{ProgressBar, print_above_progress};
pub use schedule::{LearningRate, Schedule};
pub use stopping::{EarlyStopping, TimeLimit};
pub use tensorboard::TensorBoard;

pub use crate::report::Report;

/// The priority of the hook that sets the learning rate. A hook with the default of 0 can then adjust it.
pub const SCHEDULE_PRIORITY: i32 = -100;
/// The priority of the hooks that only record and show what others have done.
pub const LOG_PRIORITY: i32 = 100;
