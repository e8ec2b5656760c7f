//! The `helio` command.

mod arguments;
mod arrays;
mod binding;
mod callbacks;
mod cluster;
mod compile;
mod compiler;
mod diff;
#[cfg(all(feature = "compiler", target_env = "gnu"))]
mod heap;
mod input;
mod inspect;
mod module_flags;
mod output;
mod profile_flags;
mod progress;
mod report;
mod run;
mod run_output;
mod summary;
mod xla_flags;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, value_parser};

/// Compiles and runs XLA's HLO.
#[derive(Parser)]
#[command(name = "helio", version, args_override_self = true)]
enum Command {
    /// Runs modules or executables
    Run(Box<run::Flags>),
    /// Compiles a module to a file that runs without the compiler
    Compile(Box<compile::Flags>),
    /// Verifies a module or an executable and describes it, running nothing
    Inspect(inspect::Flags),
    /// Says what differs between two executables, or where two files of value hashes first do
    Diff(diff::Flags),
}

/// Spells a flag's name with underscores, as XLA does.
fn with_underscores(argument: OsString) -> OsString {
    let Some(flag) = argument.to_str().and_then(|text| text.strip_prefix("--")) else { return argument };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    format!("--{}{value}", name.replace('-', "_")).into()
}

/// Lets a boolean be bare, or `=true` or `=false`.
fn as_in_xla(flag: Arg) -> Arg {
    if flag.get_value_parser().type_id() != value_parser!(bool).type_id() {
        return flag;
    }
    let flag = if matches!(flag.get_action(), ArgAction::SetTrue) { flag.default_value("false") } else { flag };
    flag.action(ArgAction::Set).num_args(0..=1).require_equals(true).default_missing_value("true").value_name("BOOL")
}

/// Exits with clap's message, or with advice if the flag is one of XLA's.
fn refuse(error: &clap::Error, parser: &mut clap::Command) -> ! {
    let unknown = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
    let flag = unknown.map(ToString::to_string).unwrap_or_default();
    match flag.strip_prefix("--").and_then(xla_flags::advice) {
        Some(advice) => {
            parser.error(ErrorKind::UnknownArgument, format!("XLA's {flag} is not taken here: {advice}")).exit()
        }
        None => error.exit(),
    }
}

fn main() -> ExitCode {
    let mut parser = Command::command().mut_subcommands(|subcommand| subcommand.mut_args(as_in_xla));
    let asks_for_something = |argument: &OsString| xla_flags::DEFAULTS.iter().all(|default| argument != default);
    let arguments = std::env::args_os().map(with_underscores).filter(asks_for_something);
    let matches = parser.clone().try_get_matches_from(arguments);
    let command = matches.and_then(|matches| Command::from_arg_matches(&matches));
    let outcome = match command.unwrap_or_else(|error| refuse(&error, &mut parser)) {
        Command::Run(flags) => match flags.conflict() {
            Some(conflict) => parser.error(ErrorKind::ArgumentConflict, conflict).exit(),
            None => run::run(*flags),
        },
        Command::Compile(flags) => compile::compile(&flags),
        Command::Inspect(flags) => inspect::inspect(&flags),
        Command::Diff(flags) => diff::diff(&flags),
    };
    let Err(error) = outcome.and_then(|()| output::finish()) else { return ExitCode::SUCCESS };
    note(describe(&error));
    ExitCode::FAILURE
}

/// An error with its causes. Those that the message so far already ends with, as Helio's own do, are not repeated.
fn describe(error: &anyhow::Error) -> String {
    let append = |text: String, cause: String| if text.ends_with(&cause) { text } else { format!("{text}: {cause}") };
    error.chain().map(ToString::to_string).reduce(append).unwrap_or_default()
}

fn note(message: impl std::fmt::Display) {
    // In one write, so that the messages of several ranks do not mix.
    let line = format!("{}helio: {message}\n", progress::eraser());
    // With standard error closed there is nobody left to tell.
    let _ = io::stderr().write_all(line.as_bytes());
}
