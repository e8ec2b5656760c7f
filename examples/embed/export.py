"""Exports a BERT sentence encoder, such as sentence-transformers/all-MiniLM-L6-v2, for any batch and length.

    pip install jax flatbuffers safetensors huggingface_hub
    hf download sentence-transformers/all-MiniLM-L6-v2 config.json model.safetensors tokenizer.json --local-dir minilm
    JAX_PLATFORMS=cpu python examples/embed/export.py minilm minilm.export
    helio compile --module_file=minilm.export --weights=minilm/model.safetensors --output_file=minilm.helio \
        --sizes=b=1,2,3,4,5 --sizes=n=8,12,16,20,24,32,40,48,56,64,80,96,112,128,144,160,176,192,224,256
    echo 'A cat sat on the mat.' | cargo run --release -p embed -- minilm.helio minilm/tokenizer.json

The export holds no weights. Its first argument has a leaf for each tensor of the model's file, under that tensor's
name. Without JAX, start from the copy in examples/embed/minilm.export.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from safetensors.numpy import load_file


def encoder(config: dict[str, Any]) -> Any:
    heads = config["num_attention_heads"]

    def embed(weights: dict[str, jax.Array], ids: jax.Array, mask: jax.Array) -> jax.Array:
        def linear(name: str, x: jax.Array) -> jax.Array:
            return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

        def normalize(name: str, x: jax.Array) -> jax.Array:
            centered = x - x.mean(-1, keepdims=True)
            scale = jax.lax.rsqrt((centered * centered).mean(-1, keepdims=True) + config["layer_norm_eps"])
            return centered * scale * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

        batch, length = ids.shape
        x = weights["embeddings.word_embeddings.weight"][ids] + weights["embeddings.token_type_embeddings.weight"][0]
        x = normalize("embeddings", x + weights["embeddings.position_embeddings.weight"][:length])
        hidden = jnp.where(mask[:, None, None, :] > 0, 0.0, -1e30)
        for layer in (f"encoder.layer.{number}" for number in range(config["num_hidden_layers"])):
            query, key, value = (
                linear(f"{layer}.attention.self.{part}", x).reshape(batch, length, heads, -1)
                for part in ("query", "key", "value")
            )
            scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5 + hidden
            attended = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value).reshape(x.shape)
            x = normalize(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", attended))
            inner = jax.nn.gelu(linear(f"{layer}.intermediate.dense", x), approximate=False)
            x = normalize(f"{layer}.output", x + linear(f"{layer}.output.dense", inner))
        # Scaling to unit length makes the sum over the tokens as good as their mean.
        pooled = (x * mask[:, :, None]).sum(1)
        return pooled / jnp.maximum(jnp.linalg.norm(pooled, axis=-1, keepdims=True), 1e-12)

    return embed


def main(folder: Path, output: Path) -> None:
    # The file has a tensor of int64, and the export must declare it as that.
    jax.config.update("jax_enable_x64", True)
    # The export's source locations should not hold the folders of the machine that made it.
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    weights = {name: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    shape = jax.export.symbolic_shape("b, n", constraints=[f"n <= {config['max_position_embeddings']}"])
    tokens = jax.ShapeDtypeStruct(shape, jnp.uint32)
    exported = jax.export.export(jax.jit(encoder(config)), platforms=["cpu"])(weights, tokens, tokens)
    output.write_bytes(exported.serialize())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
