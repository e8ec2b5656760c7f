//! The calls of MPI that are used, with their errors as text.

use std::ffi::{CStr, c_int};
use std::ptr;

use collectives::{Pattern, reserve};

use crate::abi::{Api, Handle, Status, THREAD_MULTIPLE, THREAD_SERIALIZED};

/// A message's own header says which devices it is between, so there are only these two tags. The standard requires
/// `MPI_TAG_UB` to be at least 32,767.
const MESSAGE_TAG: c_int = 0;
const TEAM_TAG: c_int = 1;

/// At least the `MPI_MAX_ERROR_STRING` of either family.
const MAX_ERROR_BYTES: usize = 1024;

/// The right to call MPI, which one thread has at a time. That costs MPI less than `MPI_THREAD_MULTIPLE`.
pub(crate) struct Library<H> {
    api: Api<H>,
    /// A copy of `MPI_COMM_WORLD`, so that Helio's messages never meet those of another user of MPI in this process.
    world: H,
    /// The communicator and the size of each team.
    teams: Vec<(H, usize)>,
    /// Whoever has started MPI ends it.
    is_ours: bool,
}

/// An operation that MPI has started.
pub(crate) struct Request<H>(H);

fn int(value: usize) -> Result<c_int, String> {
    value.try_into().map_err(|_| format!("{value} is too large for MPI"))
}

impl<H: Handle> Library<H> {
    /// Starts MPI, or joins it if another library, such as mpi4py, has. This waits for all ranks.
    pub(crate) fn start(api: Api<H>) -> Result<Self, String> {
        let (mut has_started, mut has_ended, mut level, mut world) = (0, 0, 0, H::default());
        // SAFETY: these two may be called at any time.
        unsafe { ((api.initialized)(&mut has_started), (api.finalized)(&mut has_ended)) };
        if has_ended != 0 {
            return Err("MPI has been started and ended in this process before".into());
        }
        let mut this = Self { api, world, teams: Vec::new(), is_ours: has_started == 0 };
        let Api { ref constants, init_thread, query_thread, comm_dup, comm_set_errhandler, .. } = this.api;
        if this.is_ours {
            // SAFETY: MPI has not been started, and takes null for the command line.
            if unsafe { init_thread(ptr::null_mut(), ptr::null_mut(), THREAD_SERIALIZED, &mut level) } != 0 {
                return Err("MPI_Init_thread failed".into());
            }
            if level < THREAD_SERIALIZED {
                return Err("this MPI lacks MPI_THREAD_SERIALIZED".into());
            }
        } else {
            // SAFETY: MPI is running, and any thread may ask this.
            this.check(unsafe { query_thread(&mut level) })?;
            if level < THREAD_MULTIPLE {
                return Err("MPI has been started in this process before, and without MPI_THREAD_MULTIPLE".into());
            }
        }
        // SAFETY: MPI is running and allows calls from this thread, and the handles are its own.
        unsafe {
            this.check(comm_dup(constants.world, &mut world))?;
            this.check(comm_set_errhandler(world, constants.errors_return))?;
            // An error that belongs to no communicator goes to this one's handler, which would end the process.
            if this.is_ours {
                this.check(comm_set_errhandler(constants.world, constants.errors_return))?;
            }
        }
        this.world = world;
        Ok(this)
    }

    /// Ends MPI, unless another library has started it. This waits for all ranks.
    pub(crate) fn finalize(self) {
        if self.is_ours {
            // SAFETY: this was the only right to call MPI.
            unsafe { (self.api.finalize)() };
        }
    }

    fn check(&self, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut length) = ([0u8; MAX_ERROR_BYTES + 1], 0);
        // SAFETY: the buffer has the size that MPI asks for.
        unsafe { (self.api.error_string)(code, text.as_mut_ptr().cast(), &mut length) };
        Err(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub(crate) fn rank_and_size(&self) -> Result<(usize, usize), String> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the communicator is live.
        unsafe {
            self.check((self.api.comm_rank)(self.world, &mut rank))?;
            self.check((self.api.comm_size)(self.world, &mut size))?;
        }
        Ok((rank as usize, size as usize))
    }

    /// Makes the communicator of the next team. This waits for its other ranks.
    pub(crate) fn form_team(&mut self, ranks: &[usize]) -> Result<(), String> {
        let ranks = ranks.iter().copied().map(int).collect::<Result<Vec<_>, _>>()?;
        let (api, [mut everyone, mut members, mut team]) = (&self.api, [H::default(); 3]);
        // SAFETY: each handle is live when it is used, and the list has the stated length.
        unsafe {
            self.check((api.comm_group)(self.world, &mut everyone))?;
            self.check((api.group_incl)(everyone, int(ranks.len())?, ranks.as_ptr(), &mut members))?;
            self.check((api.comm_create_group)(self.world, members, TEAM_TAG, &mut team))?;
            self.check((api.comm_set_errhandler)(team, api.constants.errors_return))?;
            self.check((api.group_free)(&mut members))?;
            self.check((api.group_free)(&mut everyone))?;
        }
        self.teams.push((team, ranks.len()));
        Ok(())
    }

    fn request(&self, start: impl FnOnce(&mut H) -> c_int) -> Result<Request<H>, String> {
        let mut handle = H::default();
        self.check(start(&mut handle)).map(|()| Request(handle))
    }

    /// # Safety
    /// `bytes` are not changed or freed until the request has ended.
    pub(crate) unsafe fn send(&mut self, rank: usize, bytes: &[u8]) -> Result<Request<H>, String> {
        let (count, rank, byte) = (int(bytes.len())?, int(rank)?, self.api.constants.byte);
        // SAFETY: the caller vouches for the memory.
        self.request(|handle| unsafe {
            (self.api.isend)(bytes.as_ptr(), count, byte, rank, MESSAGE_TAG, self.world, handle)
        })
    }

    /// Returns the sender and the size of a message that has begun to arrive, if there is one. Like any call, this also
    /// moves all other operations on.
    pub(crate) fn probe(&mut self) -> Result<Option<(usize, usize)>, String> {
        let (api, mut has_come, mut count, mut status) = (&self.api, 0, 0, Status::default());
        // SAFETY: the communicator is live.
        self.check(unsafe {
            (api.iprobe)(api.constants.any_source, MESSAGE_TAG, self.world, &mut has_come, &mut status)
        })?;
        if has_come == 0 {
            return Ok(None);
        }
        // SAFETY: the probe has filled in the status.
        self.check(unsafe { (api.get_count)(&status, api.constants.byte, &mut count) })?;
        Ok(Some((status.0[api.constants.source_word] as usize, count as usize)))
    }

    /// Starts to receive the message that has just been probed, into the spare room of a new vector.
    ///
    /// # Safety
    /// The vector is not used or dropped until the request has ended.
    pub(crate) unsafe fn receive(&mut self, rank: usize, size_bytes: usize) -> Result<(Request<H>, Vec<u8>), String> {
        let (mut bytes, count, rank, byte) =
            (reserve(size_bytes)?, int(size_bytes)?, int(rank)?, self.api.constants.byte);
        // SAFETY: the vector has room for the message, and the caller vouches for the rest.
        let request = self.request(|handle| unsafe {
            (self.api.irecv)(bytes.as_mut_ptr(), count, byte, rank, MESSAGE_TAG, self.world, handle)
        });
        Ok((request?, bytes))
    }

    /// # Safety
    /// As for [`Network::start_collective`](collectives::Network::start_collective).
    pub(crate) unsafe fn collective(
        &mut self,
        team: usize,
        pattern: Pattern,
        input: *const [u8],
        output: *mut [u8],
    ) -> Result<Request<H>, String> {
        let (api, byte, (team, size)) = (&self.api, self.api.constants.byte, self.teams[team]);
        let (from, to, whole, block) = (input.cast(), output.cast(), int(output.len())?, int(output.len() / size)?);
        // SAFETY: the caller vouches for the memory.
        self.request(|handle| unsafe {
            match pattern {
                Pattern::AllGather => (api.iallgather)(from, block, byte, to, block, byte, team, handle),
                Pattern::AllToAll => (api.ialltoall)(from, block, byte, to, block, byte, team, handle),
                Pattern::Broadcast => (api.ibcast)(to, whole, byte, 0, team, handle),
                Pattern::Permute => unreachable!("a permute is sent as messages"),
            }
        })
    }

    /// Starts to find the bits that any rank of a team has set.
    ///
    /// # Safety
    /// The two slices have one size, and are not used or freed until the request has ended.
    pub(crate) unsafe fn union(&mut self, team: usize, own: &[u8], union: &mut [u8]) -> Result<Request<H>, String> {
        let (constants, count, team) = (&self.api.constants, int(own.len())?, self.teams[team].0);
        let (from, to) = (own.as_ptr(), union.as_mut_ptr());
        // SAFETY: the caller vouches for the memory.
        self.request(|handle| unsafe {
            (self.api.iallreduce)(from, to, count, constants.byte, constants.bitwise_or, team, handle)
        })
    }

    /// Returns the request again unless it has ended.
    pub(crate) fn test(&mut self, mut request: Request<H>) -> Result<Option<Request<H>>, String> {
        let mut has_ended = 0;
        // SAFETY: the request is live, since one that has ended or failed is not returned.
        self.check(unsafe { (self.api.test)(&mut request.0, &mut has_ended, &mut Status::default()) })?;
        Ok((has_ended == 0).then_some(request))
    }
}
