"""gptcli resume"""

from pathlib import Path

from gptcli.cli import ablate, finetune, pretrain
from gptcli.cli import options as o
from gptcli.cli.terminal import Output

EXAMPLES = ("gptcli resume runs/pretrain", "gptcli resume runs/reviews --device cpu")
OPTIONS = {
    "run": o.argument(Path, "The folder of a pretraining, a fine-tuning or a study."),
    **o.DEVICE | o.SAVE_EVERY,
    "gradient_checkpointing": o.ONE_RUN["gradient_checkpointing"],
}


def run(flags: o.Flags) -> Output:
    """Continue a stopped run or study, with the settings that it recorded."""
    from gptcli.jobs.resume import resume_run
    from gptcli.results import FinetuneResult
    from gptcli.studies.run import resume_study

    folder = flags.pop("run")
    if (folder / "study.json").exists():
        return ablate.output_of(*resume_study(folder, **flags))
    result = resume_run(folder, **flags)
    if isinstance(result, FinetuneResult):
        return finetune.output_of(result)
    return pretrain.output_of(result, {"model": None, "corpus": None})
