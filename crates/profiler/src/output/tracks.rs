//! The timeline as named events with their figures, which both kinds of trace show alike.

use executable::{ThreadRole, TracedDevice};

use crate::Profile;
use crate::timeline::Span;

pub(super) const HOST: &str = "/host:CPU";

/// The host, or a GPU.
pub(super) struct Process<'p> {
    /// The name of the host or the GPU, as XProf spells it.
    pub(super) name: String,
    pub(super) tracks: Vec<Track<'p>>,
}

pub(super) struct Track<'p> {
    pub(super) name: String,
    pub(super) events: Vec<Event<'p>>,
}

pub(super) struct Event<'p> {
    pub(super) name: &'p str,
    pub(super) start_ns: u64,
    /// The duration is never zero, because viewers would show that as an instant.
    pub(super) duration_ns: u64,
    pub(super) stats: Vec<(&'static str, Value)>,
}

pub(super) enum Value {
    Number(u64),
    Text(String),
}

pub(super) fn processes(profile: &Profile) -> Vec<Process<'_>> {
    let timeline = &profile.timeline;
    let ranges = timeline.ranges.iter().map(|range| Event {
        name: &range.name,
        start_ns: range.start_ns,
        duration_ns: range.duration_ns.max(1),
        stats: Vec::new(),
    });
    let ranges = Track { name: "Ranges".into(), events: ranges.collect() };
    let mut processes = vec![Process { name: HOST.into(), tracks: vec![ranges] }];
    for (local_index, id) in timeline.devices.clone().enumerate() {
        let tracks = tracks(profile, local_index, id);
        match profile.device {
            TracedDevice::Cpu => processes[0].tracks.extend(tracks),
            TracedDevice::Gpu { .. } => processes.push(Process { name: format!("/device:GPU:{id}"), tracks }),
        }
    }
    processes.iter_mut().for_each(|process| process.tracks.retain(|track| !track.events.is_empty()));
    processes
}

fn tracks(profile: &Profile, local_index: usize, id: usize) -> Vec<Track<'_>> {
    let mut events = Events { profile, local_index, id, runs_shown: vec![0; profile.program.thunks.len()] };
    let mut tracks = Vec::new();
    for (number, lane) in profile.timeline.lanes[local_index].iter().enumerate() {
        let name = match (&profile.device, lane.role) {
            // XLA's tools know a stream by this prefix.
            (TracedDevice::Gpu { .. }, _) => format!("Stream #{number}"),
            (TracedDevice::Cpu, ThreadRole::Driver) => format!("Device {id}, driver"),
            (TracedDevice::Cpu, ThreadRole::Worker) => format!("Device {id}, worker {number}"),
        };
        for (name, spans) in [(name.clone(), &lane.spans), (name + ", later runs summed", &lane.aggregates())] {
            tracks.push(Track {
                name,
                events: spans.iter().filter_map(|span| events.of_span(span, lane.role)).collect(),
            });
        }
    }
    tracks
}

/// Makes the events of one device.
struct Events<'p> {
    profile: &'p Profile,
    local_index: usize,
    id: usize,
    /// For each thunk, how many of its runs have become events.
    runs_shown: Vec<u64>,
}

impl<'p> Events<'p> {
    fn of_span(&mut self, span: &Span, role: ThreadRole) -> Option<Event<'p>> {
        let Profile { program, ops, op_of_thunk, counters, totals, .. } = self.profile;
        let op = &ops[op_of_thunk[span.thunk]?];
        let mut stats = Vec::new();
        let mut text = |name, text: String| stats.push((name, Value::Text(text)));
        // A worker's events name no op to XProf, which would count the op's time once more for each.
        if role == ThreadRole::Driver {
            text("tf_op", format!("{}:", op.source_name().unwrap_or(op.name())));
            if let Some(line) = &op.source_line {
                text("source", line.clone());
            }
            if op.instruction.is_some() {
                text("hlo_op", op.name().into());
                text("hlo_module", program.debug_info.module.config().name.clone());
            }
            if !op.companions.is_empty() {
                text("also_computes", op.companions.join(", "));
            }
            if let Some([blocks, threads]) = program.thunks[span.thunk].launch {
                text("kernel_details", format!("grid:{blocks},1,1 block:{threads},1,1"));
            }
            let mut number =
                |name, number: Option<u64>| stats.extend(number.map(|number| (name, Value::Number(number))));
            number("program_id", Some(program.id.into()));
            number("device_ordinal", Some(self.id as u64));
            if !program.debug_info.thunks[span.thunk].is_partial {
                number("flops", op.cost.flops.map(|flops| (flops * span.runs as f64) as u64));
                number("bytes_accessed", op.cost.bytes.map(|bytes| (bytes * span.runs as f64) as u64));
            }
            // Counters are summed over a thunk's runs, so each run shows an equal share.
            let (total, before) = (&totals[self.local_index][span.thunk], self.runs_shown[span.thunk]);
            self.runs_shown[span.thunk] += span.runs;
            let up_to = |sum: u64, runs: u64| (u128::from(sum) * u128::from(runs) / u128::from(total.runs)) as u64;
            for (counter, sum) in counters.iter().zip(&total.counts) {
                number(counter.name_with_unit(), sum.map(|sum| up_to(sum, before + span.runs) - up_to(sum, before)));
            }
        }
        if span.runs > 1 {
            stats.push(("runs", Value::Number(span.runs)));
        }
        Some(Event { name: op.name(), start_ns: span.start_ns, duration_ns: span.duration_ns.max(1), stats })
    }
}
