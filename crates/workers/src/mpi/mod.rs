//! Collectives through the system's MPI, which is loaded only under a launcher.

mod library;
mod world;

use std::env;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::group::{Rank, Transport};
use crate::{Error, Result};
use library::{Family, Library};
use world::World;

/// Names the library to load, in place of the usual names. `none` runs alone, as in a shell that `srun` started.
const LIBRARY_VARIABLE: &str = "ONNXFIT_MPI_LIBRARY";

/// The libraries that are tried, in order. Cray names its own after the compiler, and keeps `libmpich.so` beside them.
#[cfg(not(target_os = "macos"))]
const USUAL_LIBRARIES: [&str; 12] = [
    "libmpi.so",
    "libmpi.so.40",
    "libmpi.so.12",
    "libmpich.so.12",
    "libmpich.so",
    "libmpi_cray.so.12",
    "libmpi_gnu.so.12",
    "libmpi_gnu_123.so.12",
    "libmpi_gnu_112.so.12",
    "libmpi_gnu_91.so.12",
    "libmpi_abi.so.1",
    "libmpi_abi.so",
];
/// The loader does not search the folders of Homebrew and MacPorts.
#[cfg(target_os = "macos")]
const USUAL_LIBRARIES: [&str; 4] =
    ["libmpi.dylib", "/opt/homebrew/lib/libmpi.dylib", "/usr/local/lib/libmpi.dylib", "/opt/local/lib/libmpi.dylib"];
/// Variables that give a rank's number, from launchers that may not say how many there are. The last two are Cray's.
const RANK_VARIABLES: [&str; 8] = [
    "PMIX_RANK",
    "PMI_RANK",
    "PMI_ID",
    "MV2_COMM_WORLD_RANK",
    "MVP_COMM_WORLD_RANK",
    "MPIRUN_RANK",
    "PALS_RANKID",
    "ALPS_APP_PE",
];

/// What a launcher has told this process.
pub(crate) struct Job {
    /// The variable that gave the launcher away.
    sign: &'static str,
    /// The family that the launcher works with, if it is only one.
    family: Option<Family>,
    ranks: Option<usize>,
}

fn number(variable: &str) -> Option<usize> {
    env::var(variable).ok()?.parse().ok()
}

impl Job {
    /// The job that this process is one of several ranks of, if any.
    pub fn of_this_process() -> Option<Self> {
        if env::var(LIBRARY_VARIABLE).is_ok_and(|name| name == "none") {
            return None;
        }
        // Another launcher may be at work inside a Slurm step of one task.
        let is_one_of_several =
            number("PMI_ID").is_some() || RANK_VARIABLES.into_iter().filter_map(number).max() > Some(0);
        let (sign, family, ranks) = if let Some(ranks) = number("OMPI_COMM_WORLD_SIZE") {
            ("OMPI_COMM_WORLD_SIZE", Some(Family::OpenMpi), Some(ranks))
        } else if let Some(ranks) = number("PMI_SIZE") {
            // Slurm speaks this protocol to either family. Only MPICH's own launcher counts the local ranks.
            let is_slurm = number("SLURM_STEP_ID").is_some() && number("MPI_LOCALNRANKS").is_none();
            ("PMI_SIZE", (!is_slurm).then_some(Family::Mpich), Some(ranks))
        } else if let Some((sign, ranks)) =
            ["MV2_COMM_WORLD_SIZE", "MVP_COMM_WORLD_SIZE"].into_iter().find_map(|name| Some((name, number(name)?)))
        {
            (sign, Some(Family::Mpich), Some(ranks))
        } else if let Some(ranks) = number("SLURM_STEP_NUM_TASKS").filter(|&tasks| tasks > 1 || !is_one_of_several) {
            // SLURM_NTASKS would not do: it is also set in a batch script, which is a single process.
            ("SLURM_STEP_NUM_TASKS", None, Some(ranks))
        } else {
            let sign = RANK_VARIABLES.into_iter().find(|name| number(name).is_some());
            (sign.or(number("SLURM_PROCID").filter(|&rank| rank > 0).map(|_| "SLURM_PROCID"))?, None, None)
        };
        ranks.is_none_or(|ranks| ranks > 1).then_some(Self { sign, family, ranks })
    }

    /// This process's rank, as the launcher's variables give it.
    pub fn rank(&self) -> usize {
        ["OMPI_COMM_WORLD_RANK"].into_iter().chain(RANK_VARIABLES).chain(["SLURM_PROCID"]).find_map(number).unwrap_or(0)
    }

    /// Whether the launcher started a script, which then started this process. Other ranks may be doing anything.
    ///
    /// A script has the launcher's variables itself. So has a wrapper such as `time`, but its arguments end in ours.
    pub fn is_in_script(&self) -> bool {
        let read = |process: &str, file: &str| std::fs::read(format!("/proc/{process}/{file}")).unwrap_or_default();
        let parent = std::os::unix::process::parent_id().to_string();
        let sign = format!("{}=", self.sign);
        let has_sign =
            read(&parent, "environ").split(|&byte| byte == 0).any(|entry| entry.starts_with(sign.as_bytes()));
        has_sign && !read(&parent, "cmdline").ends_with(&read("self", "cmdline"))
    }

    pub fn join(&self, timeout: Duration) -> Result<(Rank, Box<dyn Transport>)> {
        static IS_JOINED: AtomicBool = AtomicBool::new(false);
        if IS_JOINED.swap(true, Ordering::Relaxed) {
            return Err(Error::Unsupported("a process can take part in only one MPI run"));
        }
        let library = self.load()?;
        let (rank, world): (_, Box<dyn Transport>) = match library.family() {
            _ if library.has_standard_abi() => {
                World::join(library.standard()?, timeout).map(|world| (world.rank, Box::new(world) as _))?
            }
            Family::Mpich => World::join(library.mpich()?, timeout).map(|world| (world.rank, Box::new(world) as _))?,
            Family::OpenMpi => {
                World::join(library.open_mpi()?, timeout).map(|world| (world.rank, Box::new(world) as _))?
            }
        };
        // A library that cannot talk to the launcher makes each process a job of its own.
        if self.ranks.map_or(rank.count == 1 && !self.may_be_alone(&library), |ranks| ranks != rank.count) {
            return Err(self.refusal(&format!("{} sees a job of {}", library.name(), rank.count)));
        }
        Ok((rank, world))
    }

    /// Cray's launchers do not say how many ranks there are, and are how even a lone process reaches a compute node.
    /// Cray's own library can be believed on that.
    fn may_be_alone(&self, library: &Library) -> bool {
        library.is_crays() && RANK_VARIABLES.into_iter().filter_map(number).all(|rank| rank == 0)
    }

    fn load(&self) -> Result<Library> {
        let names = env::var(LIBRARY_VARIABLE).map_or(USUAL_LIBRARIES.map(String::from).into(), |name| vec![name]);
        let mut causes = Vec::new();
        for name in &names {
            match Library::open(name) {
                Ok(library) if self.family.is_none_or(|family| family == library.family()) => return Ok(library),
                Ok(library) => causes.push(format!("{name} is {}, unlike the launcher", library.family())),
                Err(cause) => causes.push(cause),
            }
        }
        Err(self.refusal(&format!("no MPI library can be used ({})", causes.join("; "))))
    }

    fn refusal(&self, cause: &str) -> Error {
        let ranks = self.ranks.map_or("several".into(), |ranks| ranks.to_string());
        Error::Mpi(format!(
            "{} says that this is one of {ranks} ranks, but {cause}. Put the launcher's own library on the library \
             path, or name it in {LIBRARY_VARIABLE}; srun may also need --mpi=pmix or --mpi=pmi2. To run alone, set it to `none`",
            self.sign
        ))
    }
}
