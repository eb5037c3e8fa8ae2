"""gptcli eval"""

from pathlib import Path

from gptcli.cli import options as o
from gptcli.cli.terminal import Output
from gptcli.errors import UsageError

EXAMPLES = (
    "gptcli eval runs/rte",
    "gptcli eval runs/reviews --file labelled.csv",
    "gptcli eval runs/pretrain --text book.txt",
    "gptcli eval openai-community/gpt2 --zero-shot",
)
OPTIONS = {
    "model": o.argument(str, "A run folder. With --text or --zero-shot, any language model."),
    "task": o.option(str, "NAME|FILE", "Default: its own, or with --zero-shot all four."),
    "data": o.DATA,
    "split": o.option(str, "S", "train, dev, test, … Default: dev, or with --zero-shot each task's own."),
    "zero_shot": o.switch("--zero-shot", "Apply the paper's four zero-shot rules."),
    "max_examples": o.MAX_EXAMPLES,
    "out": o.option(Path, "DIR", "For submission files. Default: MODEL/submission."),
    "mistakes": o.option(Path, "FILE", "Write the wrong rows, the most confident first."),
    "threshold": o.THRESHOLD,
    "picture": o.option(Path, "FILE", "Draw precision against recall, as a .png."),
    "overwrite": o.switch("--overwrite", "Replace a file that is not an earlier output of the same kind."),
    **o.panel(o.OWN_FILE, file=o.option(Path, "FILE", "A labelled file to score.")),
    **o.COLUMNS | o.LABEL,
    **o.panel(
        "Perplexity",
        text=o.option(list[str], "PATH", "Text to score."),
        context=o.option(int, "N", "Default: the model's, up to 8,192."),
        stride=o.option(int, "N", "Default: the context."),
        unwrap=o.switch("--unwrap", "Join hard-wrapped lines first."),
    ),
    **o.READING | o.DEVICE,
}
_OF_A_FINE_TUNED_RUN = {"task", "max_examples", "mistakes", "threshold", "picture", "overwrite"}
_FLAGS_OF_MODE = {
    "--text": {"text", "context", "stride", "unwrap", "text_columns", *o.READING},
    "--zero-shot": {"zero_shot", "task", "data", "split", "max_examples"},
    "--file": {"file", *_OF_A_FINE_TUNED_RUN, *o.COLUMNS, *o.LABEL, *o.READING},
    "scoring a split": {"data", "split", "out", *_OF_A_FINE_TUNED_RUN},
}


def run(flags: o.Flags) -> Output:
    """Score a fine-tuned run, or a language model on text or zero-shot."""
    asked = [key for key in ("text", "zero_shot", "file") if key in flags]
    mode = f"--{asked[0].replace('_', '-')}" if asked else "scoring a split"
    if stray := sorted(flags.keys() - {"model", *o.DEVICE, *_FLAGS_OF_MODE[mode]}):
        raise UsageError(f"--{stray[0].replace('columns', 'column').replace('_', '-')} does not go with {mode}.")
    from gptcli.cli.score_tables import class_report, score_report, text_report, zero_shot_report
    from gptcli.jobs.evaluate import evaluate
    from gptcli.jobs.evaluate_language_model import evaluate_text, evaluate_zero_shot

    if mode == "--text":
        column, *others = flags.pop("text_columns", [None])
        if others:
            raise UsageError("--text reads one field. Give --text-column once.")
        of_text = evaluate_text(text_column=column, **flags)
        return Output(of_text, text_report(of_text))
    if flags.pop("zero_shot", False):
        zero_shot = evaluate_zero_shot(**flags)
        return Output(zero_shot, zero_shot_report(zero_shot))
    score = evaluate(**flags)
    report = score_report(score) + class_report(score)
    if "picture" in flags:
        report += [f"\nPrecision against recall: {flags['picture']}"]
    return Output(score, report)
