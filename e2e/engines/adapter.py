"""Makes a small LoRA adapter for SmolLM2-135M, with random weights large enough to change what the model says."""

import json
import struct

import numpy as np

RANK = 8
HIDDEN_SIZE = 576
LAYERS = range(30)
VALUE_SIZE = 192


def write_adapter(directory, seed=0):
    """It adapts the value projection, so the KV cache itself differs from the base model's."""
    random = np.random.default_rng(seed)
    header, data = {}, b""
    for layer in LAYERS:
        for matrix, shape in {"A": (RANK, HIDDEN_SIZE), "B": (VALUE_SIZE, RANK)}.items():
            weights = random.normal(0, 0.1, shape).astype("<f4").tobytes()
            name = f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{matrix}.weight"
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(weights)]}
            data += weights
    index = json.dumps(header).encode()
    (directory / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(index)) + index + data)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["v_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return directory
