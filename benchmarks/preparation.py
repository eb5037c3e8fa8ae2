"""Time and memory to prepare a corpus, and ten times as much text, from an empty cache.

    python benchmarks/preparation.py FOLDER_OF_TEXT_FILES [--shapes file line many]

Each figure is for a whole `pretrain --steps 1`: imports, hashing, learning the tokenizer, tokenising and validation.
The model is cut to one thin layer, so that its memory does not hide that of the preparation.
"""

import argparse
import os
import tempfile
from pathlib import Path

from processes import GPTCLI, measure

SMALL_FILES = 100_000
THIN_MODEL = ["--set", "layers=1", "--set", "width=16", "--batch-size", 1]


def write_larger(texts: list[str], shape: str, times: int, folder: Path) -> Path:
    if shape == "many":
        whole = "\n".join(texts)
        size = -(-len(whole) * times // SMALL_FILES)
        for number in range(SMALL_FILES):
            start = number * size % len(whole)
            path = folder / f"{number // 1000}" / f"{number}.txt"
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"{number} {whole[start : start + size]}", encoding="utf-8")
        return folder
    with (folder / "all.txt").open("w", encoding="utf-8") as file:
        for text in texts * times:
            file.write(text.replace("\n", " ") if shape == "line" else text)
    return folder


def prepare(corpus: Path) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [*GPTCLI, "pretrain", corpus, "--steps", 1, *THIN_MODEL, "--out", Path(scratch, "run")]
        result = measure(*command, env=os.environ | {"GPTCLI_CACHE": scratch})
    size = sum(path.stat().st_size for path in corpus.rglob("*") if path.is_file())
    return size / 1e6, result.seconds, result.peak_bytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=["file", "line", "many"], default=["file", "line", "many"])
    parser.add_argument("--times", type=int, default=10)
    options = parser.parse_args()
    texts = [path.read_text(encoding="utf-8-sig") for path in sorted(options.corpus.glob("*.txt"))]
    titles = {"file": "one file", "line": "one line", "many": f"{SMALL_FILES:,} files"}

    def report(title: str, figures: tuple[float, ...], base: tuple[float, ...]) -> None:
        cells = [f"{value:,.0f} (× {value / first:.2f})" for value, first in zip(figures, base, strict=True)]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)

    print("| Corpus | MB | Seconds | Peak memory, MB |\n|---|--:|--:|--:|")
    base = prepare(options.corpus)
    report("as given", base, base)
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            report(titles[shape], prepare(write_larger(texts, shape, options.times, Path(folder))), base)


if __name__ == "__main__":
    main()
