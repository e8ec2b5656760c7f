//! The file that XProf reads. It knows planes and stats by their names.

use std::slice;
use std::time::{Duration, UNIX_EPOCH};

use executable::TracedDevice;
use indexmap::{IndexMap, IndexSet};
use prost::Message;

use super::planned_module::planned_module;
use super::tracks::{self, Event, Process, Track, Value};
use super::wire::{self, stat};
use crate::Profile;
use crate::timeline::nanoseconds;

pub(crate) fn xspace(profile: &Profile, host_name: &str) -> Vec<u8> {
    let timelines = tracks::processes(profile).into_iter().map(|process| timeline(&profile.device, process));
    let mut planes: Vec<_> = timelines.collect();
    planes.extend([modules(slice::from_ref(profile)), environment(profile)]);
    // The viewer shows only one of two devices whose planes have the same id.
    planes.iter_mut().zip(0..).for_each(|(plane, id)| plane.id = id);
    let warnings = profile.notice.iter().chain(&profile.gaps).cloned().collect();
    wire::Space { planes, warnings, hosts: vec![host_name.to_owned()] }.encode_to_vec()
}

/// The `XSpace` of several CPU programs that ran in the same period, for a framework to add to its own profile. Tracks of
/// the same name become one, and times count from the Unix epoch.
pub fn joint_xspace(profiles: &[Profile]) -> Vec<u8> {
    /// The framework merges lines that have the same id, and its own ids are those of threads, which have 32 bits.
    const FIRST_LINE_ID: u64 = 1 << 40;

    let Some(origin) = profiles.iter().map(since_epoch).min() else { return Vec::new() };
    let mut tracks: IndexMap<String, Vec<Event<'_>>> = IndexMap::new();
    for profile in profiles {
        let offset_ns = nanoseconds(since_epoch(profile) - origin);
        for Track { name, events } in tracks::processes(profile).into_iter().flat_map(|process| process.tracks) {
            let shifted = events.into_iter().map(|event| Event { start_ns: event.start_ns + offset_ns, ..event });
            tracks.entry(format!("Helio: {name}")).or_default().extend(shifted);
        }
    }
    tracks.values_mut().for_each(|events| events.sort_by_key(|event| event.start_ns));
    let tracks = tracks.into_iter().map(|(name, events)| Track { name, events }).collect();
    let mut host = timeline(&TracedDevice::Cpu, Process { name: tracks::HOST.into(), tracks });
    for line in &mut host.lines {
        (line.id, line.origin_ns) = (FIRST_LINE_ID + line.id, nanoseconds(origin));
    }
    wire::Space { planes: vec![host, modules(profiles)], ..Default::default() }.encode_to_vec()
}

fn since_epoch(profile: &Profile) -> Duration {
    profile.timeline.started.and_then(|started| started.duration_since(UNIX_EPOCH).ok()).unwrap_or_default()
}

/// Numbers names from one.
#[derive(Default)]
struct Names<'a>(IndexSet<&'a str>);

impl<'a> Names<'a> {
    fn id(&mut self, name: &'a str) -> u64 {
        self.0.insert_full(name).0 as u64 + 1
    }

    fn stat(&mut self, name: &'a str, value: stat::Value) -> wire::Stat {
        wire::Stat { kind: self.id(name), value: Some(value) }
    }

    fn numbered(self) -> impl Iterator<Item = (u64, String)> {
        (1..).zip(self.0.into_iter().map(str::to_owned))
    }

    /// A plane whose stats have these names.
    fn into_plane(self, name: &str) -> wire::Plane {
        let stat_kinds = self.numbered().map(|(id, name)| (id, wire::StatKind { id, name })).collect();
        wire::Plane { name: name.to_owned(), stat_kinds, ..Default::default() }
    }
}

fn timeline(device: &TracedDevice, process: Process<'_>) -> wire::Plane {
    let (mut event_names, mut stat_names) = (Names::default(), Names::default());
    let mut lines = Vec::new();
    for (id, track) in (1..).zip(process.tracks) {
        let events = track.events.into_iter().map(|event| {
            let stats = event.stats.into_iter().map(|(name, value)| match value {
                Value::Number(number) => stat_names.stat(name, stat::Value::Number(number)),
                Value::Text(text) => stat_names.stat(name, stat::Value::Text(text)),
            });
            wire::Event {
                kind: event_names.id(event.name),
                start_ps: Some(event.start_ns * 1000),
                duration_ps: event.duration_ns * 1000,
                stats: stats.collect(),
            }
        });
        lines.push(wire::Line { id, name: track.name, origin_ns: 0, events: events.collect() });
    }
    let mut stats = Vec::new();
    if let TracedDevice::Gpu { name, compute_capability, multiprocessor_count, clock_khz, .. } = device
        && process.name.starts_with("/device")
    {
        let numbers = [
            ("compute_cap_major", compute_capability / 10),
            ("compute_cap_minor", compute_capability % 10),
            ("core_count", *multiprocessor_count),
            ("clock_rate", *clock_khz),
        ];
        stats.extend(numbers.map(|(name, number)| stat_names.stat(name, stat::Value::Number(number.into()))));
        stats.push(stat_names.stat("device_vendor", stat::Value::Text("Nvidia".into())));
        stats.push(stat_names.stat("gpu_device_name", stat::Value::Text(name.clone())));
    }
    let event_kind = |(id, name)| (id, wire::EventKind { id, name, stats: Vec::new() });
    let event_kinds = event_names.numbered().map(event_kind).collect();
    wire::Plane { lines, event_kinds, stats, ..stat_names.into_plane(&process.name) }
}

/// XProf looks for the program's id in three places.
fn modules(profiles: &[Profile]) -> wire::Plane {
    let mut stat_names = Names::default();
    let event_kinds = profiles.iter().map(|profile| {
        let id = u64::from(profile.program.id);
        let stats = vec![
            stat_names.stat("Hlo Proto", stat::Value::Data(planned_module(profile).encode_to_vec())),
            stat_names.stat("program_id", stat::Value::Number(id)),
        ];
        let name = format!("{}({id})", profile.program.debug_info.module.config().name);
        (id, wire::EventKind { id, name, stats })
    });
    let event_kinds = event_kinds.collect();
    wire::Plane { event_kinds, ..stat_names.into_plane("/host:metadata") }
}

fn environment(profile: &Profile) -> wire::Plane {
    let (start, mut stat_names) = (since_epoch(profile), Names::default());
    let stats = [("profile_start_time", start), ("profile_stop_time", start + profile.timeline.duration)]
        .map(|(name, time)| stat_names.stat(name, stat::Value::Number(nanoseconds(time))));
    wire::Plane { stats: stats.into(), ..stat_names.into_plane("Task Environment") }
}
