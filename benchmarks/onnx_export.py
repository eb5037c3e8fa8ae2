"""Measure an ONNX export against the Transformers export of the same classifier.

    python benchmarks/onnx_export.py RUN --texts test.csv

The ONNX folder runs in a new virtual environment that has only its requirements.txt. Both exports get one text at a
time on one thread, in alternating rounds. The server then answers 16 clients at once, on a loopback port.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median, quantiles
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

from few_labels import read_rows

from gptcli import __version__, api
from gptcli.system.files import write_json

CLIENTS, ROUNDS, TIMED_TEXTS = 16, 3, 50
LOADERS = {
    "onnx": """
from classifier import Classifier
model = Classifier(".", threads=1)
predict = lambda text: model.predict(text)[0]
""",
    "transformers": """
import torch, transformers
torch.set_num_threads(1)
model = transformers.pipeline("text-classification", model=".", device="cpu")
predict = lambda text: {"prediction": model(text, truncation=True)[0]["label"]}
""",
}
TIMER = """
import json, sys, time
texts = json.load(sys.stdin)
predict(texts[0])
start = time.perf_counter()
rows = [predict(text) for text in texts]
print(json.dumps({"rows": rows, "ms": 1000 * (time.perf_counter() - start) / len(texts)}))
"""
OPENER = build_opener(ProxyHandler({}))


def one_at_a_time(python: Path, folder: Path, texts: list[str]) -> dict[str, Any]:
    command = [python, "-E", "-c", LOADERS[folder.name] + TIMER]
    return json.loads(subprocess.check_output(command, input=json.dumps(texts), cwd=folder, text=True))


@contextmanager
def serving(python: Path, folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [python, "-E", "serve.py", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(URLError), OPENER.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/predict"
        finally:
            server.terminate()


def under_load(url: str, texts: list[str], expected: list[str]) -> dict[str, float]:
    def ask(text: str) -> tuple[str, float]:
        start = time.perf_counter()
        with OPENER.open(Request(url, json.dumps({"inputs": text}).encode())) as response:
            return json.load(response)[0]["label"], 1000 * (time.perf_counter() - start)

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        labels, waits = zip(*clients.map(ask, texts), strict=True)
    if list(labels) != expected:
        sys.exit("The server's answers differ from those of classifier.py.")
    return {"per_second": len(texts) / (time.perf_counter() - start), "p95_ms": quantiles(waits, n=20)[-1]}


def measure(run: Path, texts: list[str], scratch: Path) -> dict[str, Any]:
    pythons = {"transformers": Path(sys.executable), "onnx": scratch / "venv/bin/python"}
    for name in pythons:
        api.export(run, scratch / name, onnx=name == "onnx")
    venv.create(scratch / "venv", with_pip=True)
    subprocess.run([pythons["onnx"], "-m", "pip", "install", "-qr", scratch / "onnx/requirements.txt"], check=True)
    sizes = {name: sum(file.stat().st_size for file in (scratch / name).iterdir()) / 1e6 for name in pythons}

    expected = api.predict(run, text=texts, precision="fp32").predictions
    found = {name: one_at_a_time(python, scratch / name, texts)["rows"] for name, python in pythons.items()}

    def changed(name: str, column: str) -> str:
        count = sum(ours[column] != theirs[column] for ours, theirs in zip(found[name], expected, strict=True))
        return f"{count} of {len(texts)}"

    rounds = [
        {name: one_at_a_time(python, scratch / name, texts[:TIMED_TEXTS])["ms"] for name, python in pythons.items()}
        for _ in range(ROUNDS)
    ]
    with serving(pythons["onnx"], scratch / "onnx") as url:
        server = under_load(url, texts, [row["prediction"] for row in found["onnx"]])

    rows = []
    for name, title in {"transformers": "Transformers, fp32", "onnx": "ONNX, 8 bits"}.items():
        row = {"Export": title, "MB": sizes[name], "Milliseconds for one text": median(one[name] for one in rounds)}
        row["Speed-up"] = median(one["transformers"] / one[name] for one in rounds)
        row["Predictions changed"] = changed(name, "prediction")
        rows.append(row | {"Out-of-scope flags changed": changed(name, "out_of_scope") if name == "onnx" else None})
    caption = (
        f"Times are the median of {ROUNDS} rounds on one thread. With {CLIENTS} clients at once, the server "
        f"on one thread answered {server['per_second']:.0f} requests a second, "
        f"and 95% of them within {server['p95_ms']:,.0f} ms."
    )
    formats = {"MB": "{:.0f}", "Milliseconds for one text": "{:.0f}", "Speed-up": "{:.1f}"}
    return {"formats": formats, "rows": rows, "caption": caption, "rounds": rounds, "published_with": __version__}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a classifier of single texts, without an n-gram blend")
    parser.add_argument("--texts", type=Path, required=True, help="a CSV file whose column `text` the run has not seen")
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "onnx.json")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(options.run, [row["text"] for row in read_rows(options.texts)[: options.rows]], Path(scratch))
    write_json(options.out, result)
    print(json.dumps(result["rows"], indent=2), result["caption"], sep="\n")


if __name__ == "__main__":
    main()
