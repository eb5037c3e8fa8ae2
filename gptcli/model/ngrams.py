"""A linear model on TF-IDF of word and character n-grams, whose scores can be blended with a classifier's logits.

N-grams are stored as hashes. This file needs only NumPy, because an ONNX export carries a copy of it.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import numpy as np

NGRAMS_FILE = "ngrams.npz"
MAX_CHARS = 5_000  # that are read of each text
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|\w+|\S")  # in scripts without spaces, each character is a word
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def ngram_hashes(text: str) -> np.ndarray:
    """Hash the text's word 1- and 2-grams to even numbers, and its character 2- to 5-grams to odd ones."""
    text = " ".join(unicodedata.normalize("NFC", text)[:MAX_CHARS].lower().split())
    words = np.array([crc32(word.encode(errors="replace")) for word in _WORD.findall(text)], np.uint64)
    chars = np.frombuffer(f" {text} ".encode("utf-32-le", errors="replace"), "<u4").astype(np.uint64)
    return np.concatenate([2 * _rolling_hashes(words, 1, 2), 2 * _rolling_hashes(chars, 2, 5) + 1])


def _rolling_hashes(units: np.ndarray, shortest: int, longest: int) -> np.ndarray:
    by_length = [units]
    for length in range(1, longest):
        by_length.append(by_length[-1][:-1] * _MULTIPLIER + units[length:])
    return np.concatenate(by_length[shortest - 1 :])


def tfidf(text: str, vocabulary: np.ndarray, idf: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the text's features as indices and values. Words and characters are each scaled to unit length."""
    hashes, counts = np.unique(ngram_hashes(text), return_counts=True)
    indices = np.searchsorted(vocabulary, hashes).clip(max=len(vocabulary) - 1)
    is_known = vocabulary[indices] == hashes
    indices, kinds = indices[is_known], (hashes[is_known] % 2).astype(int)
    values = (1 + np.log(counts[is_known])) * idf[indices]
    return indices, values / np.sqrt(np.bincount(kinds, values**2, minlength=2))[kinds]


@dataclass(frozen=True)
class NgramModel:
    vocabulary: np.ndarray  # the sorted hashes, (features,)
    idf: np.ndarray  # (features,)
    weights: np.ndarray  # (features, outputs)
    bias: np.ndarray  # (outputs,)
    blend_weights: np.ndarray  # of the classifier's logits and of this model's scores, (2,)

    @classmethod
    def load(cls, path: Path) -> "NgramModel":
        with np.load(path) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **vars(self))

    def blend(self, texts: Sequence[str], logits: np.ndarray) -> np.ndarray:
        """Return the weighted sum of a classifier's logits, (texts, outputs), and this model's scores."""
        features = (tfidf(text, self.vocabulary, self.idf) for text in texts)
        scores = np.array([values @ self.weights[indices] + self.bias for indices, values in features])
        return (self.blend_weights[0] * logits + self.blend_weights[1] * scores).astype(np.float32)
