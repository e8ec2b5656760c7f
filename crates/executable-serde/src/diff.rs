//! What differs between two executables.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Display;

use cpu_runtime::program::{CpuOp, SortOrder};
use gpu_runtime::program::GpuOp;
use runtime_core::all_operations;

use crate::wire::program::Platform;
use crate::{Build, Package, Program, kernel_code, ptx_code, wire, write};

/// One line for each difference, causes before effects. Executables with the same bytes have none.
pub fn differences(first: &Package, second: &Package) -> Vec<String> {
    let (packages, builds) = ([first, second], [first.build(), second.build()]);
    let mut lines = Lines::default();
    lines.compare("module: name", packages.map(|package| package.name().escape_debug().to_string()));
    lines.compare("module: HLO fingerprint", packages.map(Package::hlo_fingerprint));
    lines.compare("module: instructions", packages.map(Package::instruction_count));
    if lines.0.is_empty() && first.module_proto().ok() != second.module_proto().ok() {
        lines.0.push("module: only the names, the metadata or the order of instructions differ".into());
    }
    let settings = builds
        .map(|build| build.settings.iter().map(|(name, value)| (name, value.as_str())).collect::<BTreeMap<_, _>>());
    for name in settings.iter().flat_map(BTreeMap::keys).collect::<BTreeSet<_>>() {
        lines.compare_texts(
            &format!("options: {}", name.escape_debug()),
            settings.each_ref().map(|side| *side.get(name).unwrap_or(&"")),
        );
    }
    lines.compare("target: platform", builds.map(|build| build.program.platform()));
    if let [Program::Gpu(ours), Program::Gpu(theirs)] = builds.map(|build| &build.program) {
        lines.compare("target: GPU", [ours, theirs].map(|program| format!("sm_{}", program.compute_capability)));
    }
    lines.compare_texts("target: triple", builds.map(|build| build.target.triple()));
    lines.compare_texts("target: cpu", builds.map(|build| build.target.cpu()));
    lines.compare_texts("target: features", builds.map(|build| build.target.features()));
    lines.compare_texts("compiler: versions", builds.map(|build| build.compiler.as_str()));
    lines.compare("program: executable fingerprint", packages.map(Package::fingerprint));
    if first.fingerprint() != second.fingerprint() {
        lines.compare_programs(builds);
    }
    lines.0
}

#[derive(Default)]
struct Lines(Vec<String>);

impl Lines {
    fn compare<T: PartialEq + Display>(&mut self, subject: &str, [first, second]: [T; 2]) {
        if first != second {
            self.0.push(format!("{subject}: {first} -> {second}"));
        }
    }

    fn compare_texts(&mut self, subject: &str, texts: [&str; 2]) {
        self.compare(
            subject,
            texts.map(|text| if text.is_empty() { "none".into() } else { text.escape_debug().to_string() }),
        );
    }

    fn compare_programs(&mut self, builds @ [first, second]: [&Build; 2]) {
        let sequences = builds.map(|build| write::program(build, &mut Default::default()).0.platform.map(sequences));
        let parts = [
            ("signatures", first.signature != second.signature),
            ("constants", first.program.constants() != second.program.constants()),
            ("thunks or their buffers", sequences[0] != sequences[1]),
        ];
        self.0.extend(parts.iter().filter(|part| part.1).map(|(part, _)| format!("program: the {part} differ")));
        self.compare("program: thunks", builds.map(|build| build.program.thunk_count()));
        self.compare("program: temporary bytes", builds.map(|build| build.program.temp_bytes()));

        let [ours, theirs] = builds.map(|build| kernel_uses(&build.program));
        let [only_first, only_second] = [unmatched(&ours, &theirs), unmatched(&theirs, &ours)];
        for name in only_first.union(&only_second) {
            let verdict = match (only_first.contains(name), only_second.contains(name)) {
                (true, true) => "its code differs",
                (true, false) => "its code is only in the first",
                (false, _) => "its code is only in the second",
            };
            self.0.push(format!("kernel: {}: {verdict}", name.escape_debug()));
        }
    }
}

/// The thunks of the GPU, and of each program that runs on the host.
fn sequences(program: Platform) -> (Vec<wire::GpuSequence>, Vec<Vec<wire::Sequence>>) {
    match program {
        Platform::Cpu(cpu) => (Vec::new(), vec![cpu.sequences]),
        Platform::Gpu(gpu) => {
            let on_host = gpu.host_programs.into_iter().filter_map(|host| Some(host.program?.sequences));
            (gpu.sequences, on_host.collect())
        }
    }
}

/// The name of each thunk that calls a kernel, with the hash of that kernel if it can be found.
type KernelUses<'a> = Vec<(&'a str, Option<blake3::Hash>)>;

fn kernel_uses(program: &Program) -> KernelUses<'_> {
    let hash = |hashes: &[Option<blake3::Hash>], kernel: usize| hashes.get(kernel).copied().flatten();
    let mut uses = Vec::new();
    for host in program.host_programs() {
        let hashes = kernel_code::hashes(host);
        uses.extend(all_operations(&host.thunks).filter_map(|(name, op)| Some((name, hash(&hashes, kernel_of(op)?)))));
    }
    if let Program::Gpu(gpu) = program {
        let hashes = ptx_code::hashes(gpu);
        uses.extend(all_operations(&gpu.thunks).filter_map(|(name, op)| match op {
            GpuOp::Kernel(launch) => Some((name, hash(&hashes, launch.call.kernel))),
            _ => None,
        }));
    }
    uses
}

/// The names of the thunks whose kernel has code that is not among `others`.
fn unmatched<'a>(uses: &KernelUses<'a>, others: &KernelUses<'_>) -> BTreeSet<&'a str> {
    let others: HashSet<_> = others.iter().filter_map(|other| other.1).collect();
    uses.iter().filter(|(_, hash)| !hash.is_some_and(|hash| others.contains(&hash))).map(|&(name, _)| name).collect()
}

fn kernel_of(op: &CpuOp) -> Option<usize> {
    match op {
        CpuOp::Kernel { call, .. } => Some(call.kernel),
        CpuOp::Contraction(contraction) => contraction.epilogue.as_ref().map(|call| call.kernel),
        CpuOp::Sort(sort) => match sort.order {
            SortOrder::Comparator { kernel } => Some(kernel),
            SortOrder::Keys(_) => None,
        },
        _ => None,
    }
}
