//! Generates text with GPT-2: `cargo run --release -p gpt2 -- "Once upon a time"`.
//!
//! The weights are borrowed by every call, and the cache of keys and values is donated, so neither is ever copied.

mod hub;
mod model;
mod quantize;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use helio::{Argument, Buffer, BufferView, Client, CompileOptions, Executable, ExecuteOptions};

use crate::model::Model;
use crate::quantize::Quantization;

/// Of GPT-2's tokenizer, whose last token ends a text.
const VOCABULARY_SIZE: usize = 50257;

/// Continues a text with the likeliest tokens.
#[derive(Parser)]
struct Flags {
    #[arg(default_value = "The Milky Way is a spiral galaxy, and its")]
    prompt: String,
    /// A model's name on Hugging Face, or a folder with its config.json and model.safetensors
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// The most tokens to generate
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(2..))]
    tokens: u16,
    /// Rounds the matrices to integers, which decode faster
    #[arg(long, value_enum)]
    quantize: Option<Quantization>,
    /// Prints the tokens and the times as JSON, in place of the text
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let mut model = Model::read(&hub::folder(&flags.model)?).with_context(|| format!("cannot load {}", flags.model))?;
    ensure!(model.vocabulary_size == VOCABULARY_SIZE, "{} does not have GPT-2's vocabulary", flags.model);
    if let Some(quantization) = flags.quantize {
        model.quantize(quantization)?;
    }
    let tokenizer = tiktoken_rs::r50k_base()?;
    let prompt: Vec<i32> = tokenizer.encode_ordinary(&flags.prompt).into_iter().map(|token| token as i32).collect();
    let capacity = prompt.len() + usize::from(flags.tokens);
    ensure!(!prompt.is_empty(), "the prompt is empty");
    ensure!(capacity <= model.max_tokens, "the text would have {capacity} tokens, of {} at most", model.max_tokens);

    // Shapes are static: one executable reads the whole prompt, and another each further token.
    let (client, start) = (Client::cpu(), Instant::now());
    let prefill = client.compile(model.module(prompt.len(), capacity)?, &CompileOptions::default())?;
    let decode = client.compile(model.module(1, capacity)?, &CompileOptions::default())?;
    let compile_seconds = start.elapsed().as_secs_f64();

    let show = |token: i32| -> Result<()> {
        if !flags.json {
            io::stdout().write_all(&tokenizer.decode_bytes(&[token as u32])?)?;
        }
        Ok(io::stdout().flush()?)
    };
    prompt.iter().try_for_each(|&token| show(token))?;

    let (mut cache, start) = (model.empty_cache(capacity)?, Instant::now());
    let mut token = predict(&*prefill, &model, &prompt, 0, &mut cache)?;
    let (prefill_seconds, start) = (start.elapsed().as_secs_f64(), Instant::now());
    let mut tokens = vec![token];
    show(token)?;
    while tokens.len() < flags.tokens.into() && token as usize != VOCABULARY_SIZE - 1 {
        token = predict(&*decode, &model, &[token], prompt.len() + tokens.len() - 1, &mut cache)?;
        tokens.push(token);
        show(token)?;
    }
    let tokens_per_second = (tokens.len() - 1) as f64 / start.elapsed().as_secs_f64();

    if flags.json {
        let report = serde_json::json!({
            "prompt": prompt,
            "tokens": tokens,
            "compile_seconds": compile_seconds,
            "prefill_seconds": prefill_seconds,
            "tokens_per_second": tokens_per_second,
        });
        println!("{report}");
    } else {
        eprintln!("\n\ncompiled in {compile_seconds:.2} s; read the prompt in {prefill_seconds:.3} s");
        eprintln!("{} tokens, {tokens_per_second:.1} per second", tokens.len());
    }
    Ok(())
}

/// Adds `tokens` to the cache from `position` on, and returns the token that follows them.
fn predict(
    executable: &dyn Executable,
    model: &Model,
    tokens: &[i32],
    position: usize,
    cache: &mut Vec<Buffer>,
) -> Result<i32> {
    let tokens = BufferView::from_slice(&[tokens.len()], tokens)?;
    let position = Buffer::from_slice(&[], &[position as i32])?;
    let mut arguments = vec![Argument::from(&tokens), Argument::from(&position)];
    arguments.extend(model.weights.values().map(Argument::Borrowed));
    arguments.extend(cache.drain(..).map(Argument::Donated));
    *cache = executable.execute(arguments, &ExecuteOptions::default())?;
    Ok(cache.remove(0).as_slice::<i32>()?[0])
}
