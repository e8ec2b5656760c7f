//! GPT-2's weights, and the module that reads some tokens and predicts the next.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use helio::ElementType::{F32, S32};
use helio::builder::{Builder, Dot, Value};
use helio::{ArrayShape, Buffer, Module};
use safetensors::SafeTensors;

use crate::quantize::{Quantization, dequantized};

pub(crate) struct Model {
    /// In the order of the module's parameters.
    pub(crate) weights: BTreeMap<String, Buffer>,
    pub(crate) max_tokens: usize,
    pub(crate) vocabulary_size: usize,
    layers: usize,
    heads: usize,
    width: usize,
    epsilon: f64,
}

impl Model {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let read = |file: &str| fs::read(folder.join(file)).with_context(|| format!("cannot read {file}"));
        let config: serde_json::Value = serde_json::from_slice(&read("config.json")?)?;
        ensure!(config["activation_function"] == "gelu_new", "config.json is not that of a GPT-2");
        let size = |key: &str| {
            let size = config[key].as_u64().filter(|&size| size > 0);
            size.map(|size| size as usize).with_context(|| format!("config.json has no {key}"))
        };

        let (file, mut weights) = (read("model.safetensors")?, BTreeMap::new());
        // `attn.bias` is the causal mask, which the module computes.
        for (name, tensor) in SafeTensors::deserialize(&file)?.iter().filter(|(name, _)| !name.ends_with(".attn.bias"))
        {
            weights.insert(name.trim_start_matches("transformer.").to_owned(), Buffer::try_from(&tensor)?);
        }
        Ok(Self {
            weights,
            max_tokens: size("n_positions")?,
            vocabulary_size: size("vocab_size")?,
            layers: size("n_layer")?,
            heads: size("n_head")?,
            width: size("n_embd")?,
            epsilon: config["layer_norm_epsilon"].as_f64().context("config.json has no layer_norm_epsilon")?,
        })
    }

    /// Replaces the matrix of each dense layer by integers and scales. The embeddings are also the matrix of the last
    /// product, whose errors no later layer averages out, so that gets a copy in 8 bits.
    pub(crate) fn quantize(&mut self, quantization: Quantization) -> Result<()> {
        let is_dense = |name: &String, _: &mut Buffer| name.contains(".c_") && name.ends_with(".weight");
        let mut matrices: Vec<_> =
            self.weights.extract_if(.., is_dense).map(|(name, matrix)| (name, matrix, false)).collect();
        matrices.extend(self.weights.get("wte.weight").map(|table| ("head.weight".to_owned(), table.clone(), true)));
        for (name, matrix, is_head) in matrices {
            let [integers, scales] = if is_head { Quantization::Int8 } else { quantization }.apply(&matrix, is_head)?;
            self.weights.extend([(format!("{name}.scales"), scales), (name, integers)]);
        }
        Ok(())
    }

    /// The keys and the values of each layer, with room for `capacity` tokens.
    pub(crate) fn empty_cache(&self, capacity: usize) -> Result<Vec<Buffer>> {
        (0..2 * self.layers).map(|_| Ok(Buffer::zeroed(ArrayShape::new(F32, &self.cache_dims(capacity)))?)).collect()
    }

    fn cache_dims(&self, capacity: usize) -> [usize; 3] {
        [self.heads, capacity, self.width / self.heads]
    }

    /// Takes `count` tokens, the position of the first, the weights and the cache. Returns the likeliest next token,
    /// and the cache with the new tokens in it.
    pub(crate) fn module(&self, count: usize, capacity: usize) -> Result<Module> {
        let b = Builder::new("gpt2");
        let (tokens, position) = (b.parameter("tokens", S32, &[count]), b.parameter("position", S32, &[]));
        let weights = self.weights.iter().map(|(name, weight)| {
            (name.as_str(), b.parameter(name, weight.shape().element_type(), weight.shape().dims()).convert(F32))
        });
        let pass = Pass { model: self, weights: weights.collect(), position, count, capacity };

        let embeddings = pass.weight("wte.weight")?;
        let mut x =
            embeddings.take(0, tokens) + pass.weight("wpe.weight")?.take(0, b.iota(S32, &[count], 0) + position);
        let mut results = Vec::new();
        for layer in 0..self.layers {
            let name = |part: &str| format!("h.{layer}.{part}");
            let cache = ["keys", "values"].map(|part| b.parameter(&name(part), F32, &self.cache_dims(capacity)));
            let projected = pass.dense(pass.layer_norm(x, &name("ln_1"))?, &name("attn.c_attn"))?;
            let (attended, updated) = pass.attention(projected, cache);
            x += pass.dense(attended, &name("attn.c_proj"))?;
            let hidden = pass.dense(pass.layer_norm(x, &name("ln_2"))?, &name("mlp.c_fc"))?;
            x += pass.dense(hidden.gelu_tanh(), &name("mlp.c_proj"))?;
            for (old, new) in cache.into_iter().zip(updated) {
                b.donate(old, new);
                results.push(new);
            }
        }
        let last = pass.layer_norm(x.slice_in_dim(0, count - 1..count), "ln_f")?;
        let head = pass.weight("head.weight").unwrap_or_else(|_| embeddings.transpose(&[1, 0]));
        results.insert(0, last.matmul(head).argmax(1));
        Ok(b.build(results)?)
    }
}

/// What the layers of one module share.
struct Pass<'b> {
    model: &'b Model,
    weights: BTreeMap<&'b str, Value<'b>>,
    position: Value<'b>,
    count: usize,
    capacity: usize,
}

impl<'b> Pass<'b> {
    fn weight(&self, name: &str) -> Result<Value<'b>> {
        let weight = self.weights.get(name).copied().with_context(|| format!("the model has no {name}"))?;
        Ok(self.weights.get(&*format!("{name}.scales")).map_or(weight, |&scales| dequantized(weight, scales)))
    }

    fn dense(&self, x: Value<'b>, name: &str) -> Result<Value<'b>> {
        Ok(x.matmul(self.weight(&format!("{name}.weight"))?) + self.weight(&format!("{name}.bias"))?)
    }

    fn layer_norm(&self, x: Value<'b>, name: &str) -> Result<Value<'b>> {
        let (scale, offset) = (self.weight(&format!("{name}.weight"))?, self.weight(&format!("{name}.bias"))?);
        Ok(x.layer_norm(scale, offset, self.model.epsilon))
    }

    /// `projected` holds each token's query, key and value. Also returns the updated cache.
    fn attention(&self, projected: Value<'b>, [keys, values]: [Value<'b>; 2]) -> (Value<'b>, [Value<'b>; 2]) {
        let (b, heads, width) = (projected.builder(), self.model.heads, self.model.width);
        let [query, key, value] = [0, 1, 2].map(|part| {
            let part = projected.slice_in_dim(1, part * width..(part + 1) * width);
            part.reshape(&[self.count, heads, width / heads]).transpose(&[1, 0, 2])
        });
        let starts = [b.scalar(S32, 0), self.position, b.scalar(S32, 0)];
        let (keys, values) = (keys.dynamic_update_slice(key, &starts), values.dynamic_update_slice(value, &starts));

        let dims = [heads, self.count, self.capacity];
        let scores = query.dot(keys, &Dot::contracting(&[2], &[2]).batch(&[0], &[0])) / ((width / heads) as f64).sqrt();
        let is_past = b.iota(S32, &dims, 2).le(b.iota(S32, &dims, 1) + self.position);
        let weights = is_past.select(scores, f32::NEG_INFINITY).softmax(2);
        (weights.matmul(values).transpose(&[1, 0, 2]).reshape(&[self.count, width]), [keys, values])
    }
}
