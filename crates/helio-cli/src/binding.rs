//! The flags that bind weights and the sizes of symbolic dimensions.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use helio::{Buffer, Bundle, BundleEntry, Parameters, Wanted};

use crate::arrays;
use crate::input::Input;
use crate::report::Preparation;

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Weights and sizes")]
pub(crate) struct BindingFlags {
    /// Arguments that become constants, by name or as arr_N; repeat the flag for several files
    #[arg(long, value_name = "FILE")]
    weights: Vec<PathBuf>,
    /// The sizes of a symbolic dimension; give it once for each. Only `compile` takes several sizes
    #[arg(long, value_name = "NAME=A,B,...", value_parser = sizes_of_variable)]
    sizes: Vec<(String, Vec<usize>)>,
}

fn sizes_of_variable(text: &str) -> Result<(String, Vec<usize>), String> {
    let (name, sizes) = text.rsplit_once('=').ok_or("expected a name and its sizes, such as b=1,2,4")?;
    let size = |size: &str| size.trim().parse().map_err(|error| format!("the size {size:?}: {error}"));
    Ok((name.trim().to_owned(), sizes.split(',').map(size).collect::<Result<_, _>>()?))
}

impl BindingFlags {
    /// Binds the weights, and refuses the flags that do not apply to this input.
    pub(crate) fn apply(&self, input: Input, preparation: &mut Preparation) -> Result<Input> {
        let is_static = matches!(input, Input::Module(..) | Input::Executable(_));
        ensure!(!is_static || self.sizes.is_empty(), "--sizes is given, but there are no symbolic dimensions");
        if self.weights.is_empty() {
            return Ok(input);
        }
        preparation.stage("weights", || match input {
            Input::Module(module, mut saved) => {
                let weights = arrays::read(&self.weights, &Parameters::of(&module.signature()), Wanted::Some)?;
                for arguments in &mut saved {
                    let mut weights = weights.iter();
                    arguments.retain(|_| weights.next().is_none_or(Option::is_none));
                }
                Ok(Input::Module(module.with_weights(by_position(weights))?, saved))
            }
            Input::Symbolic(module) => {
                let weights = arrays::read(&self.weights, &module.parameters(), Wanted::Some)?;
                let module = module.with_weights(by_position(weights))?;
                Ok(if self.has_sizes() { Input::Symbolic(module) } else { Input::of_stablehlo(module)? })
            }
            _ => {
                bail!("--weights cannot change an executable; pass it to `helio compile`, or pass the file to --inputs")
            }
        })
    }

    /// All the sizes of each variable. Fails with advice if there are none.
    pub(crate) fn all_sizes(&self, variables: &[String], otherwise: &str) -> Result<Vec<(&str, &[usize])>> {
        let flags: Vec<_> = variables.iter().map(|name| format!("--sizes={}=N", name.escape_debug())).collect();
        ensure!(self.has_sizes(), "the module has symbolic dimensions; pass {}{otherwise}", flags.join(" "));
        Ok(self.sizes.iter().map(|(name, sizes)| (name.as_str(), &sizes[..])).collect())
    }

    pub(crate) fn has_sizes(&self) -> bool {
        !self.sizes.is_empty()
    }

    /// The one size of each variable.
    pub(crate) fn sizes(&self) -> Result<Vec<(&str, usize)>> {
        let single = self.sizes.iter().map(|(name, sizes)| match sizes[..] {
            [size] => Ok((name.as_str(), size)),
            _ => bail!("--sizes={}: only `helio compile` takes several sizes", name.escape_debug()),
        });
        single.collect()
    }

    /// The first entry that has the given sizes.
    pub(crate) fn entry<'a>(&self, bundle: &'a Bundle) -> Result<BundleEntry<'a>> {
        let sizes = self.sizes()?;
        match bundle.entries().find(|entry| sizes.iter().all(|&size| entry.sizes().any(|own| own == size))) {
            Some(entry) => Ok(entry),
            None => bail!("no entry of the bundle has these sizes; it has {}", bundle.describe_sizes()),
        }
    }
}

fn by_position(weights: Vec<Option<Buffer>>) -> impl Iterator<Item = (String, Buffer)> {
    weights.into_iter().enumerate().filter_map(|(position, weight)| Some((format!("arr_{position}"), weight?)))
}

/// Such as `b=2 n=16`.
pub(crate) fn describe<'a>(sizes: impl Iterator<Item = (&'a str, usize)>) -> String {
    sizes.map(|(name, size)| format!("{}={size}", name.escape_debug())).collect::<Vec<_>>().join(" ")
}
