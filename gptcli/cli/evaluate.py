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
    "model": o.argument(str, "A fine-tuned run or an export. With --text or --zero-shot, any language model."),
    "task": o.option(
        str, "NAME|FILE", "The task to score. Default: the run's own, or with --zero-shot the paper's four."
    ),
    "data": o.DATA,
    "split": o.option(
        str, "S", "The split to score, such as dev or test. Only train scores rows that the model has seen."
    ),
    "zero_shot": o.switch("--zero-shot", "Apply the paper's four zero-shot rules."),
    "max_examples": o.MAX_EXAMPLES,
    "out": o.option(Path, "DIR", "The folder for GLUE submission files. Default: MODEL/submission."),
    "mistakes": o.option(Path, "FILE", "Write the rows that the model got wrong, the most confident first."),
    "threshold": o.THRESHOLD,
    "picture": o.option(Path, "FILE", "Plot precision against recall in a .png file."),
    "overwrite": o.switch("--overwrite", "Replace an output file that exists."),
    **o.panel(
        o.OWN_FILE,
        file=o.option(Path, "FILE", "A labelled file to score. Rows that the model was trained on are left out."),
    ),
    **o.COLUMNS | o.LABEL,
    **o.panel(
        "Perplexity",
        text=o.option(list[str], "PATH", "Measure perplexity on this text file or folder. Repeatable."),
        context=o.option(int, "N", "The tokens in one window. Default: the model's context, up to 8,192."),
        stride=o.option(int, "N", "The tokens by which the window moves. Default: a whole window."),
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
    from gptcli.cli.score_tables import class_report, probability_report, score_report, text_report, zero_shot_report
    from gptcli.jobs.evaluate import evaluate, evaluate_text, evaluate_zero_shot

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
    report = score_report(score) + class_report(score) + probability_report(score)
    if "picture" in flags:
        report += [f"\nPrecision against recall: {flags['picture']}"]
    return Output(score, report)
