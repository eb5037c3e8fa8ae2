"""Fill in the templates of reports and model cards. Every value may be a user's text, and is escaped."""

import html
import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
    "λ": r"$\lambda$",
}


def _markdown(text: str) -> str:
    line = html.escape(" ".join(text.split()), quote=False)
    line = re.sub(r"([\\`*\[\]|$~]|(?<!\w)_|_(?!\w))", r"\\\1", line)
    # These mean something only at an end: a heading or its closing marks, a list, a rule, and a numbered list.
    line = re.sub(r"^(?=#|[-+] |-[- ]+$|=+$)|(?<= )(?=#+$)", r"\\", line)
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)


def _latex(text: str) -> str:
    line = re.sub(r'(?<!\S)"', "``", " ".join(text.split()))  # a quotation mark that opens
    escaped = "".join(_LATEX.get(character, character) for character in line)
    return escaped.replace("--", r"\mbox{-{}-}")  # a flag's two hyphens are no dash, and stay on one line


@cache
def _environment(kind: str) -> Environment:
    escape: Any = {"md": _markdown, "tex": _latex, "html": html.escape}[kind]
    environment = Environment(
        loader=PackageLoader("gptcli"),
        finalize=lambda value: value if isinstance(value, Markup) else escape(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["count_of"] = "{:,}".format
    return environment


def render(template: str, **values: Any) -> str:
    """The template's suffix decides how values are escaped. `| safe` in it passes one through."""
    return _environment(template.rpartition(".")[2]).get_template(template).render(**values)
