//! An exchange as one collective of the network, for a group that has equally many members in each of several processes.
//!
//! The members in one process meet in a *round*. Each copies its input into the round's memory, and the last to arrive
//! starts the network's collective, which has one block for each process. When that has ended, each copies its output
//! out. So the messages between two processes do not grow with the devices in them, and an all-gather brings each piece
//! to a process only once. A process's only member needs no copies if it can leak its memory.
//!
//! Pieces are ordered by *slot*: first by process, then by the members within it. With ranks 0 and 1 holding devices
//! {0, 1} and {2, 3}, the group {0, 2, 1, 3} has the slots 0, 2, 1, 3. Its output is put back in the group's order, so
//! the kernel that sums the pieces never learns how they travelled.

use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Release};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::{mem, ptr};

use executable::{CollectiveError, Communicator, Exchange, Leakable, Pattern};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::layout::Seat;
use crate::messages::Mismatch;
use crate::staging::{Pool, Staging};
use crate::wait::Pending;
use crate::{Endpoint, Job, Layout, MAX_TRANSFER_BYTES, Ticket, lock};

/// MPICH has about 2,000 communicators. A process that would need more than this sends messages instead.
const MAX_TEAMS: usize = 1024;

/// Two devices that exchange at most this much just send each other a message. Starting a collective takes longer.
const MAX_PAIR_MESSAGE_BYTES: usize = 4 << 10;

const FORMING: &str = "connecting the groups of the collectives";

/// The teams of a process, and the lists of groups for which they have been formed.
#[derive(Default)]
pub(crate) struct Teams {
    by_members: Mutex<FxHashMap<Vec<Seat>, Arc<Team>>>,
    preparations: Mutex<FxHashMap<u64, Arc<Preparation>>>,
    staging: Pool,
}

#[derive(Default)]
struct Preparation {
    arrived: Mutex<usize>,
    is_done: AtomicBool,
}

/// The processes of one group. Two groups never share a team, because they may run in a different order in each process.
struct Team {
    number: usize,
    /// The slot of each member.
    slots: Vec<usize>,
    members_per_rank: usize,
    has_root: bool,
    rounds: Mutex<Rounds>,
}

struct Rounds {
    /// The rounds that some local member has not entered, oldest first.
    open: VecDeque<Arc<Round>>,
    /// For each local member, how many of them it has entered.
    entered: Vec<usize>,
}

/// The ranks of a group in the order of their first members, and the slot of each member, if the group suits a team.
fn arrange(members: &[Seat]) -> Option<(Vec<usize>, Vec<usize>)> {
    let (mut ranks, mut by_rank) = (Vec::new(), FxHashMap::default());
    let place = |seat: &Seat| {
        let (position, count) = by_rank.entry(seat.rank).or_insert_with(|| {
            ranks.push(seat.rank);
            (ranks.len() - 1, 0)
        });
        (*position, mem::replace(count, *count + 1))
    };
    let places: Vec<(usize, usize)> = members.iter().map(place).collect();
    let share = members.len() / ranks.len().max(1);
    let is_even = by_rank.values().all(|&(_, count)| count == share);
    (is_even && ranks.len() > 1).then(|| (ranks, places.iter().map(|(rank, index)| rank * share + index).collect()))
}

fn seats(layout: &Layout, group: &[usize]) -> Vec<Seat> {
    group.iter().map(|&device| layout.seats[device]).collect()
}

/// Forms the teams for one list of groups, unless that has been done.
///
/// A process can do nothing else on the network while it forms a team. So all devices first pass a barrier, which can
/// still hear of a failure, and then the last of each process forms that process's teams in the order of the list.
pub(crate) fn prepare(endpoint: &Endpoint, job: &Job, groups: &[Vec<usize>]) -> Result<(), CollectiveError> {
    let (layout, teams) = (&*endpoint.run.layout, &job.teams);
    let key = FxBuildHasher.hash_one((&layout.seats, groups));
    let preparation = Arc::clone(lock(&teams.preparations).entry(key).or_default());
    if preparation.is_done.load(Acquire) {
        return Ok(());
    }
    let own_groups = || groups.iter().filter(|group| group.iter().any(|&device| layout.is_local(device)));
    let has_no_room = lock(&teams.by_members).len() + own_groups().count() > MAX_TEAMS;
    let has_no_room = endpoint.any(FORMING, has_no_room)?;
    let arrived = {
        let mut arrived = lock(&preparation.arrived);
        *arrived += 1;
        *arrived
    };
    if arrived < endpoint.local_device_count() {
        return endpoint.wait(FORMING, &mut Polled(|| Ok(preparation.is_done.load(Acquire)), Vec::new()));
    }
    for group in own_groups().filter(|_| !has_no_room) {
        let members = seats(layout, group);
        let is_new = !lock(&teams.by_members).contains_key(&members);
        let Some((ranks, slots)) = arrange(&members).filter(|_| is_new) else { continue };
        let ticket = job.network().form_team(&ranks).map_err(|reason| endpoint.transport_failed(FORMING, reason))?;
        let remote = group.iter().copied().filter(|&device| !layout.is_local(device)).collect();
        endpoint.wait(FORMING, &mut Polled(|| job.network().test(ticket), remote))?;
        let (mut by_members, members_per_rank) = (lock(&teams.by_members), members.len() / ranks.len());
        let rounds = Mutex::new(Rounds { open: VecDeque::new(), entered: vec![0; members_per_rank] });
        let team =
            Team { number: by_members.len(), slots, members_per_rank, has_root: ranks[0] == layout.own_rank, rounds };
        by_members.insert(members, Arc::new(team));
    }
    preparation.is_done.store(true, Release);
    Ok(())
}

/// A condition, with the devices that it depends on.
struct Polled<F>(F, Vec<usize>);

impl<F: Fn() -> Result<bool, String>> Pending for Polled<F> {
    fn poll(&mut self) -> Result<bool, String> {
        self.0()
    }

    fn needs_network(&self) -> bool {
        true
    }

    fn missing(&self) -> BTreeSet<usize> {
        self.1.iter().copied().collect()
    }
}

#[derive(Default)]
struct Round {
    state: Mutex<RoundState>,
    /// The network's output, once it is complete.
    received: OnceLock<Staging>,
}

#[derive(Default)]
struct RoundState {
    /// The local members that have arrived, each with its thread.
    arrived: Vec<(usize, Thread)>,
    identity: u64,
    input: Staging,
    output: Staging,
    /// Present from when the network has been given memory until it is known to be done with it.
    transfer: Option<Result<Ticket, String>>,
}

impl Drop for RoundState {
    fn drop(&mut self) {
        if self.transfer.is_some() {
            mem::forget((mem::take(&mut self.input), mem::take(&mut self.output)));
        }
    }
}

impl Team {
    /// Returns the next round of a local member.
    fn enter(&self, local_member: usize) -> Arc<Round> {
        let Rounds { open, entered } = &mut *lock(&self.rounds);
        if entered[local_member] == open.len() {
            open.push_back(Arc::default());
        }
        let round = Arc::clone(&open[entered[local_member]]);
        entered[local_member] += 1;
        if !entered.contains(&0) {
            open.pop_front();
            entered.iter_mut().for_each(|count| *count -= 1);
        }
        round
    }
}

/// A device's place in a group that has a team.
pub(crate) struct Membership {
    team: Arc<Team>,
    group: Vec<usize>,
    /// The device's position among the group's members in this process.
    local_member: usize,
    pattern: Pattern,
}

impl Membership {
    /// Every member of a group gets the same answer as to whether there is one.
    pub(crate) fn find(endpoint: &Endpoint, job: &Job, exchange: &Exchange, output_bytes: usize) -> Option<Self> {
        let (pattern, device) = (exchange.pattern, endpoint.device());
        let mut groups = exchange.groups.iter().filter(|_| pattern != Pattern::Permute);
        let (group, position) = groups.find_map(|group| Some((group, group.iter().position(|&at| at == device)?)))?;
        if group.len() == 2 && output_bytes <= MAX_PAIR_MESSAGE_BYTES {
            return None;
        }
        let team = Arc::clone(lock(&job.teams.by_members).get(&seats(&endpoint.run.layout, group))?);
        let local_member = team.slots[position] % team.members_per_rank;
        let this = Self { team, group: group.clone(), local_member, pattern };
        (output_bytes.checked_mul(this.outputs_per_rank())? <= MAX_TRANSFER_BYTES).then_some(this)
    }

    /// The members of a process share one output, except in an all-to-all.
    fn outputs_per_rank(&self) -> usize {
        if self.pattern == Pattern::AllToAll { self.team.members_per_rank } else { 1 }
    }

    /// Copies a member's input to its place in the round's memory.
    fn stage(&self, input: &[u8], output_bytes: usize, state: &mut RoundState, pool: &Pool) -> Result<(), String> {
        let (share, own) = (self.team.members_per_rank, self.local_member);
        if state.arrived.is_empty() {
            state.output = pool.take(output_bytes * self.outputs_per_rank())?;
            state.input = pool.take(if self.pattern == Pattern::Broadcast { 0 } else { input.len() * share })?;
        }
        match self.pattern {
            Pattern::AllGather => state.input[own * input.len()..][..input.len()].copy_from_slice(input),
            // The block for a process has a row for each sender here, and a column for each receiver there.
            Pattern::AllToAll => {
                for (piece, slot) in input.chunks_exact(input.len() / self.group.len()).zip(&self.team.slots) {
                    let place = (slot / share * share + own) * share + slot % share;
                    state.input[place * piece.len()..][..piece.len()].copy_from_slice(piece);
                }
            }
            Pattern::Broadcast if self.team.has_root && own == 0 => state.output.copy_from_slice(input),
            Pattern::Broadcast | Pattern::Permute => {}
        }
        Ok(())
    }

    /// Copies a member's output from the round's memory.
    fn unstage(&self, received: &[u8], output: &mut [u8]) {
        if self.pattern == Pattern::Broadcast {
            return output.copy_from_slice(received);
        }
        let (stride, piece_bytes) = (self.outputs_per_rank(), output.len() / self.group.len());
        for (piece, slot) in output.chunks_exact_mut(piece_bytes).zip(&self.team.slots) {
            let place = slot * stride + self.local_member % stride;
            piece.copy_from_slice(&received[place * piece_bytes..][..piece_bytes]);
        }
    }
}

/// One device's part in a round.
pub(crate) struct Participation<'a> {
    job: &'a Job,
    layout: &'a Layout,
    membership: Membership,
    round: Arc<Round>,
    output: Output<'a>,
}

enum Output<'a> {
    /// It is copied from the round's memory at the end.
    Staged(&'a mut [u8]),
    /// The network uses the device's own input and output, which must be leaked unless the round ends.
    InPlace(Leakable),
}

impl<'a> Participation<'a> {
    /// # Safety
    /// The result is dropped, and not forgotten.
    pub(crate) unsafe fn start(
        (endpoint, job): (&'a Endpoint, &'a Job),
        membership: Membership,
        identity: u64,
        (input, output): (&'a [u8], &'a mut [u8]),
        leakable: Option<&Leakable>,
    ) -> Result<Self, String> {
        let (team, pattern) = (&*membership.team, membership.pattern);
        let round = team.enter(membership.local_member);
        let mut state = lock(&round.state);
        if let Some(&(first, _)) = state.arrived.first().filter(|_| state.identity != identity) {
            return Err(Mismatch::Collective.describe(endpoint, first));
        }
        let (memory, output) = match leakable.filter(|_| team.members_per_rank == 1) {
            Some(leakable) => {
                if pattern == Pattern::Broadcast && team.has_root {
                    output.copy_from_slice(input);
                }
                ((ptr::from_ref(input), ptr::from_mut(output)), Output::InPlace(leakable.clone()))
            }
            None => {
                membership.stage(input, output.len(), &mut state, &job.teams.staging)?;
                ((ptr::from_ref(&state.input[..]), ptr::from_mut(&mut state.output[..])), Output::Staged(output))
            }
        };
        state.identity = identity;
        state.arrived.push((endpoint.device(), thread::current()));
        if state.arrived.len() == team.members_per_rank {
            // SAFETY: the validator checked the sizes of the exchange, and the round's memory has those for the whole
            // process. While `transfer` is present, dropping the round or the result leaks the memory.
            let transfer =
                unsafe { job.network().start_collective(team.number, pattern, identity, memory.0, memory.1) };
            state.transfer = Some(transfer);
            state.arrived[..team.members_per_rank - 1].iter().for_each(|(_, thread)| thread.unpark());
        }
        drop(state);
        Ok(Self { job, layout: &endpoint.run.layout, membership, round, output })
    }
}

impl Pending for Participation<'_> {
    fn poll(&mut self) -> Result<bool, String> {
        let mut state = lock(&self.round.state);
        if let Some(transfer) = state.transfer.clone() {
            match transfer.and_then(|ticket| self.job.network().test(ticket)) {
                Ok(false) => {}
                Ok(true) => {
                    (state.transfer, state.input) = (None, Staging::default());
                    _ = self.round.received.set(mem::take(&mut state.output));
                    state.arrived.iter().for_each(|(_, thread)| thread.unpark());
                }
                Err(reason) => {
                    state.transfer = Some(Err(reason.clone()));
                    return Err(reason);
                }
            }
        }
        drop(state);
        let Some(received) = self.round.received.get() else { return Ok(false) };
        if let Output::Staged(output) = &mut self.output {
            self.membership.unstage(received, output);
        }
        Ok(true)
    }

    fn needs_network(&self) -> bool {
        lock(&self.round.state).arrived.len() == self.membership.team.members_per_rank
    }

    fn missing(&self) -> BTreeSet<usize> {
        let (has_started, state) = (self.needs_network(), lock(&self.round.state));
        let others =
            self.membership.group.iter().copied().filter(|&device| state.arrived.iter().all(|at| at.0 != device));
        others.filter(|&device| has_started || self.layout.is_local(device)).collect()
    }
}

impl Drop for Participation<'_> {
    fn drop(&mut self) {
        if let (Output::InPlace(leakable), None) = (&self.output, self.round.received.get()) {
            leakable.demand_leak();
        }
    }
}
