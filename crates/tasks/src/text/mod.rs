//! Turning texts into a model's inputs.

mod settings;
mod tokens;

pub use settings::TokenizerSettings;
pub(crate) use tokens::{Role, roles};
pub use tokens::{TextPipeline, Tokenizer};
