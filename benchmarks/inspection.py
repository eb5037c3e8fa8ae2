"""Compare `gptcli inspect` with Transformers' eager attention, and measure its time and the size of its page.

    OMP_NUM_THREADS=1 python benchmarks/inspection.py [MODEL ...]

Each model reads the first 100 tokens of the text below, in fp32. The time is in CPU seconds, and covers everything but
Python's imports: finding and loading the model, the forward pass and writing the page. It exits with 1 if a loss or an
attention weight is further than 1e-3 from Transformers'.
"""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gptcli import api

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]
TOKENS, ROUNDS, TOLERANCE = 100, 3, 1e-3
TEXT = (
    "Mr and Mrs Quilby kept a lighthouse on the north coast. Every night Mrs Quilby climbed the stairs to light the "
    "lamp, and every morning her husband climbed them to put it out. In forty years they had met on the stairs only "
    "twice. The first time, they talked about the weather; the second time, a ship ran aground while they argued over "
    "whose turn it was. Nobody drowned, and the cargo of oranges fed the village until spring. After that they left "
    "notes for each other on the ninety-first step, under a stone, and neither of them ever mentioned the ship again."
)


def measure(model: str, page: Path) -> dict[str, object]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[:, :TOKENS]
    seconds = []
    for _ in range(ROUNDS):
        began = time.process_time()
        found = api.inspect(model, tokenizer.decode(ids[0]), out=page, overwrite=True, device="cpu")
        seconds.append(round(time.process_time() - began, 2))
    assert [token.id for token in found.tokens] == ids[0].tolist() and len(found.tokens) == TOKENS

    reference = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        expected = reference(ids, output_attentions=True)
    losses = torch.nn.functional.cross_entropy(expected.logits[0, :-1], ids[0, 1:], reduction="none")
    return {
        "model": model,
        "loss_error": float((torch.tensor([token.loss for token in found.tokens[1:]]) - losses).abs().max()),
        "attention_error": float((torch.tensor(found.attention) - torch.cat(expected.attentions)).abs().max()),
        "cpu_seconds": seconds,
        "page_bytes": page.stat().st_size,
    }


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        rows = [measure(model, Path(folder, "page.html")) for model in sys.argv[1:] or MODELS]
    print(json.dumps(rows, indent=1))
    sys.exit(not all(row[key] <= TOLERANCE for row in rows for key in ("loss_error", "attention_error")))
