//! NCCL 2.26's sends and receives between the GPUs of this process, on communicators that do not block.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};

use gpu_runtime::device::{DeviceError, Message, Stream};

use crate::export;
use crate::state::{Failure, Handle, Objects, Out, Result, State, require};
use crate::streams::Work;

const INVALID_ARGUMENT: i32 = 4;
const INVALID_USAGE: i32 = 5;
const IN_PROGRESS: i32 = 7;

#[repr(C)]
struct UniqueId([u8; 128]);

#[repr(C)]
struct Config {
    size_bytes: usize,
    magic: u32,
    _version: u32,
    is_blocking: i32,
    _tuning: [i32; 3],
    _network_name: usize,
    _split_share: i32,
    traffic_class: i32,
}

#[derive(Clone, Copy)]
struct Rank {
    clique: usize,
    rank: usize,
    /// Whether the caller has seen the last call complete.
    is_ready: bool,
}

#[derive(Default)]
pub(crate) struct Network {
    ranks: Objects<Rank>,
    /// For each id, the GPU of each rank that has joined.
    cliques: Vec<Vec<Option<usize>>>,
    /// The messages on their way, by clique, sender and receiver.
    mail: HashMap<[usize; 3], VecDeque<Vec<u8>>>,
}

/// One group of calls, which is one kernel.
#[derive(Clone, Default)]
pub(crate) struct Exchange {
    communicator: Handle,
    stream: Handle,
    clique: usize,
    rank: usize,
    sends: Vec<Message>,
    receives: Vec<Message>,
}

thread_local! {
    static GROUP: RefCell<Option<Exchange>> = const { RefCell::new(None) };
}

impl Network {
    /// Returns whether every message has arrived.
    pub(crate) fn progress(
        &mut self,
        exchange: &mut Exchange,
        engine: &mut dyn Stream,
    ) -> std::result::Result<bool, DeviceError> {
        for Message { peer, address, size_bytes } in exchange.sends.drain(..) {
            let bytes =
                self.mail.entry([exchange.clique, exchange.rank, peer]).or_default().push_back_mut(vec![0; size_bytes]);
            // SAFETY: the simulator checks every address.
            unsafe { engine.download(address, bytes) }?;
        }
        while let Some(&Message { peer, address, size_bytes }) = exchange.receives.first() {
            let Some(bytes) = self.mail.entry([exchange.clique, peer, exchange.rank]).or_default().pop_front() else {
                return Ok(false);
            };
            if bytes.len() != size_bytes {
                return Err(DeviceError::Failed("a send and its receive differ in size".into()));
            }
            // SAFETY: as above.
            unsafe { engine.upload(&bytes, address) }?;
            exchange.receives.remove(0);
        }
        Ok(true)
    }
}

/// Adds a message to this thread's group.
fn post(
    state: &mut State,
    [communicator, stream]: [Handle; 2],
    data_type: i32,
    add: impl FnOnce(&mut Exchange),
) -> Result {
    let gpu = state.current()?;
    let Rank { clique, rank, is_ready } = *state.nccl.ranks.get(gpu, communicator)?;
    require(is_ready, INVALID_ARGUMENT, "the communicator's last call must be known to have completed")?;
    require(data_type == 1, INVALID_ARGUMENT, "only bytes are modelled")?;
    GROUP.with_borrow_mut(|group| {
        let exchange =
            group.as_mut().ok_or(Failure::BrokenRule(INVALID_USAGE, "a call outside a group may deadlock"))?;
        (exchange.communicator, exchange.stream, exchange.clique, exchange.rank) = (communicator, stream, clique, rank);
        add(exchange);
        Ok(())
    })
}

export! {
    fn ncclGetVersion(_, version: Out<i32>) {
        version.set(22602)
    }

    fn ncclGetUniqueId(state, id: Out<UniqueId>) {
        let mut bytes = [0xa5; 128];
        bytes[120..].copy_from_slice(&state.nccl.cliques.len().to_le_bytes());
        state.nccl.cliques.push(Vec::new());
        id.set(UniqueId(bytes))
    }

    fn ncclCommInitRankConfig(state, communicator: Out<Handle>, count: i32, id: UniqueId, rank: i32, config: *const Config) {
        // SAFETY: the caller passes a configuration.
        let (gpu, config) = (state.current()?, unsafe { &*config });
        let is_initialized = config.magic == 0xcafe_beef && config.size_bytes == size_of::<Config>();
        require(is_initialized && config.is_blocking == 0, INVALID_ARGUMENT, "only a configuration that does not block is modelled")?;
        require(config.traffic_class == i32::MIN, INVALID_ARGUMENT, "the traffic class must be left undefined")?;
        let (clique, rank) = (usize::from_le_bytes(*id.0.last_chunk().expect("it is long enough")), rank as usize);
        let gpus = state.nccl.cliques.get_mut(clique).ok_or(Failure::BrokenRule(INVALID_ARGUMENT, "the id must be NCCL's"))?;
        gpus.resize(count as usize, None);
        let is_free = gpus.get(rank) == Some(&None) && !gpus.contains(&Some(gpu));
        require(is_free, INVALID_USAGE, "each rank needs a number and a GPU of its own")?;
        gpus[rank] = Some(gpu);
        communicator.set(state.nccl.ranks.add(gpu, Rank { clique, rank, is_ready: false }))?;
        Err(Failure::Status(IN_PROGRESS))
    }

    fn ncclCommGetAsyncError(state, communicator: Handle, status: Out<i32>) {
        let gpu = state.current()?;
        let rank = state.nccl.ranks.get(gpu, communicator)?;
        rank.is_ready = !state.nccl.cliques[rank.clique].contains(&None);
        status.set(if rank.is_ready { 0 } else { IN_PROGRESS })
    }

    fn ncclGroupStart(_) {
        require(GROUP.replace(Some(Exchange::default())).is_none(), INVALID_USAGE, "nested groups are not modelled")
    }

    fn ncclSend(state, address: u64, size_bytes: usize, data_type: i32, peer: i32, communicator: Handle, stream: Handle) {
        let message = Message { peer: peer as usize, address, size_bytes };
        post(state, [communicator, stream], data_type, |exchange| exchange.sends.push(message))
    }

    fn ncclRecv(state, address: u64, size_bytes: usize, data_type: i32, peer: i32, communicator: Handle, stream: Handle) {
        let message = Message { peer: peer as usize, address, size_bytes };
        post(state, [communicator, stream], data_type, |exchange| exchange.receives.push(message))
    }

    fn ncclGroupEnd(state) {
        let exchange = GROUP.take().ok_or(Failure::BrokenRule(INVALID_USAGE, "a group must be open"))?;
        let gpu = state.current()?;
        state.nccl.ranks.get(gpu, exchange.communicator)?.is_ready = false;
        state.enqueue(exchange.stream, Work::Exchange(exchange))?;
        Err(Failure::Status(IN_PROGRESS))
    }

    fn ncclCommFinalize(state, communicator: Handle) {
        let gpu = state.current()?;
        state.nccl.ranks.get(gpu, communicator)?.is_ready = false;
        Err(Failure::Status(IN_PROGRESS))
    }

    fn ncclCommDestroy(state, communicator: Handle) {
        let gpu = state.current()?;
        require(state.nccl.ranks.remove(gpu, communicator)?.is_ready, INVALID_ARGUMENT, "finalizing must have completed")
    }

    fn ncclCommAbort(state, communicator: Handle) {
        let gpu = state.current()?;
        for stream in state.streams.on(gpu) {
            let is_aborted = |work: &Work| matches!(work, Work::Exchange(exchange) if exchange.communicator == communicator);
            state.streams.get(gpu, stream)?.pending.retain(|work| !is_aborted(work));
        }
        state.nccl.ranks.remove(gpu, communicator).map(drop)
    }
}
