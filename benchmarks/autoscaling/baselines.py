"""The settings at which the simple rules are tried. They are chosen on the very load that judges them."""

from typing import Any


def _queue(interval: str, window: str) -> dict[str, Any]:
    return {"policy": "queue", "interval": interval, "scaleDownWindow": window}


def _thresholds(
    load: str, prefill: tuple[int, int], decode: tuple[float, float], interval: str, window: str
) -> dict[str, Any]:
    thresholds = {
        "load": load,
        "prefillLowTokens": prefill[0],
        "prefillHighTokens": prefill[1],
        "decodeLowUsage": decode[0],
        "decodeHighUsage": decode[1],
    }
    return {"policy": "thresholds", "interval": interval, "scaleDownWindow": window, "thresholds": thresholds}


BASELINES = [
    # The published thresholds. Steps pass 80 ms at a third of the KV cache, so the others lower the decode thresholds.
    _thresholds("max", (800, 8192), (0.6, 0.9), "10s", "2m"),
    _thresholds("mean", (4000, 16384), (0.17, 0.28), "10s", "1m"),
    _thresholds("mean", (3000, 12000), (0.18, 0.26), "10s", "2m"),
    _thresholds("mean", (5000, 10000), (0.2, 0.26), "20s", "4m"),
    _thresholds("mean", (8000, 20000), (0.21, 0.28), "10s", "2m"),
    _thresholds("max", (8000, 24000), (0.21, 0.3), "10s", "1m"),
    _queue("60s", "60s"),
    _queue("10s", "10s"),
    _queue("3m", "10s"),
]
