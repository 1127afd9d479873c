"""Sample, save, update: a training loop on the demo's model, with no GPU. docs/weights.md says how to run it.

The "trainer" is a random search that rewards short replies. A real one would take a gradient step instead.
"""

import json
import os
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np

import baton

SNAPSHOT = "hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/12fd25f77366fa6b3b4b768ec3050bf629380bac"
QUESTIONS = [[{"role": "user", "content": f"What is the capital of {land}?"}] for land in ("France", "Peru", "Japan")]


def model_directory() -> Path:
    return Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"), SNAPSHOT)


def save_mutant(source: Path, target: Path, noise: float, seed: int) -> Path:
    """Writes a checkpoint whose layer norms differ a little from those in `source`, which are in bfloat16."""
    data = bytearray((source / "model.safetensors").read_bytes())
    (header_size,) = struct.unpack_from("<Q", data)
    random = np.random.default_rng(seed)
    for name, tensor in json.loads(data[8 : 8 + header_size]).items():
        if name.endswith("input_layernorm.weight"):
            start, end = tensor["data_offsets"]
            bits = np.frombuffer(data, "<u2", count=(end - start) // 2, offset=8 + header_size + start)
            values = (bits.astype("<u4") << 16).view("<f4") * random.normal(1, noise, bits.size).astype("<f4")
            bits[:] = values.view("<u4") >> 16
    target.mkdir()
    (target / "model.safetensors").write_bytes(data)
    return target


def sample(pool: baton.Pool) -> float:
    """The reward of the pool's present weights."""
    outputs = pool.chat(QUESTIONS, max_tokens=12, temperature=0)
    reward = -sum(len(output.text) for output in outputs) / len(outputs)
    print(f"version {outputs[0].weights_version}: reward {reward:.1f}, {outputs[0].text!r}")
    return reward


def train(pool: baton.Pool, checkpoints: Path, steps: int) -> None:
    best = model_directory()
    best_reward = sample(pool)
    for step in range(1, steps + 1):
        checkpoint = save_mutant(best, checkpoints / f"step-{step}", noise=0.2, seed=step)
        pool.update_weights(checkpoint, version=step)
        reward = sample(pool)
        if reward > best_reward:
            best = checkpoint
            best_reward = reward


if __name__ == "__main__":
    manifest = Path(__file__).with_name("pool.yaml")
    vllm = sys.argv[1] if len(sys.argv) > 1 else None
    with tempfile.TemporaryDirectory() as folder, baton.Pool.from_manifest(manifest, vllm=vllm) as local:
        train(local, Path(folder), steps=3)
