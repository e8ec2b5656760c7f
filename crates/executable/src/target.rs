//! Where an executable runs.

mod features;
mod names;

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::fmt;

use features::Architecture;

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Platform {
    /// The host's processor.
    Cpu,
    /// An NVIDIA GPU, or the simulator of one.
    Gpu,
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
        })
    }
}

/// The host that an executable is compiled for, in LLVM's spelling.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TargetMachineOptions {
    triple: String,
    cpu: String,
    features: String,
}

impl TargetMachineOptions {
    /// For example `x86_64-unknown-linux-gnu`, `haswell` and `+avx2,+fma`.
    ///
    /// To the compiler, an empty triple means this machine's. An empty CPU means this machine's if the triple is
    /// empty too, and otherwise the architecture's baseline.
    pub fn new(triple: impl Into<String>, cpu: impl Into<String>, features: impl Into<String>) -> Self {
        Self { triple: triple.into(), cpu: cpu.into(), features: features.into() }
    }

    /// The architecture and the operating system.
    pub fn triple(&self) -> &str {
        &self.triple
    }

    /// The model of processor.
    pub fn cpu(&self) -> &str {
        &self.cpu
    }

    /// Features of the instruction set, each after a `+` or a `-`, with commas between.
    pub fn features(&self) -> &str {
        &self.features
    }
}

/// Why a target cannot be compiled for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum TargetError {
    #[error("unknown target triple {0:?}; the targets are x86_64-unknown-linux-gnu and aarch64-unknown-linux-gnu")]
    UnknownTriple(String),
    #[error("unknown CPU {cpu:?} for {architecture}")]
    UnknownCpu { cpu: String, architecture: &'static str },
    #[error("unknown feature {feature:?} for {architecture}")]
    UnknownFeature { feature: String, architecture: &'static str },
    #[error("feature {0:?} needs a + or a - before it")]
    UnsignedFeature(String),
    #[error("feature {0:?} is part of the architecture's baseline, and cannot be turned off")]
    BaselineFeature(String),
}

/// Why code cannot run on this machine.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum HostError {
    #[error("the executable is for {}, and this machine is {ARCH}", triple.escape_debug())]
    WrongArchitecture { triple: String },
    #[error("the executable needs features that this CPU lacks: {}", .0.join(", ").escape_debug())]
    MissingFeatures(Vec<String>),
}

/// A target with its defaults filled in, whose features are exactly those that generated code may use.
pub struct ResolvedTarget {
    /// The target as it is stored, with the triple and the CPU under the names that the user gave.
    pub named: TargetMachineOptions,
    /// The target as LLVM gets it. It has the baseline CPU, so that LLVM assumes no feature that is not listed.
    pub for_llvm: TargetMachineOptions,
}

impl ResolvedTarget {
    /// Checks the names, and fills in the defaults.
    pub fn new(requested: &TargetMachineOptions) -> Result<Self, TargetError> {
        let TargetMachineOptions { triple, cpu, features } = requested;
        let is_native = cpu == "native" || (cpu.is_empty() && triple.is_empty());
        let triple = if triple.is_empty() { format!("{ARCH}-unknown-linux-gnu") } else { triple.clone() };
        let architecture =
            Architecture::of_triple(&triple).ok_or_else(|| TargetError::UnknownTriple(triple.clone()))?;
        let cpu = if cpu.is_empty() { architecture.baseline_cpu() } else { cpu };
        let table = architecture.features();
        let mut enabled: BTreeSet<_> = if is_native && architecture.is_host() {
            table.iter().filter(|feature| (feature.is_on_host)()).map(|feature| feature.name).collect()
        } else {
            let unknown = || TargetError::UnknownCpu { cpu: cpu.to_owned(), architecture: architecture.name() };
            architecture.features_of(cpu).ok_or_else(unknown)?.collect()
        };
        add_implied(architecture, &mut enabled);
        for change in features.split(',').map(str::trim).filter(|change| !change.is_empty()) {
            apply(architecture, change, &mut enabled)?;
        }
        let features = table.iter().filter(|feature| enabled.contains(feature.name));
        let features = features.map(|feature| format!("+{}", feature.name)).collect::<Vec<_>>().join(",");
        let llvm_triple = format!("{}-unknown-linux-gnu", architecture.name());
        Ok(Self {
            for_llvm: TargetMachineOptions::new(llvm_triple, architecture.baseline_cpu(), &features),
            named: TargetMachineOptions::new(triple, cpu, features),
        })
    }
}

fn add_implied(architecture: Architecture, enabled: &mut BTreeSet<&str>) {
    for feature in architecture.features().iter().rev() {
        if enabled.contains(feature.name) {
            enabled.extend(feature.implies);
        }
    }
}

fn apply<'a>(architecture: Architecture, change: &'a str, enabled: &mut BTreeSet<&'a str>) -> Result<(), TargetError> {
    let name = change.strip_prefix(['+', '-']).ok_or_else(|| TargetError::UnsignedFeature(change.to_owned()))?;
    let is_used = architecture.features().iter().any(|feature| feature.name == name);
    if !(is_used || architecture.always_uses(name) || architecture.never_uses(name)) {
        return Err(TargetError::UnknownFeature { feature: name.to_owned(), architecture: architecture.name() });
    }
    if change.starts_with('+') {
        enabled.insert(name);
        add_implied(architecture, enabled);
    } else if architecture.always_uses(name) {
        return Err(TargetError::BaselineFeature(name.to_owned()));
    } else {
        enabled.remove(name);
        for feature in architecture.features() {
            if !feature.implies.iter().all(|implied| enabled.contains(implied)) {
                enabled.remove(feature.name);
            }
        }
    }
    Ok(())
}

/// Checks that this machine has the architecture of `triple`, and each of `features`. An unknown one counts as missing.
pub fn check_host(triple: &str, features: &[String]) -> Result<(), HostError> {
    let architecture = Architecture::of_triple(triple).filter(|architecture| architecture.is_host());
    let table = architecture.ok_or_else(|| HostError::WrongArchitecture { triple: triple.to_owned() })?.features();
    let is_present = |name: &str| table.iter().any(|feature| feature.name == name && (feature.is_on_host)());
    let missing: Vec<_> = features.iter().filter(|name| !is_present(name)).cloned().collect();
    if missing.is_empty() { Ok(()) } else { Err(HostError::MissingFeatures(missing)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(triple: &str, cpu: &str, features: &str) -> Result<ResolvedTarget, TargetError> {
        ResolvedTarget::new(&TargetMachineOptions::new(triple, cpu, features))
    }

    #[test]
    fn features_follow_the_cpu_and_their_implications() {
        let features = |cpu, changes| resolve("x86_64-pc-linux-gnu", cpu, changes).unwrap().named.features;
        assert_eq!(features("", ""), "");
        assert_eq!(features("x86-64", "+fma,+aes"), "+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+fma");
        assert_eq!(features("znver4", "-avx"), "+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+bmi2,+lzcnt");
        assert_eq!(features("skx", "-fma,+fma"), features("haswell", ""));
        let arm = resolve("aarch64-linux-gnu", "neoverse-v2", "+sve").unwrap();
        assert_eq!(arm.named, TargetMachineOptions::new("aarch64-linux-gnu", "neoverse-v2", "+neon"));
        assert_eq!(arm.for_llvm, TargetMachineOptions::new("aarch64-unknown-linux-gnu", "generic", "+neon"));
    }

    #[test]
    fn unknown_names_are_errors() {
        let error = |triple, cpu, features| resolve(triple, cpu, features).err().unwrap().to_string();
        assert!(error("x86_64-apple-darwin", "", "").starts_with("unknown target triple"));
        assert_eq!(error("aarch64-linux", "haswell", ""), "unknown CPU \"haswell\" for aarch64");
        assert_eq!(error("x86_64-linux", "", "+neon"), "unknown feature \"neon\" for x86_64");
        assert!(error("x86_64-linux", "", "avx").contains("needs a + or a -"));
        assert!(error("aarch64-linux", "", "-neon").contains("cannot be turned off"));
    }

    #[test]
    fn the_host_has_its_own_features_and_no_unknown_one() {
        let host = resolve("", "", "").unwrap().named;
        let mut features: Vec<_> = host.features.split_terminator(',').map(|name| name[1..].to_owned()).collect();
        assert_eq!(check_host(&host.triple, &features), Ok(()));
        features.push("warp-drive".into());
        assert_eq!(check_host(&host.triple, &features), Err(HostError::MissingFeatures(vec!["warp-drive".into()])));
        assert!(matches!(check_host("riscv64-linux", &[]), Err(HostError::WrongArchitecture { .. })));
    }
}
