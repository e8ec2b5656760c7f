//! Serves sentence embeddings from one bundle: `cargo run --release -p embed -- minilm.helio tokenizer.json`.
//!
//! `export.py` tells how to make the two files. Each line of the standard input is a request, which is a batch of
//! sentences separated by tabs. Four threads answer the requests, each with a line of JSON that has the request's
//! number, because the answers come in the order in which they are ready. This program contains no compiler.

use std::io::{self, BufRead, BufReader, Write};
use std::sync::Mutex;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail};
use helio::{ArrayShape, Buffer, Bundle, Client, Device, Dispatcher, ElementType, ExecuteOptions};
use serde_json::json;
use tokenizers::{Encoding, Tokenizer, TruncationParams};

const THREADS: usize = 4;

struct Model {
    bundle: Bundle,
    dispatcher: Dispatcher,
    tokenizer: Tokenizer,
    max_batch: usize,
}

impl Model {
    fn open(bundle_path: &str, tokenizer_path: &str) -> Result<Self> {
        // SAFETY: a bundle is native code, and whoever starts the server chooses one that they trust.
        let bundle = unsafe { Bundle::from_file(bundle_path) }?;
        let dispatcher = Client::minimal(Device::host()).load_bundle(&bundle)?;
        let largest = |variable: &str| {
            let sizes =
                bundle.entries().flat_map(|entry| entry.sizes()).filter(|&(name, size)| name == variable && size > 0);
            sizes.map(|(_, size)| size).max().with_context(|| format!("{bundle_path} has no sizes for `{variable}`"))
        };
        let (max_batch, max_length) = (largest("b")?, largest("n")?);
        let mut tokenizer =
            Tokenizer::from_file(tokenizer_path).map_err(|error| anyhow!("{tokenizer_path}: {error}"))?;
        let truncation = TruncationParams { max_length, ..TruncationParams::default() };
        tokenizer.with_padding(None).with_truncation(Some(truncation)).map_err(|error| anyhow!(error))?;
        Ok(Self { bundle, dispatcher, tokenizer, max_batch })
    }

    /// A sentence is cut at the longest length in the bundle, and a larger batch than it has is split.
    fn embed(&self, sentences: &[&str]) -> Result<Vec<Vec<f32>>> {
        let encode = |&sentence: &&str| self.tokenizer.encode(sentence, true).map_err(|error| anyhow!(error));
        let (encodings, mut embeddings) = (sentences.iter().map(encode).collect::<Result<Vec<_>>>()?, Vec::new());
        for batch in encodings.chunks(self.max_batch) {
            embeddings.extend(self.embed_batch(batch)?);
        }
        Ok(embeddings)
    }

    fn embed_batch(&self, batch: &[Encoding]) -> Result<Vec<Vec<f32>>> {
        let longest = batch.iter().map(Encoding::len).max().unwrap_or(0);
        let needed = ArrayShape::new(ElementType::U32, &[batch.len(), longest]);
        let padded = &self.bundle.smallest_fitting(&[needed.clone(), needed])?.signature().parameters()[0];
        // The zeros of the mask hide the padding from the model.
        let pad = |row_of: fn(&Encoding) -> &[u32]| {
            let mut elements = vec![0; padded.element_count()];
            for (row, encoding) in elements.chunks_mut(padded.dims()[1]).zip(batch) {
                row[..encoding.len()].copy_from_slice(row_of(encoding));
            }
            Buffer::from_vec(padded.dims(), elements)
        };
        let arguments =
            self.dispatcher.bind([("ids", pad(Encoding::get_ids)?), ("mask", pad(Encoding::get_attention_mask)?)])?;
        let results = self.dispatcher.execute(arguments, &ExecuteOptions::default())?;
        let rows = results[0].as_slice::<f32>()?.chunks(results[0].shape().dims()[1]);
        Ok(rows.take(batch.len()).map(<[f32]>::to_vec).collect())
    }
}

fn main() -> Result<()> {
    let [_, bundle, tokenizer] = &env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: embed MODEL.helio TOKENIZER.json");
    };
    let (model, requests) =
        (Model::open(bundle, tokenizer)?, Mutex::new(BufReader::new(io::stdin()).lines().enumerate()));
    let next_request = || requests.lock().ok()?.next();
    let serve = || {
        while let Some((request, line)) = next_request() {
            let answer = match line.map_err(Into::into).and_then(|line| model.embed(&Vec::from_iter(line.split('\t'))))
            {
                Ok(embeddings) => json!({ "request": request, "embeddings": embeddings }),
                Err(error) => json!({ "request": request, "error": error.to_string() }),
            };
            writeln!(io::stdout(), "{answer}")?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let servers: Vec<_> = (0..THREADS).map(|_| scope.spawn(serve)).collect();
        servers.into_iter().try_for_each(|server| server.join().map_err(|_| anyhow!("a thread panicked"))?)
    })
}
