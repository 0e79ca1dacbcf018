//! Processes that work together: starting them, the memory that they share, and their collectives.
//!
//! A [`Group`] is either [spawned](Group::spawn) on this machine, or started by an MPI launcher. Both kinds add numbers
//! in the same order, so they give the same bits.

#![allow(unsafe_code)]
// Other systems have no groups, so there nothing makes what only a group has.
#![cfg_attr(not(unix), allow(dead_code))]

#[cfg(unix)]
mod cores;
mod error;
mod group;
mod launcher;
#[cfg(unix)]
mod local;
#[cfg(unix)]
mod mpi;
#[cfg(unix)]
mod parts;
mod shared;
#[cfg(unix)]
pub mod signals;
#[cfg(unix)]
mod wait;

pub use error::{Error, Result};
pub use group::Group;
pub use launcher::Launcher;
pub use shared::{SharedCounter, SharedFloats};
