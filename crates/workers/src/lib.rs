//! Processes that work together: starting them, the memory that they share, and their collectives.
//!
//! A [`Group`] is either [spawned](Group::spawn) on this machine, or started by an MPI launcher. Both kinds add numbers
//! in the same order, so they give the same bits.

#![allow(unsafe_code)]

mod cores;
mod error;
mod group;
mod launcher;
mod local;
#[cfg_attr(windows, path = "mpi/windows.rs")]
mod mpi;
mod parts;
mod shared;
#[cfg_attr(unix, path = "signals/unix.rs")]
#[cfg_attr(windows, path = "signals/windows.rs")]
pub mod signals;
mod wait;

pub use error::{Error, Result};
pub use group::Group;
pub use launcher::Launcher;
pub use shared::{SharedCounter, SharedFloats};
