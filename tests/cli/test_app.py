"""What holds for every command: help, errors, and output that survives its console."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from gptcli import __version__
from gptcli.cli.app import app
from gptcli.system import hub
from tests.support import MICRO, ROOT, error_of, run_python, sets

COMMANDS = [
    [],
    *([name] for name in get_command(app).commands),
    *(["recipes", name] for name in ("list", "show", "copy")),
]


def test_help_imports_nothing_heavy():
    code = "import sys; from gptcli.cli.app import app; app(['--help'], standalone_mode=False); print(*sys.modules)"
    modules = run_python("-c", code).stdout.split()
    assert "typer" in modules and not {"torch", "transformers", "numpy", "pydantic"} & set(modules)


def test_the_libraries_load_without_scipy_and_leave_it_and_the_garbage_collector_usable():
    code = "import gc, sys; from gptcli.cli.startup import import_libraries; import_libraries(); "
    code += "print('torch' in sys.modules, 'scipy' in sys.modules, gc.isenabled()); import scipy; print('imported')"
    assert run_python("-c", code, timeout=600).stdout.split() == ["True", "False", "True", "imported"]


@pytest.mark.parametrize(
    ("own", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")]
)
def test_idle_threads_spin_briefly_unless_the_user_has_chosen(own, spins):
    code = "import gptcli, os; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert run_python("-c", code, env={"GOMP_SPINCOUNT": None, "OMP_WAIT_POLICY": None} | own).stdout == f"{spins}\n"


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_every_help_has_examples(command):
    text = CliRunner().invoke(app, [*command, "--help"]).stdout
    assert "Examples:" in text and "<bool>" not in text


def test_version_and_completion():
    assert run_python("-m", "gptcli", "--version").stdout == f"gptcli {__version__}\n"
    asking = {"_GPTCLI_COMPLETE": "complete_bash", "COMP_WORDS": "gptcli fine", "COMP_CWORD": "1"}
    assert run_python("-m", "gptcli", env=asking).stdout == "finetune\n"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["pretrain", "missing.txt"], "missing.txt does not exist"),
        (["pretrain", "empty.txt"], "empty.txt) is empty"),
        (["pretrain", "hollow"], "hollow has no text"),
        (["pretrain", "image.txt"], "image.txt is a binary file"),
        (["pretrain", "short.txt"], "--set context=N"),
        (["pretrain", "rows.jsonl"], "--set text_column=NAME"),
        (["pretrain", "someone/books"], "cannot be downloaded from the Hub"),
        (["pretrain", "--preset", "smal"], 'Did you mean "small"'),
        (["pretrain", *sets(dropuot=0)], 'Did you mean "dropout"'),
        (["pretrain", *sets(lm_coef=0)], 'no setting "lm_coef" for this command'),
        (["pretrain", *sets(width=50)], "multiple of heads"),
        (["pretrain", "--set", "steps"], "key=value"),
        (["pretrain", "--lr", "nan"], "lr"),
        (["pretrain", "--steps", 0], "steps"),
        (["pretrain", "--device", "tpu"], 'no device "tpu"'),
        (["pretrain", "short.txt", "--out", "short.txt"], "Cannot use short.txt as a folder"),
        (["pretrain", ".", "--out", "."], "holds part of the corpus"),
        (["ablate", "--scale", "demo", "--set", "pretraining.minutes=1"], "not minutes"),
        (["pretrain", "short.txt", "--tracker", "tensorbord"], 'Did you mean "tensorboard"'),
        (["finetune"], "either --task"),
        (["finetune", "--task", "rtee"], 'Did you mean "rte"'),
        (["finetune", "--task", "rte"], "with --data, or put it at data/RTE. Files expected: train.tsv"),
        (["finetune", "--task", "rte", "--data", "nowhere"], "nowhere does not exist"),
        (["finetune", "--task", "docstrings"], "--model openai-community/gpt2"),
        (["finetune", "--task", "docstrings", "--model", "runs/typo"], "runs/typo does not exist"),
        (["finetune", "--task", "docstrings", "--model", "bert"], 'of type "bert"'),
        (["finetune", "--task", "docstrings", "--model", "hollow"], "no config.json"),
        (["finetune", "--task", "code.yaml"], "code.yaml, line 1: not valid YAML"),
        (["finetune", "--task", "typo.yaml"], 'no key "lables". Did you mean "labels"'),
        (["finetune", "--task", "future.yaml"], "needs a newer gptcli"),
        (["generate", "future"], "needs a newer gptcli"),
        (["eval", "bert", "--text", "short.txt", "--split", "dev"], "--split does not go with --text"),
        (["ablate"], "--scale demo"),
        (["ablate", "table6"], "no study"),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else "",
)
def test_a_mistake_gets_a_short_error_and_leaves_no_run(command, words):
    for folder in ("hollow", "bert", "future"):
        Path(folder).mkdir()
    for name, content in {
        "empty.txt": " \n",
        "image.txt": "GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;",
        "short.txt": "Only a few words.",
        "rows.jsonl": json.dumps({"a": "x", "b": "y"}),
        "bert/config.json": json.dumps({"model_type": "bert"}),
        "future/run.json": json.dumps({"format_version": 99}),
        "future.yaml": "format_version: 99",
        "code.yaml": "name: !!python/object/apply:os.mkdir [runs/sprung]",
        "typo.yaml": "name: x\nformat: classification\nlables: [a, b]",
    }.items():
        Path(name).write_text(content)
    message = error_of(*command)
    assert words in message and len(message.splitlines()) <= 2 and not list(Path().glob("runs/*"))


def test_a_language_model_is_not_scored_as_a_task(pretrained):
    assert "--text or --zero-shot" in error_of("eval", pretrained)


def test_a_hub_that_never_answers_is_given_up_on(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "PROBE_SECONDS", 0.1)
        assert "cannot be reached" in error_of("generate", "someone/model", "text")
        assert "cannot be reached" in error_of("finetune", "--task", "rte")


def test_a_legacy_console_gets_plain_output_with_no_library_chatter(corpus):
    words = ["-m", "gptcli", "pretrain", corpus, *MICRO, "--steps", 1, "--out", "模型", "--tracker", "tensorboard"]
    done = run_python(*words, env={"PYTHONIOENCODING": "cp1252", "GPTCLI_CACHE": None, "HF_HOME": "home"})
    assert done.returncode == 0 and r"\u6a21\u578b" in done.stdout and "\x1b" not in done.stdout + done.stderr
    assert [line.split()[0] for line in done.stderr.splitlines()] == [
        "Model:",
        "The",
        "Corpus:",
        "Training",
        "Warning:",
    ]
    assert list(Path("home/gptcli/tokens").glob("*.bin"))


def test_every_flag_that_takes_one_value_is_refused_when_given_twice():
    refused, root = 0, get_command(app)
    for words in COMMANDS[1:]:
        command = root.commands[words[0]] if len(words) == 1 else root.commands[words[0]].commands[words[1]]
        for flag in (p.opts[0] for p in command.params if p.opts[0][0] == "-" and not p.multiple and not p.is_flag):
            result = CliRunner().invoke(app, [*words, flag, "1", f"{flag}=2"])
            assert result.exit_code == 2 and f"Error: {flag} takes one value" in result.stderr
            refused += 1
    assert refused > 50
    result = CliRunner().invoke(app, ["pretrain", "--set", "head-dropout=0", "--set", "head_dropout=0.5"])
    assert result.exit_code == 2 and "--set head_dropout takes one value" in result.stderr


def test_python_started_in_a_clone_finds_the_recipes_whatever_is_installed():
    """After `pip install .`, Python imports the clone's gptcli, which has no subpackage of recipes."""
    shutil.copytree(ROOT / "gptcli", "gptcli", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "recipes", "recipes")
    Path("recipes/presets/of-this-clone.yaml").write_text("description: Only here.\nsettings: {}")
    code = "import sys; sys.modules['gptcli.recipes'] = None; from gptcli.cli.app import app; app(['recipes', 'list'])"
    done = run_python("-c", code, env={"PYTHONPATH": None})
    assert done.returncode == 0 and "of-this-clone" in done.stdout and "rte" in done.stdout
