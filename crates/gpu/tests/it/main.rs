//! The GPU back end against the reference interpreter. With no GPU, each test says that it skipped.

#[path = "../../../cpu/tests/it/case.rs"]
mod case;
mod device;
#[path = "../../../cpu/tests/it/graphs.rs"]
mod graphs;
mod harness;
#[path = "../../../cpu/tests/it/language.rs"]
mod language;
#[path = "../../../cpu/tests/it/layers.rs"]
mod layers;
#[path = "../../../cpu/tests/it/primitives.rs"]
mod primitives;
mod shaders;
