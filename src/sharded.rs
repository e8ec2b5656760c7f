//! Modules over whole arrays with shardings, which Helio divides among devices.

use hlo_ir::sharding::{PortTiles, Tiles};
use spmd::{OpenPorts, PartitionError, Partitioned};

use crate::{
    Argument, Buffer, BufferError, Cluster, Error, ErrorKind, Executable, ExecuteError, ExecuteOptions, Participant,
    Signature,
};

pub(crate) fn failed(error: PartitionError) -> Error {
    match error {
        PartitionError::Unsupported { .. } => Error::new(ErrorKind::Unsupported, error),
        _ => Error::invalid(error),
    }
}

/// Returns the program of one device, and a warning for each array that every device must gather.
pub(crate) fn partition_if_needed(module: hlo_ir::Module) -> Result<(hlo_ir::Module, Vec<String>), Error> {
    if !hlo_ir::needs_partitioning(&module) {
        return Ok((module, Vec::new()));
    }
    let Partitioned { module, gathers } = spmd::partition(&module, &OpenPorts::default()).map_err(failed)?;
    gathers.iter().for_each(|gather| tracing::warn!("{gather}"));
    Ok((module, gathers.iter().map(ToString::to_string).collect()))
}

/// Copies the tile of `partition` out of the bytes of the whole array, and reads no others.
pub(crate) fn cut_tile(tiles: &Tiles, partition: usize, whole: &[u8]) -> Result<Buffer, BufferError> {
    let mut part = Buffer::zeroed(tiles.part())?;
    let bytes = part.as_bytes_mut();
    tiles.for_runs(partition, |run, start| bytes[start..][..run.len()].copy_from_slice(&whole[run]));
    Ok(part)
}

/// The inverse of [`cut_tile`]. Of the partitions that have the same tile, only the first counts.
pub(crate) fn paste_tile(tiles: &Tiles, partition: usize, part: &[u8], whole: &mut [u8]) {
    if !tiles.of_partitions()[..partition].contains(&tiles.of_partitions()[partition]) {
        tiles.for_runs(partition, |run, start| whole[run.clone()].copy_from_slice(&part[start..][..run.len()]));
    }
}

/// If Helio has partitioned the program, makes it take and return whole arrays. Replicas each have their own, so such a
/// program stays that of one device.
pub(crate) fn with_whole_arrays(executable: Box<dyn Executable>) -> Box<dyn Executable> {
    let signature = executable.signature();
    match signature.tiles().filter(|_| signature.num_replicas() == 1).cloned() {
        Some(tiles) => {
            let (signature, cluster) = (signature.whole().into_owned(), Cluster::local(Cluster::DEFAULT_TIMEOUT));
            Box::new(AllPartitions { one: executable, signature, tiles, cluster })
        }
        None => executable,
    }
}

/// Runs every partition on a thread of this process.
struct AllPartitions {
    one: Box<dyn Executable>,
    signature: Signature,
    tiles: PortTiles,
    cluster: Cluster,
}

/// Lets an execution's own error pass through [`Cluster::run`].
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Failure(ExecuteError);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(ExecuteError::Backend(error.into()))
    }
}

impl executable::Sealed for AllPartitions {}

impl Executable for AllPartitions {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn temp_bytes(&self) -> usize {
        self.one.temp_bytes().saturating_mul(self.one.signature().num_partitions())
    }

    fn execute(&self, arguments: Vec<Argument<'_>>, options: &ExecuteOptions) -> Result<Vec<Buffer>, ExecuteError> {
        self.signature.check_arguments(arguments.iter().map(Argument::shape))?;
        let whole = arguments.iter().enumerate().map(|(parameter, argument)| argument.host_buffer(parameter));
        let (whole, count) = (whole.collect::<Result<Vec<_>, _>>()?, self.one.signature().num_partitions());
        let run = |participant: &Participant| {
            let parts = self.tiles.parameters.iter().zip(&whole);
            let parts =
                parts.map(|(tiles, array)| cut_tile(tiles, participant.device(), array.as_bytes()).map(Argument::from));
            self.one.execute(parts.collect::<Result<_, _>>()?, &participant.options(options.clone()))
        };
        let parts = self.cluster.run(count, vec![(); count], |participant, ()| run(participant).map_err(Failure));
        let parts = parts.map_err(|Failure(error)| error)?;
        let join = |(position, tiles): (usize, &Tiles)| {
            let mut array = Buffer::zeroed(tiles.whole().clone())?;
            for (partition, results) in parts.iter().enumerate() {
                paste_tile(tiles, partition, results[position].as_bytes(), array.as_bytes_mut());
            }
            Ok(array)
        };
        self.tiles.results.iter().enumerate().map(join).collect()
    }
}
