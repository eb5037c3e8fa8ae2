"""gptcli generate"""

from typing import Annotated

from typer import Argument, Context, Option

from gptcli.cli import options as o
from gptcli.cli.terminal import job, show, show_json

EXAMPLES = ('gptcli generate runs/pretrain "It was a dark night" --top-p 0.9 --seed 1',)


def command(
    context: Context,
    model: Annotated[str, Argument(help="A run folder, a stock folder or a Hub id.")],
    prompt: Annotated[str, Argument(help="The text to continue.")] = "",
    max_new_tokens: Annotated[int, Option(metavar="N", help="The most tokens to add.")] = 100,
    temperature: Annotated[float, Option(metavar="X", help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, Option(metavar="K", help="Sample among the K likeliest. 0: all.")] = 50,
    top_p: Annotated[float, Option(metavar="P", help="Sample within this much probability.")] = 1.0,
    seed: Annotated[int | None, Option(metavar="N", help="Default: a new one each time.")] = None,
    device: o.Device = None,
    precision: o.Precision = None,
    json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Continue a prompt."""
    with job(context, debug):
        from gptcli.jobs.generate import generate

        flags = o.given(max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        result = generate(model, prompt, **flags, **o.given(device=device, precision=precision))
        return show_json(result.as_json()) if json else show(result.text)
