"""Import torch and Transformers, which is most of the time that a short command takes."""

import gc
import importlib
import sys


def import_libraries() -> None:
    """Import the libraries without garbage collection, and exempt their objects from it afterwards.

    They create a million objects that live until the process ends. Python would otherwise scan them all several
    times during the import, and again at exit.
    """
    if "transformers" in sys.modules:
        return
    gc.disable()
    try:
        # Transformers looks for SciPy once, as it is imported. If it finds it, it loads it for object-detection losses.
        if sys.modules.setdefault("scipy", None) is None:  # type: ignore[arg-type]
            importlib.import_module("transformers")
            del sys.modules["scipy"]
        importlib.import_module("gptcli.model")
    finally:
        gc.freeze()
        gc.enable()
