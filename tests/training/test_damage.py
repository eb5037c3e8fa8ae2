"""Each stored file is cut short, emptied or given a wrong type in turn. No command may end in a raw error."""

import json
import shlex
import shutil
from functools import cache
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gptcli.cli.app import app
from tests.past.test_past import EXPECTED, assert_has, copy_of
from tests.support import MICRO, prose, run, run_json, weights_of

RESUME = EXPECTED["v1"]["unfinished"]["stopped-pretraining"]["command"] + " --out stopped-pretraining"
STUDY = EXPECTED["v1"]["study"]["command"] + " --out study"
SCORE = "eval classification --precision fp32"
CHECKPOINT = "stopped-pretraining/checkpoints/*/"
# A file, the command that meets it, and whether that is refused. If not, it gives the undamaged result.
CASES = [
    ("classification/run.json", SCORE, True),
    ("classification/config.json", SCORE, True),
    ("classification/model.safetensors", SCORE, True),
    ("classification/tokenizer.json", SCORE, True),
    ("classification/tokenizer_config.json", SCORE, True),
    ("classification/metrics.jsonl", SCORE, False),
    ("classification/scores-dev.jsonl", "compare classification classification", True),
    ("lm/generation_config.json", "generate lm the --seed 0 --max-new-tokens 3", False),
    ("stopped-pretraining/run.json", RESUME, True),
    ("stopped-pretraining/metrics.jsonl", RESUME, False),
    ("stopped-pretraining/tokenizer.json", RESUME, False),
    (CHECKPOINT + "state.json", RESUME, False),
    (CHECKPOINT + "model.safetensors", RESUME, False),
    (CHECKPOINT + "optimizer.safetensors", RESUME, False),
    ("study/study.json", STUDY, True),
    ("study/report.json", STUDY, False),
    ("study/cells/moods-*/run.json", STUDY, True),
    ("study/cells/moods-*/scores-dev.jsonl", STUDY, True),
    ("study/pretraining/*/run.json", STUDY, True),
]


def with_wrong_types(content):
    """Keep the outer shape of JSON, and make every value of it a list."""
    try:
        lines = [json.loads(content)] if content.count(b"\n{") == 0 else list(map(json.loads, content.splitlines()))
    except ValueError:
        return b"[1, 2]"
    spoilt = [{key: [["x"]] for key in line} if isinstance(line, dict) else [1, 2] for line in lines]
    return "\n".join(map(json.dumps, spoilt)).encode()


def ways_to_damage(content):
    return list(dict.fromkeys([content[: len(content) // 2], b"", b"[1, 2]", with_wrong_types(content)]))


def outcome(command):
    result = CliRunner().invoke(app, [*shlex.split(command), "--json"])
    if result.exit_code:
        return result.exit_code, result.stderr
    return 0, {key: value for key, value in json.loads(result.stdout).items() if key != "tokens_per_second"}


def restore():
    for folder in ("stopped-pretraining", "study"):
        shutil.rmtree(folder, ignore_errors=True)
    copy_of("v1")


@cache
def undamaged_result(command):
    restore()
    return outcome(command)[1]


@pytest.mark.parametrize(("pattern", "command", "is_refused"), CASES, ids=[case[0] for case in CASES])
def test_a_damaged_file_is_named_with_a_way_out_or_does_no_harm(pattern, command, is_refused):
    sound = None if is_refused else undamaged_result(command)
    restore()
    for damaged in ways_to_damage(min(Path().glob(pattern)).read_bytes()):
        restore()
        path = min(Path().glob(pattern))
        path.write_bytes(damaged)
        status, said = outcome(command)
        if is_refused:
            assert status == 2 and path.name in said and "Restore" in said, said
        else:
            assert status == 0, said
            assert_has(said, sound)


@pytest.mark.parametrize("wrong", [{"result": {}}, {"result": None}, {"settings": {"max_length": "long"}}])
def test_a_record_with_a_wrong_part_is_damaged(wrong):
    restore()
    path = Path("classification/run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | wrong))
    status, said = outcome(SCORE)
    assert status == 2 and "run.json is damaged" in said


@pytest.mark.parametrize("pattern", ["tokens/*.bin", "tokens/*.json", "tokenizers/*.json"])
def test_a_damaged_cache_is_built_again(pattern, monkeypatch):
    monkeypatch.setenv("GPTCLI_CACHE", "cache")
    Path("text.txt").write_text(prose(40))
    command = ["pretrain", "text.txt", *MICRO, "--steps", 1, "--overwrite"]
    run(*command, "--out", "sound")
    (path,) = Path("cache").glob(pattern)
    content = path.read_bytes()
    for damaged in [*ways_to_damage(content), content[: len(content) // 2].ljust(len(content), b"\0")]:
        path.write_bytes(damaged)
        assert run_json(*command, "--out", "again")["steps"] == 1 and weights_of("again") == weights_of("sound")
