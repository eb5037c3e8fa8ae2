"""Undo hard wrapping, so that a model does not learn to break its lines at column 72.

Only prose that is evidently wrapped is touched. Code, verse, lists and one-line records stay as they are.
`strict=False` leaves out the checks that version 1 of the corpus reader lacked, so that its runs can be resumed.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

_NARROWEST, _WIDEST = 40, 132
_SENTENCE_END = re.compile(r"""[.!?:…。]["'”’)\]_*]*$""")
_LIST_ITEM = re.compile(r"\s*([-*•#>|]+|\d+[.)])\s")
_SENTENCE_START = re.compile(r"""[.!?]["'”’)_*]*\s+["'“‘(_*]*(\w)""")
_CODE_FENCE = re.compile(r"\s*(```|~~~)")
_NOT_PROSE = re.compile(r"^(    |#|```|~~~)|[={}\t|\\]")  # indented text, a heading, a table's row, or code
_CODE_SIGNS = "={}<>\t|\\"


def wrap_width(lines: list[str], strict: bool = True) -> int | None:
    """Return the column that the lines were wrapped at, or None if they were not."""
    lengths = sorted(len(line.rstrip()) for line in lines if line.strip())
    if len(lengths) < 3:
        return None
    width = lengths[int(0.9 * len(lengths))]
    if not _NARROWEST <= width <= _WIDEST:
        return None
    full = [pair for pair in pairwise(lines) if len(pair[0]) >= 0.75 * width and pair[1].strip()]
    # In wrapped prose most full lines stop in mid-sentence, and the next line carries on in lower case.
    carried_on = sum(
        following.lstrip()[0].islower() and not _SENTENCE_END.search(line.rstrip()) for line, following in full
    )
    text = "".join(lines)
    is_code = sum(map(text.count, _CODE_SIGNS)) > 0.004 * len(text)
    is_wrapped = len(full) >= max(2, 0.25 * len(lengths)) and carried_on >= 0.5 * len(full)
    return width if is_wrapped and not is_code and (not strict or _is_prose(lines, width)) else None


def _is_prose(lines: list[str], width: int) -> bool:
    """Distinguish prose from one message per line: it has sentences, and breaks them only where a line is full."""
    sentences = sum(map(str.isupper, _SENTENCE_START.findall("\n".join(lines))))
    breaks = [pair for pair in pairwise(map(str.strip, lines)) if all(pair) and not _SENTENCE_END.search(pair[0])]
    full = sum(_with_next_word(*pair) > 0.75 * width for pair in breaks)
    return sentences >= len(lines) // 30 and full >= 0.75 * len(breaks)


def _with_next_word(line: str, following: str) -> int:
    return len(line) + 1 + len(following.partition(" ")[0])


def unwrap(blocks: Iterable[str], counts: Counter[str], strict: bool = True) -> Iterator[str]:
    """Join wrapped lines, and count them. Each block is judged by itself, as one file may hold both kinds of text."""
    pending, width, is_fenced = "", None, False
    for block in chain(blocks, [None]):
        lines = (pending + (block or "")).split("\n")
        if block is not None and (len(lines) > 40 or width is None):  # a short last block keeps the previous verdict
            width = wrap_width(lines, strict)
        # What becomes of a line's end depends on the whole next line, so the last two wait for the next block.
        held = 2 if sum(map(len, lines[-2:])) < 100 * _WIDEST else 1 if len(lines[-1]) < 100 * _WIDEST else 0
        done, parts = len(lines) if block is None else max(len(lines) - held, 0), []
        for number in range(done):
            line = lines[number]
            is_fenced ^= strict and bool(_CODE_FENCE.match(line))
            if number + 1 == len(lines):
                parts.append(line)
            elif width and not is_fenced and _runs_on(line.rstrip(), lines[number + 1].rstrip(), width, strict):
                parts.append(line.rstrip() + " ")
                lines[number + 1] = lines[number + 1].lstrip()
                counts["joined_lines"] += 1
            else:
                parts.append(line + "\n")
        pending = "\n".join(lines[done:])
        yield "".join(parts)


def _runs_on(line: str, following: str, width: int, strict: bool) -> bool:
    """Tell whether `following` continues the paragraph of `line`."""
    if strict and (_NOT_PROSE.search(line.lstrip()) or _NOT_PROSE.search(following)):
        return False
    following, ends_sentence = following.lstrip(), _SENTENCE_END.search(line)
    if not line or not following or (_LIST_ITEM.match(following) and (strict or ends_sentence)):
        return False
    if ends_sentence:
        return _with_next_word(line, following) > 0.95 * width
    return _with_next_word(line, following) > 0.75 * width or (not strict and following[0].islower())
