#!/usr/bin/env bash
# Builds each example and checks its result. The weights of GPT-2 and MiniLM, 440 MB, are downloaded once.
# The arguments go to `cargo build`.
#
#   PROFILE     release (the default) or dev
#   GPT2_MODEL  a folder with distilgpt2, in place of the download
#   EMBED_MODEL a folder with all-MiniLM-L6-v2, in place of the download
#   SELECTION   the packages for the build without the compiler, as in check_runner.sh
#   JAX_PYTHON  a Python that has JAX, to export the deployed model afresh
set -euo pipefail
cd "$(dirname "$0")/.."

readonly max_server_bytes=5000000
profile=${PROFILE:-release}
built=${CARGO_TARGET_DIR:-target}/${profile/dev/debug}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The whole workspace, so that the features, and so the compiled crates, are those of the tests.
cargo build --locked --profile "$profile" --workspace --bins --examples "$@"

# These check their own results.
for example in train custom_call data_parallel; do
    echo "== $example"
    "$built/examples/$example"
done

echo "== gpt2"
"$built/gpt2" --json --model "${GPT2_MODEL:-distilbert/distilgpt2}" >"$work/gpt2.json"
diff <(jq -c '{prompt, tokens}' "$work/gpt2.json") <(jq -c . examples/gpt2/reference_tokens.json)
echo "the tokens are the reference's"
for type in int8 int4; do
    # Rounding may change a later token, and then all that follow it.
    "$built/gpt2" --json --model "${GPT2_MODEL:-distilbert/distilgpt2}" --quantize $type --tokens 8 >"$work/gpt2.json"
    diff <(jq -c '.tokens[:1]' "$work/gpt2.json") <(jq -c '.tokens[:1]' examples/gpt2/reference_tokens.json)
    echo "in $type, the first token is the reference's"
done

echo "== embed"
minilm=${EMBED_MODEL:-${XDG_CACHE_HOME:-$HOME/.cache}/helio-embed}
for file in model.safetensors tokenizer.json; do
    if [[ ! -e $minilm/$file ]]; then
        curl --fail --silent --show-error --location --retry 3 --create-dirs --output "$minilm/$file.part" \
            "https://huggingface.co/sentence-transformers/all-MiniLM-L6-v2/resolve/main/$file"
        mv "$minilm/$file.part" "$minilm/$file"
    fi
done
"$built/helio" compile --module_file=examples/embed/minilm.export --weights="$minilm/model.safetensors" \
    --sizes=b=1,2 --sizes=n=8,32 --output_file="$work/minilm.helio"
# The reference has the start of each embedding, from ONNX Runtime.
reference=examples/embed/reference.json
jq -r '.[] | map(.sentence) | @tsv' $reference | "$built/embed" "$work/minilm.helio" "$minilm/tokenizer.json" |
    jq -e --slurp --slurpfile reference $reference '
        [[sort_by(.request)[].embeddings[][:8][]], [$reference[0][][].start[]]] | transpose | map(.[0] - .[1] | fabs)
        | max < 1e-5' >/dev/null
echo "the embeddings are the reference's"

echo "== deploy"
cp examples/deploy/{model.hlo,answers.tsv} "$work"
if [[ -n ${JAX_PYTHON:-} ]]; then
    "$JAX_PYTHON" examples/deploy/export.py "$work/model.hlo" >"$work/answers.tsv"
fi
"$built/helio" compile --module_file="$work/model.hlo" --output_file="$work/model.helio" --platform=cpu
tree=$(cargo tree --locked -p deploy -p embed --edges normal,build)
if grep -Ei 'llvm|inkwell' <<<"$tree"; then
    echo "the servers depend on the crates above" >&2
    exit 1
fi
read -ra selection <<<"${SELECTION:--p deploy}"
cargo build --locked --profile "$profile" --no-default-features "${selection[@]}" --bin deploy
cut -f 1 "$work/answers.tsv" | "$built/deploy" "$work/model.helio" | paste "$work/answers.tsv" - |
    awk -F '\t' '{ print } $3 == "" || ($2 - $3) ^ 2 > 0.0015 ^ 2 { wrong = 1 } END { exit wrong || NR == 0 }'
echo "the answers are JAX's"
if [[ $profile == release ]]; then
    symbols=$(nm --demangle "$built/deploy")
    if grep -m 5 -E 'cpu_custom_calls::|faer::|gpu_runtime::cuda::|gpu_sim::|GpuExecutable' <<<"$symbols"; then
        echo "the server contains LAPACK or the GPU's runtime" >&2
        exit 1
    fi
    strip -o "$work/deploy" "$built/deploy"
    size_bytes=$(wc -c <"$work/deploy")
    echo "the server has no LAPACK and no GPU, and takes $size_bytes bytes of the $max_server_bytes allowed"
    ((size_bytes < max_server_bytes))
fi
