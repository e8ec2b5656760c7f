"""Sends the `embed` example requests of every shape in a bundle, and compares its answers with ONNX Runtime's.

    python scripts/embed_versus_onnxruntime.py minilm.helio    (needs onnxruntime, tokenizers>=1, huggingface_hub)

examples/embed/export.py tells how to make the bundle. This also prints the bundle's size and the server's peak memory,
and fails if either is over its limit.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# Each of these is one token.
WORDS = "the a cat dog river bank money runs sleeps under over green quickly music city old new and of in".split()
MAX_ERROR, MAX_FILE_RATIO, MAX_RESIDENT_BYTES = 1e-5, 1.25, 300e6


def reference(session: Any, encoder: Any, sentence: str) -> np.ndarray:
    ids = np.array([encoder.encode(sentence).ids], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    mean = session.run(None, inputs)[0][0].mean(0)
    return np.asarray(mean / np.linalg.norm(mean))


def serve(command: list[str], requests: list[list[str]]) -> tuple[list[Any], int]:
    """Returns the answers in the order of the requests, and the peak of the server's resident bytes."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdin and server.stdout
        lines = "".join("\t".join(batch) + "\n" for batch in requests)
        threading.Thread(target=print, args=[lines], kwargs={"end": "", "file": server.stdin, "flush": True}).start()
        answers = [json.loads(server.stdout.readline()) for _ in requests]
        status = Path(f"/proc/{server.pid}/status").read_text()
    return sorted(answers, key=lambda answer: answer["request"]), int(status.split("VmHWM:")[1].split()[0]) * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--built", type=Path, default=Path("target/release"), help="the folder of `helio` and `embed`")
    args = parser.parse_args()
    description = json.loads(subprocess.check_output([args.built / "helio", "inspect", args.bundle, "--json"]))
    shapes = [(entry["sizes"]["b"], entry["sizes"]["n"]) for entry in description["entries"]]

    # The tokenizer adds two tokens. Each shape is met exactly once, and once by a request that is padded to it.
    choose = random.Random(0)
    requests = []
    for batch, length in shapes:
        for longest in (length - 2, length - 3):
            counts = [longest] + [choose.randint(1, longest) for _ in range(batch - 1)]
            requests.append([" ".join(choose.choices(WORDS, k=count)) for count in counts])
    choose.shuffle(requests)
    tokenizer_path = hf_hub_download(MODEL, "tokenizer.json")
    answers, resident_bytes = serve([str(args.built / "embed"), str(args.bundle), tokenizer_path], requests)

    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(tokenizer_path)
    tokenizer.padding = tokenizer.truncation = None
    encoder = tokenizer.compile()
    expected = [reference(session, encoder, sentence) for batch in requests for sentence in batch]
    error = np.abs(np.array([row for answer in answers for row in answer["embeddings"]]) - expected).max()
    ratio = args.bundle.stat().st_size / Path(hf_hub_download(MODEL, "model.safetensors")).stat().st_size
    print(f"{len(shapes)} shapes, {len(expected)} sentences: the largest difference is {error:.2g}")
    print(f"the file is {ratio:.3f} times the weights, and the server peaked at {resident_bytes / 1e6:.0f} MB")
    return 0 if error < MAX_ERROR and ratio < MAX_FILE_RATIO and resident_bytes < MAX_RESIDENT_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
