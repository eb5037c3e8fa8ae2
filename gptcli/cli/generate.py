"""gptcli generate"""

from gptcli.cli import options as o
from gptcli.cli.terminal import Output

EXAMPLES = ('gptcli generate runs/pretrain "It was a dark night" --top-p 0.9 --seed 1',)
OPTIONS = {
    "model": o.argument(str, "A run folder, a Transformers model folder, or a Hub id, optionally with @REVISION."),
    "prompt": o.argument(str, "The text to continue.", ""),
    "max_new_tokens": o.option(int, "N", "Add at most this many tokens.", default=100),
    "temperature": o.option(
        float, "X", "Higher gives more varied text. 0 always takes the most likely token.", default=0.8
    ),
    "top_k": o.option(int, "K", "Sample only from the K most likely tokens. 0 means no limit.", default=50),
    "top_p": o.option(
        float, "P", "Sample only from the most likely tokens that add up to this probability.", default=1.0
    ),
    "seed": o.option(int, "N", "The random seed. By default it is different each time."),
    **o.DEVICE,
}


def run(flags: o.Flags) -> Output:
    """Continue a prompt with a language model."""
    from gptcli.jobs.generate import generate

    result = generate(**flags)
    return Output(result, [result.text])
