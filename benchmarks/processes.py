"""Run a command and measure it."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

GPTCLI = [sys.executable, "-m", "gptcli"]


@dataclass(frozen=True)
class Measurement:
    output: str
    seconds: float
    peak_bytes: int  # resident, so weights count alike whether they are copied or mapped from their file


def measure(*words: object, env: dict[str, str] | None = None) -> Measurement:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, words)), stdout=output, stderr=errors, env=env)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{' '.join(map(str, words))} failed:\n{errors.read()[-2000:]}")
        return Measurement(output.read(), seconds, peak)
