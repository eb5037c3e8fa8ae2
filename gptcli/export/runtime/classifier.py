"""Classify texts with the model in this folder: `Classifier(folder).predict(["A text.", "Another."])`."""

import json
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import InferenceSession, SessionOptions
from tokenizers import Tokenizer

Row = str | Sequence[str]  # one text, or a pair of texts
Output = tuple[np.ndarray, bool | None]  # a row's logits, and whether it is out of scope if the model can tell
_TOKENS_IN_A_BATCH = 1024


class Classifier:
    def __init__(self, folder: str | Path = Path(__file__).parent, threads: int = 0) -> None:
        """Load the model. With `threads` at 0, it uses every core."""
        folder, options = Path(folder), SessionOptions()
        options.intra_op_num_threads = threads
        self.config = json.loads((folder / "classifier.json").read_bytes())
        self._session = InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.encode_special_tokens = True  # text that spells a special token is only text
        self._ngrams = None
        if self.config["blends_ngrams"]:
            self._ngrams = runpy.run_path(str(folder / "ngrams.py"))["NgramModel"].load(folder / "ngrams.npz")

    def predict(self, texts: Row | Sequence[Row], probabilities: bool = False) -> list[dict[str, Any]]:
        """Return a dict for each text or pair, with the columns of `gptcli predict`."""
        labels, results = self.config["labels"], []
        for logits, out_of_scope in self.run([texts] if isinstance(texts, str) else texts):
            scores = self.probabilities(logits)
            result: dict[str, Any] = {"prediction": float(logits[0])}
            if self.config["multi_label"]:
                result["prediction"] = [name for name, score in zip(labels, scores, strict=True) if score >= 0.5]
                result["confidence"] = float(np.maximum(scores, 1 - scores).prod())
            elif labels:
                result = {"prediction": labels[scores.argmax()], "confidence": float(scores.max())}
            if out_of_scope is not None:
                result["out_of_scope"] = out_of_scope
            if probabilities:
                result |= {f"probability_{name}": float(score) for name, score in zip(labels, scores, strict=False)}
            results.append(result)
        return results

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(logits - (np.logaddexp(0, logits) if self.config["multi_label"] else np.logaddexp.reduce(logits)))

    def run(self, rows: Sequence[Row]) -> list[Output]:
        """Run the rows in batches of similar length, and return their outputs in the order given."""
        texts, threshold = list(map(self.clean, rows)), self.config["out_of_scope_threshold"]
        tokens, found = list(map(self.token_ids, texts)), dict[int, Output]()
        waiting = sorted(range(len(tokens)), key=lambda row: -len(tokens[row][0]))
        while waiting:
            length = len(tokens[waiting[0]][0])
            size = max(_TOKENS_IN_A_BATCH // length, 1)
            batch, waiting = waiting[:size], waiting[size:]
            ids = [[[*one, *[0] * (length - len(one))] for one in tokens[row]] for row in batch]
            lengths = [len(tokens[row][0]) for row in batch]
            inputs = {"input_ids": np.array(ids, np.int64), "lengths": np.array(lengths, np.int64)}
            logits, similarities = self._session.run(None, inputs)
            logits = self._ngrams.blend([texts[row][0] for row in batch], logits) if self._ngrams else logits
            for row, scores, similarity in zip(batch, logits, similarities, strict=True):
                found[row] = scores, None if threshold is None else bool(similarity < threshold)
        return [found[row] for row in range(len(tokens))]

    def clean(self, row: Row) -> list[str]:
        """Return the row's texts as training read them, or raise a ValueError if they are too many or too few."""
        texts, count = [row] if isinstance(row, str) else list(row), 1 + (self.config["format"] != "classification")
        if len(texts) != count or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"This model reads {'one text' if count == 1 else 'a pair of texts'} for each row.")
        texts = [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts]
        return [text.replace("\r\n", "\n").replace("\r", "\n").strip() for text in texts]

    def token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the sequences that the model reads. A text that is too long is cut as it was in training."""
        config, is_symmetric = self.config, self.config["format"] == "similarity"
        room, end = config["max_text_tokens"], config["max_characters"] // 2
        texts = [text if len(text) <= 2 * end else text[:end] + text[-end:] for text in texts]
        texts = sorted(texts) if is_symmetric else texts
        parts = [self._tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        for left, part in zip(range(len(parts), 0, -1), sorted(parts, key=len), strict=True):
            kept = min(len(part), room // left)  # the shorter text of a pair leaves its spare room to the longer
            head = {"head": kept, "tail": 0, "both": kept // 2}[config["long_text"]]
            del part[head : len(part) - (kept - head)]
            room -= kept
        bodies = [parts[0]] if len(parts) == 1 else [[*a, *config["between"], *b] for a, b in (parts, parts[::-1])]
        return [[*config["opening"], *body, *config["closing"]] for body in bodies[: 1 + is_symmetric]]
