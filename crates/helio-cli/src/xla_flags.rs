//! What to use in place of the flags of XLA's tools that Helio lacks. docs/xla-flags.md has the same table.

/// Names, and the advice for them. A name that ends in `*` is a prefix, and the first match counts.
const ADVICE: &[(&[&str], &str)] = &[
    (&["address"], "start the processes with mpirun or srun; they find each other through MPI"),
    (
        &["enable_mock_nccl", "run_single_shard_id"],
        "run without a launcher: all devices are then threads of one process, with real collectives",
    ),
    (&["compile_as_stablehlo"], "leave it out: Helio compiles HLO directly"),
    (&["use_layouts_from_hlo_module", "force_auto_layout"], "leave it out: arguments and results are always row-major"),
    (
        &["execution_options_path", "module_config_file"],
        "use --num_replicas, --num_partitions and --is_spmd_partitioned_module",
    ),
    (&["debug_options_file"], "use --opt_preset and the compiler's other flags in --help"),
    (&["gpu_client_initialization_timeout_sec"], "use --collective_timeout_sec"),
    (&["gpu_client_mem_fraction"], "leave it out: Helio allocates the GPU memory that a module needs"),
    (&["result_output_file"], "use --report for times and fingerprints, and --xla_dump_to for the optimized module"),
    (
        &["gpu_target_config", "target_platform_version", "use_attached_device"],
        "use --gpu_arch, such as --gpu_arch=sm_90; compiling needs no GPU",
    ),
    (&["autotune_results", "xla_gpu_autotune*"], "leave it out: Helio does not autotune"),
    (
        &["symbol_repo", "symbol_reference", "optimized_symbol_reference", "wait_for_uploads"],
        "Helio has no repository of modules; name a file with --module_file",
    ),
    (&["module_file"], "only `helio compile` takes it; give the other commands the file without a flag"),
    (&["output_file"], "only `helio compile` takes it; `helio run` writes its results to --outputs"),
    (&["platform"], "only `helio compile` takes it; `helio run` has --device_type"),
    (&["xla_dump_*"], "use --xla_dump_to, which writes every stage as text"),
    (
        &["xla_disable_all_hlo_passes", "xla_disable_hlo_passes", "xla_enable_hlo_passes_only"],
        "use --disable_all_hlo_passes",
    ),
    (&["xla_force_host_platform_device_count"], "use --num_replicas and --num_partitions"),
    (&["xla_cpu_multi_thread_eigen", "xla_cpu_parallel_codegen_split_count"], "use --threads"),
    (&["xla_cpu_max_isa", "xla_cpu_prefer_vector_width"], "use --target_cpu or --target_features"),
    (
        &["xla_cpu_enable_fast_*", "xla_cpu_fast_math_*", "xla_allow_excess_precision"],
        "use --xla_cpu_enable_platform_dependent_math",
    ),
    (
        &["xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops"],
        "leave it out: Helio's ops are deterministic, which --check_determinism verifies",
    ),
    (&["xla_*"], "of XLA's debug options, Helio takes only those in --help; --opt_preset chooses how it optimizes"),
];

/// XLA's ways of asking for nothing, or for what Helio does anyway, which scripts that wrap its runner pass.
pub(crate) const DEFAULTS: &[&str] = &[
    "--append_profile_to_csv_file=",
    "--dump_output_literal_to=",
    "--enable_mock_nccl=false",
    "--use_shardy_partitioner",
    "--use_shardy_partitioner=false",
    "--use_shardy_partitioner=true",
    "--use_spmd_partitioning",
    "--use_spmd_partitioning=false",
    "--use_spmd_partitioning=true",
    "--xla_dump_to=",
    "--xla_gpu_dump_xspace_to=",
];

/// `name` has no leading hyphens.
pub(crate) fn advice(name: &str) -> Option<&'static str> {
    let matches =
        |pattern: &&str| pattern.strip_suffix('*').map_or(name == *pattern, |prefix| name.starts_with(prefix));
    ADVICE.iter().find(|(patterns, _)| patterns.iter().any(matches)).map(|&(_, advice)| advice)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_docs_list_every_flag() {
        let docs = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/xla-flags.md")).unwrap();
        for name in super::ADVICE.iter().flat_map(|(names, _)| names.iter()) {
            assert!(docs.contains(&format!("`{name}`")), "{name}");
        }
    }
}
