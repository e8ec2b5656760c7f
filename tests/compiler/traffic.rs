//! What one process of a large job gives the network, with a stand-in for the network and the other processes.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, mem, thread};

use collectives::{Job, Layout, Network, Pattern, Run, Ticket};
use helio::{Buffer, BufferView, Client, CompileOptions, Device, ExecuteError, ExecuteOptions};

use crate::support::{arguments, compiled, parse};

#[derive(Default)]
struct Record {
    team_sizes: Vec<usize>,
    /// The size of the team, and of the block that it sends to each other rank.
    collectives: Vec<(usize, usize)>,
    /// The address and the size of each collective's input.
    inputs: Vec<(usize, usize)>,
    message_count: usize,
    mail: Vec<(usize, Vec<u8>)>,
}

/// Rank 0 of a job in which every rank does the same. What it sends `n` ranks ahead comes back from `n` ranks behind.
struct Mirror {
    size: usize,
    /// Whether collectives never end.
    is_stalled: bool,
    record: Arc<Mutex<Record>>,
}

const ENDED: Ticket = Ticket(0);

impl Network for Mirror {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        self.size
    }

    fn send(&self, rank: usize, message: Vec<u8>) -> Result<Ticket, String> {
        let mut record = self.record.lock().unwrap();
        record.message_count += 1;
        record.mail.push((self.size - rank, message));
        Ok(ENDED)
    }

    fn receive(&self) -> Result<Vec<(usize, Vec<u8>)>, String> {
        Ok(mem::take(&mut self.record.lock().unwrap().mail))
    }

    fn form_team(&self, ranks: &[usize]) -> Result<Ticket, String> {
        self.record.lock().unwrap().team_sizes.push(ranks.len());
        Ok(ENDED)
    }

    unsafe fn start_collective(
        &self,
        team: usize,
        _: Pattern,
        _: u64,
        input: *const [u8],
        output: *mut [u8],
    ) -> Result<Ticket, String> {
        let mut record = self.record.lock().unwrap();
        let size = record.team_sizes[team];
        record.collectives.push((size, output.len() / size));
        record.inputs.push((input.expose_provenance(), input.len()));
        Ok(Ticket(self.is_stalled.into()))
    }

    fn test(&self, ticket: Ticket) -> Result<bool, String> {
        Ok(ticket == ENDED)
    }

    fn progress_in_background(&self, _: bool) {}

    fn leave(&mut self) {}
}

/// Returns the options for each device of rank 0.
fn first_rank(mirror: Mirror, devices_per_rank: usize, timeout: Duration) -> Vec<ExecuteOptions> {
    let layout = Layout::new((0..mirror.size * devices_per_rank).map(|device| device / devices_per_rank), 0);
    let run = Arc::new(Run::new(Arc::new(layout), Some(Arc::new(Job::new(Box::new(mirror)))), timeout));
    (0..devices_per_rank)
        .map(|index| ExecuteOptions::default().with_communicator(Arc::new(run.endpoint(index))))
        .collect()
}

const LAYERS: usize = 4;
const WIDTH: usize = 1024;
const DEVICES_PER_RANK: usize = 4;

/// The gradients of a perceptron for four examples on each device. If the weights are sharded, each device holds some
/// rows of them, which it gathers for the step.
fn training_step(devices: usize, shards_weights: bool) -> String {
    let (whole, rows) = (format!("f32[{WIDTH},{WIDTH}]"), format!("f32[4,{WIDTH}]"));
    let held = if shards_weights { format!("f32[{},{WIDTH}]", WIDTH / devices) } else { whole.clone() };
    let (gather, reduce) = match shards_weights {
        true => ("all-gather($), dimensions={0}", "reduce-scatter($), dimensions={0}"),
        false => ("copy($)", "all-reduce($)"),
    };
    let (mut forward, mut backward, mut results) = (String::new(), String::new(), String::new());
    for (layer, next) in (0..LAYERS).zip(1..) {
        let [gather, reduce] =
            [(gather, "held"), (reduce, "own")].map(|(op, name)| op.replace('$', &format!("{name}{layer}")));
        forward += &format!(
            "held{layer} = {held} parameter({}) b{layer} = f32[{WIDTH}] parameter({})
            w{layer} = {whole} {gather}
            xw{layer} = {rows} dot(x{layer}, w{layer}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
            bias{layer} = {rows} broadcast(b{layer}), dimensions={{1}}
            x{next} = {rows} sine(add(xw{layer}, bias{layer}))\n",
            2 * layer + 1,
            2 * layer + 2,
        );
        backward = format!(
            "d{layer} = {rows} multiply(g{next}, cosine(add(xw{layer}, bias{layer})))
            own{layer} = {whole} dot(x{layer}, d{layer}), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}
            dw{layer} = {held} {reduce}, to_apply=sum
            own_b{layer} = f32[{WIDTH}] reduce(d{layer}, zero), dimensions={{0}}, to_apply=sum
            db{layer} = f32[{WIDTH}] all-reduce(own_b{layer}), to_apply=sum
            g{layer} = {rows} dot(d{layer}, w{layer}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
            {backward}"
        );
        results += &format!(", dw{layer}, db{layer}");
    }
    format!(
        "HloModule step, replica_count={devices}
        sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }}
        ENTRY main {{
            x0 = {rows} parameter(0)  zero = f32[] constant(0)
            {forward}
            own_loss = f32[] reduce(multiply(x{LAYERS}, x{LAYERS}), zero), dimensions={{0,1}}, to_apply=sum
            loss = f32[] all-reduce(own_loss), to_apply=sum
            g{LAYERS} = {rows} add(x{LAYERS}, x{LAYERS})
            {backward}
            all = tuple(loss{results})
        }}"
    )
}

/// The cells of the table for one step on rank 0: MPI's collectives, their blocks for other ranks, and those in MB.
fn traffic(devices: usize, shards_weights: bool) -> String {
    let (text, record) = (training_step(devices, shards_weights), Arc::<Mutex<Record>>::default());
    let (executable, inputs) = (compiled(&text, &CompileOptions::default()), arguments(&text, || 0.0));
    let mirror = Mirror { size: devices / DEVICES_PER_RANK, is_stalled: false, record: Arc::clone(&record) };
    let options = first_rank(mirror, DEVICES_PER_RANK, Duration::from_secs(120));
    let step = || {
        let execute = |options| executable.execute(inputs.iter().map(Into::into).collect(), options).unwrap();
        thread::scope(|scope| options.iter().for_each(|options| _ = scope.spawn(move || execute(options))));
        let mut record = record.lock().unwrap();
        (mem::take(&mut record.message_count), mem::take(&mut record.collectives))
    };
    let ((connecting, _), (messages, collectives)) = (step(), step());
    assert!(connecting <= DEVICES_PER_RANK * devices.ilog2() as usize && messages == 0, "{connecting}, {messages}");
    let blocks: usize = collectives.iter().map(|(ranks, _)| ranks - 1).sum();
    let bytes: usize = collectives.iter().map(|(ranks, block_bytes)| (ranks - 1) * block_bytes).sum();
    format!("{} | {blocks} | {:.1}", collectives.len(), bytes as f64 / 1e6)
}

#[test]
fn the_documented_traffic_is_that_of_the_plans() {
    let row = |devices: usize| {
        let [replicated, sharded] = [false, true].map(|shards_weights| traffic(devices, shards_weights));
        format!("| {devices} | {} | {replicated} | {sharded} |\n", devices / DEVICES_PER_RANK)
    };
    let table = [8, 32, 128, 1024].map(row).concat();
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/multi-host.md")).unwrap();
    assert!(page.contains(&table), "docs/multi-host.md should have these rows:\n{table}");
}

/// Times out in an all-gather of `operand`, where `x` is all ones. Returns what a late peer would read once the caller
/// has overwritten its own memory and used the device's again.
fn read_late(operand: &str, is_view: bool) -> Vec<f32> {
    const LENGTH: usize = 1 << 16;
    let text = format!(
        "HloModule m, replica_count=2
        ENTRY e {{ x = f32[{LENGTH}] parameter(0)  all = f32[{}] all-gather({operand}), dimensions={{0}} }}",
        2 * LENGTH
    );
    let executable = compiled(&text, &CompileOptions::default());
    let execute = |is_stalled: bool, argument: &Buffer| {
        let record = Arc::<Mutex<Record>>::default();
        let timeout = Duration::from_millis(if is_stalled { 20 } else { 120_000 });
        let options = first_rank(Mirror { size: 2, is_stalled, record: Arc::clone(&record) }, 1, timeout);
        let outcome = executable.execute(vec![argument.into()], &options[0]);
        (outcome.map(drop), record.lock().unwrap().inputs[0])
    };
    let mut own = Buffer::from_vec(&[LENGTH], vec![1f32; LENGTH]).unwrap();
    let view = BufferView::from_bytes(own.shape().clone(), own.as_bytes()).unwrap();
    let (outcome, (address, size_bytes)) = execute(true, if is_view { &view } else { &own });
    assert!(matches!(outcome, Err(ExecuteError::Collective(_))), "{outcome:?}");
    drop(view);
    own.as_mut_slice::<f32>().unwrap().fill(7.0);
    execute(false, &own).0.unwrap();
    // SAFETY: the input of a collective that has not ended is never freed, which is what the network is promised.
    let late = unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance::<u8>(address), size_bytes) };
    late.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)).collect()
}

#[test]
fn memory_that_the_network_may_still_write_is_never_used_again() {
    let text = "HloModule m, replica_count=2
        ENTRY e { x = f32[4096] parameter(0)  all = f32[8192] all-gather(x), dimensions={0} }";
    let client = Client::new(Device::cpu(NonZeroUsize::MIN).unwrap());
    let executable = client.compile(parse(text), &CompileOptions::default()).unwrap();
    let options =
        first_rank(Mirror { size: 2, is_stalled: true, record: Arc::default() }, 1, Duration::from_millis(20));
    let error = executable.execute(vec![arguments(text, || 0.0).remove(0).into()], &options[0]).unwrap_err();
    assert_eq!(error.to_string(), "all: no answer from device 1 (rank 1) within 20ms");
    assert!(client.device().memory_stats().bytes_in_use() >= 4 * 8192);
}

#[test]
fn a_late_peer_reads_the_input_as_it_was_when_the_collective_timed_out() {
    for (operand, is_view, expected) in [("x", false, 1.0), ("x", true, 1.0), ("negate(x)", false, -1.0)] {
        let late = read_late(operand, is_view);
        assert!(!late.is_empty() && late.iter().all(|&value| value == expected), "{operand}, {is_view}");
    }
}
