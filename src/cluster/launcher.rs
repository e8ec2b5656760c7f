//! Joins the MPI job that a launcher has started this process in.

use std::env;
use std::time::Duration;

use collectives::Network;

/// Slurm sets its variable in a job step, and not for the batch script that starts the step.
const SIZE_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
/// Some launchers set only the rank, and leave the size to be asked for through MPI.
const RANK_VARIABLES: [&str; 2] = ["PMIX_RANK", "PMI_RANK"];

/// Returns `None` if the process is alone.
pub(super) fn join(timeout: Duration) -> Result<Option<Box<dyn Network>>, String> {
    let number = |name: &'static str| Some((name, env::var(name).ok()?.parse::<usize>().ok()?));
    let (launch, sizes) =
        match (SIZE_VARIABLES.into_iter().find_map(number), RANK_VARIABLES.into_iter().find_map(number)) {
            (Some((_, 0 | 1)), _) | (None, None) => return Ok(None),
            (Some((_, size)), _) => (format!("{size} processes were launched"), size..=size),
            (None, Some((name, rank))) => {
                (format!("a launcher has set {name}={rank}"), rank.saturating_add(1)..=usize::MAX)
            }
        };
    let network = start_mpi(timeout).map_err(|cause| format!("{launch}: {cause}"))?;
    if !sizes.contains(&network.size()) {
        return Err(format!("{launch}, but MPI joined {}; srun needs --mpi=pmix", network.size()));
    }
    Ok(Some(network))
}

#[cfg(feature = "mpi")]
use collectives_mpi::start as start_mpi;

#[cfg(not(feature = "mpi"))]
fn start_mpi(_: Duration) -> Result<Box<dyn Network>, String> {
    Err("this build of Helio cannot join them; build it with `--features mpi`".into())
}
