"""Store very small artefacts of the installed gptcli, which every later version must open, resume and score.

    python -m tests.past.store tests/past/FOLDER

Each release gets a folder of its own, which is never made again. Commit 664b882 made v1, 6663139 made v0.2.0, and
b999068 made v0.3.0. List here only what no earlier folder covers.
"""

import json
import os
import random
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

import pytest
import tokenizers
import torch
import transformers as hf

from tests.past.promises import interface, losses
from tests.support import THINGS, prose, read_lines, run, run_json, stop_at, write_rows, write_task

FINETUNE = "finetune --steps 6 --batch-size 8 --precision fp32"
AS_ON_A_LARGE_MODEL = "--lora 2 --set merge_lora=true --set keep_layers=2 --set freeze_layers=1 --set dropout=0"
PROMPT = f"{FINETUNE} --model llama {AS_ON_A_LARGE_MODEL} --set temperature=1.3 --set 'prompt=the {{text}} is'"
ABLATE = "ablate study.yaml --scale scale.yaml --corpus corpus.txt --precision fp32"
FINISHED = {
    "lm": "pretrain corpus.txt --preset preset.yaml --precision fp32",
    "lstm": "pretrain corpus.txt --preset preset.yaml --precision fp32 --set backbone=lstm",
    "prompt": f"{PROMPT} --train moods.csv",
    "prompt-pairs": f"{FINETUNE} --train pairs.csv --dev more-pairs.csv --model lm",
    "prompt-multi-label": f"{FINETUNE} --train things.csv --model lm --multi-label",
    "folds": f"{PROMPT} --train moods.csv --folds 2",
    "continued": f"{FINETUNE} --train more-moods.csv --model prompt",
}
STOPPED = ["lstm", "prompt", "folds"]
RECIPES = {
    "preset.yaml": "settings: {layers: 2, width: 8, heads: 2, context: 32, vocab_size: 270, batch_size: 4, steps: 8,\n"
    "  lr: 1.0e-2, finetune_lr: 3.0e-3}",
    "scale.yaml": "preset: preset.yaml\nsettings: {steps: 3, max_examples: 30}",
    "study.yaml": "tasks: [moods.csv]\n"
    "variants: [{name: paper}, {name: lstm, pretraining: {backbone: lstm}},\n"
    "  {name: prompt, settings: {method: prompt}}]",
}


def save_stock_model(folder, config, start_token):
    """Save random weights, with a tokenizer that may begin every text with a start token."""
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator([prose(20)], 280, special_tokens=["<s>", "<|endoftext|>"], show_progress=False)
    tokenizer = tokenizers.Tokenizer.from_str(learner.to_str())
    special = {"eos_token": "<|endoftext|>"}
    if start_token:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 0)])
        special["bos_token"] = "<s>"
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write_inputs():
    Path("corpus.txt").write_text(prose(40))
    write_task("moods.csv", "classification", 40)
    write_task("more-moods.csv", "classification", 30, seed=1)
    write_task("pairs.csv", "entailment", 40)
    write_task("more-pairs.csv", "entailment", 12, seed=1)
    rng = random.Random(0)
    chosen = [rng.sample(THINGS[:3], rng.randint(1, 2)) for _ in range(40)]
    rows = [{"text": f"{n} of the {' and '.join(some)}", "labels": ";".join(some)} for n, some in enumerate(chosen)]
    write_rows("things.csv", rows)
    for name, text in RECIPES.items():
        Path(name).write_text(f"format_version: 1\n{text}\n")
    shape = {"vocab_size": 280, "hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    shape |= {"max_position_embeddings": 48, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.2}
    save_stock_model("llama", hf.LlamaConfig(**shape, intermediate_size=16, num_key_value_heads=1), start_token=True)


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    write_inputs()
    scratch = Path(tempfile.mkdtemp())
    expected = {"interface": interface(), "finished": {}, "unfinished": {}, "text": {}, "predictions": {}}
    for name, command in FINISHED.items():
        words = shlex.split(command)
        result = run_json(*words, "--out", name)
        expected["finished"][name] = {"command": command, "result": result, "losses": losses(name)}
        if words[0] == "pretrain":
            expected["text"][name] = run_json("eval", name, "--text", "corpus.txt", "--precision", "fp32")["metrics"]
        else:
            file, out = words[words.index("--train") + 1], scratch / f"{name}.jsonl"
            run("predict", name, file, "--out", out, "--probabilities", "--precision", "fp32")
            expected["predictions"][name] = {"file": file, "first_rows": read_lines(out)[:4]}
    expected["study"] = {"command": ABLATE, "result": run_json(*shlex.split(ABLATE), "--out", "study")}
    with pytest.MonkeyPatch.context() as patch:
        stop_at(patch, 3)
        run(*shlex.split(ABLATE), "--out", "stopped-study", status=130)
    run("export", "prompt", "--out", "export")
    for name in STOPPED:
        words, stopped = shlex.split(FINISHED[name]), f"stopped-{name}"
        with pytest.MonkeyPatch.context() as patch:
            stop_at(patch, 3)
            run(*words, "--out", stopped, status=130)
        shutil.copytree(stopped, scratch / stopped)
        resumed = run(*words, "--out", scratch / stopped).stderr
        step = int(resumed.split("Resuming from step ")[1].split()[0])
        expected["unfinished"][stopped] = {"command": FINISHED[name], "step": step, "losses": losses(scratch / stopped)}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")

    for path in [*Path().rglob("*.png"), *Path().rglob("*.lock")]:  # nothing reads these
        path.unlink()
    for path in Path().rglob("*"):  # to make it movable
        if path.is_file() and path.suffix != ".safetensors":
            path.write_text(path.read_text().replace(f"{folder}{os.sep}", "").replace(str(folder), "."))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
