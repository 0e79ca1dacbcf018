//! Noticing an MPI launcher on Windows, whose ranks cannot be joined, and would otherwise each train alone.

use std::env;
use std::time::Duration;

use crate::group::{Rank, Transport};
use crate::{Error, Result};

/// What Microsoft's or Intel's `mpiexec` has told this process.
pub(crate) struct Job {
    rank: usize,
}

impl Job {
    pub fn of_this_process() -> Option<Self> {
        let number = |variable: &str| env::var(variable).ok()?.parse::<usize>().ok();
        let is_alone = number("PMI_SIZE")? < 2 || env::var("ONNXFIT_MPI_LIBRARY").is_ok_and(|name| name == "none");
        (!is_alone).then(|| Self { rank: number("PMI_RANK").unwrap_or(0) })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Another process's environment is not to be had, so a script cannot be told from the launcher.
    pub fn is_in_script(&self) -> bool {
        false
    }

    pub fn join(&self, _timeout: Duration) -> Result<(Rank, Box<dyn Transport>)> {
        Err(Error::Unsupported(
            "MPI is not supported on Windows; use --workers, or set ONNXFIT_MPI_LIBRARY=none to run each rank alone",
        ))
    }
}
