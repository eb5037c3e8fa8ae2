"""gptcli generate"""

from gptcli.cli import options as o
from gptcli.cli.terminal import Output

EXAMPLES = ('gptcli generate runs/pretrain "It was a dark night" --top-p 0.9 --seed 1',)
OPTIONS = {
    "model": o.argument(str, "A run folder, a stock folder, or a Hub id with or without @REVISION."),
    "prompt": o.argument(str, "The text to continue.", ""),
    "max_new_tokens": o.option(int, "N", "The most tokens to add.", default=100),
    "temperature": o.option(float, "X", "0 always takes the likeliest token.", default=0.8),
    "top_k": o.option(int, "K", "Sample among the K likeliest. 0: all.", default=50),
    "top_p": o.option(float, "P", "Sample within this much probability.", default=1.0),
    "seed": o.option(int, "N", "Default: a new one each time."),
    **o.DEVICE,
}


def run(flags: o.Flags) -> Output:
    """Continue a prompt."""
    from gptcli.jobs.generate import generate

    result = generate(**flags)
    return Output(result, [result.text])
