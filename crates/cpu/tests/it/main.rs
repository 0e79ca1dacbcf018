//! The CPU back end against the reference interpreter, and the session's own promises.

mod case;
mod graphs;
mod harness;
mod language;
mod layers;
mod primitives;
mod session;
