"""Print as JSON how many texts a run, or a stock pipeline on its export, scores in a second. speed.py runs it.

    python benchmarks/scoring.py RUN_OR_EXPORT TEXTS.json DEVICE PRECISION [BATCH_SIZE]

Loading is not timed. The pipeline gets its texts sorted by length and, without a batch size, first finds its best.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from os.path import commonprefix
from pathlib import Path
from statistics import mean


def seconds(score: Callable[[list[str]], object], texts: list[str]) -> float:
    began = time.perf_counter()
    score(texts)
    return time.perf_counter() - began


def time_gptcli(folder: str, texts: list[str], device: str, precision: str) -> dict[str, object]:
    from gptcli import api

    score = api.load(folder, device=device, precision=precision).predict
    score(texts[:8])
    return {"examples_per_second": len(texts) / seconds(score, texts)}


def time_pipeline(folder: str, texts: list[str], device: str, precision: str, size: str = "") -> dict[str, object]:
    from transformers import pipeline

    dtype = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[precision]
    classify = pipeline("text-classification", folder, device=device, dtype=dtype)
    ids = {text: classify.tokenizer(text).input_ids for text in texts}
    texts = sorted(texts, key=lambda text: len(ids[text]))
    classify(texts[:8], batch_size=8)
    variants = {str(size): partial(classify, batch_size=size) for size in (8, 32)}
    size = size or min(variants, key=lambda name: seconds(variants[name], texts))
    speed = len(texts) / seconds(variants[size], texts)
    length, shared = mean(map(len, ids.values())), len(commonprefix(list(ids.values())))  # noqa: RUF071
    return {"examples_per_second": speed, "variant": size, "length": length, "shared": shared}


if __name__ == "__main__":
    folder, file, *others = sys.argv[1:]
    measure = time_gptcli if Path(folder, "run.json").exists() else time_pipeline
    print(json.dumps(measure(folder, json.loads(Path(file).read_bytes()), *others)))
