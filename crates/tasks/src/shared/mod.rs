//! What several tasks build on: opening a model, reading what came with it, preprocessing, and fitting a head.

pub(crate) mod class_list;
pub(crate) mod decoder;
pub mod examined;
pub mod facts;
pub(crate) mod feed;
pub(crate) mod head;
pub mod head_fit;
pub(crate) mod hidden;
pub mod images;
mod input_scaling;
pub(crate) mod labels;
pub mod maps;
pub mod network;
pub mod opened;
pub(crate) mod own_loss;
pub(crate) mod pooling;
pub mod preprocessing;
pub mod pretrained;
mod recurrent_state;
pub mod scaling;
pub mod scores;
pub(crate) mod table;
pub mod text;
pub(crate) mod ultralytics;
