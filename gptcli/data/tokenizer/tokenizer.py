"""The tokenizer: learnt or loaded, with what it puts around a text, and blind to special tokens in users' text."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from gptcli.data.tokenizer.paper_rules import build_paper_tokenizer
from gptcli.data.tokenizer.wrapping import Wrapping, read_template, with_trimming, write_template
from gptcli.errors import UsageError
from gptcli.system.files import TOKENIZER_FILES, fingerprint, refuse_lfs_pointer, write_json, write_text

END_OF_TEXT = "<|endoftext|>"
DELIMITER = "<|delimiter|>"
TASK_TOKENS = ("<|start|>", DELIMITER, "<|extract|>")
_VOCABULARY_FILES = ("tokenizer.json", "merges.txt", "tokenizer.model", "vocab.txt")

# Shows the rules for case, accents, spaces, digits and punctuation at work.
_PROBE = "The CAFÉ's owner didn't pay  $1,250.50 — “why…?” \n\n\tE.g. well-known 東京 x_y@z.com "


class Tokenizer:
    """`encode` gives the ids of the text alone. What stands around them is in `wrapping` and `start_of_text_id`.

    `inherited` is what a publisher's tokenizer_config.json says that is saved again: `bos_token` and `chat_template`.
    """

    def __init__(self, definition: str, end_of_text: str | None, inherited: dict[str, Any] | None = None) -> None:
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # text that spells a special token is only text
        self._inherited = inherited or {}
        self.end_of_text = end_of_text
        self.wrapping = read_template(self._backend)

    def arguments(self) -> tuple[str, str | None, dict[str, Any]]:
        """Return what builds this tokenizer again."""
        return self._backend.to_str(), self.end_of_text, self._inherited

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), self.arguments()

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Learn a byte-level BPE, which can write any text. The same texts always give the same tokenizer."""
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend.to_str(), END_OF_TEXT)

    @classmethod
    def load(cls, folder: Path, name: str) -> Self:
        from transformers import AutoTokenizer

        import gptcli.model  # noqa: F401 (lets AutoTokenizer read a run folder's config)

        if not any((folder / file).exists() for file in _VOCABULARY_FILES):
            raise UsageError(f"{name} has no tokenizer: it needs tokenizer.json, or vocab.json and merges.txt.")
        for file in TOKENIZER_FILES:
            refuse_lfs_pointer(folder / file)
        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            definition = loaded.backend_tokenizer.to_str()
        except Exception as error:
            cause = f"tokenizer.json or tokenizer_config.json is damaged ({str(error).partition(chr(10))[0]})"
            raise UsageError(f"The tokenizer of {name} cannot be read: {cause}. Restore it.") from error
        if type(loaded).__name__.startswith("OpenAIGPT"):  # the stock class splits words by BERT's rules
            bpe = json.loads(definition)["model"]
            definition = build_paper_tokenizer(bpe["vocab"], [tuple(pair) for pair in bpe["merges"]]).to_str()
        inherited = {key: value for key in ("bos_token", "chat_template") if (value := getattr(loaded, key))}
        return cls(definition, loaded.eos_token, inherited)

    def save(
        self,
        folder: Path,
        max_length: int,
        *,
        for_task: bool = False,
        for_pairs: bool = False,
        trims: bool = False,
        keeps_tail: bool = False,
    ) -> None:
        """Write the tokenizer for `AutoTokenizer`. It adds the whole wrapping `for_task`, else only a start token."""
        backend = with_trimming(self._backend) if trims else self._copy_of_backend()
        write_template(backend, self.wrapping if for_task else Wrapping(self.text_opening), always_pair=for_pairs)
        config = {
            "backend": "tokenizers",
            "tokenizer_class": "TokenizersBackend",
            "bos_token": self.end_of_text,
            "eos_token": self.end_of_text,
            "pad_token": self.pad_token(for_task),
            "model_max_length": max_length,
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": for_task,
            "truncation_side": "left" if keeps_tail else "right",
        }
        config |= self._inherited
        if isinstance(templates := config.get("chat_template"), dict):  # in a file, several templates are a list
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "tokenizer_config.json", config)
        write_text(folder / "tokenizer.json", backend.to_str(pretty=True))

    def pad_token(self, for_task: bool) -> str | None:
        """Stock classifiers read the last token that is not padding, so a task pads with one that is never last."""
        if not for_task:
            return self.end_of_text
        if self.wrapping.between == (self.id_of(DELIMITER),):
            return DELIMITER
        return self.end_of_text or self._backend.id_to_token(1 if self.wrapping.closing[-1:] == (0,) else 0)

    def with_task_tokens(self) -> Self:
        """Add the paper's three tokens to the vocabulary, and wrap texts in them."""
        backend = self._copy_of_backend()
        backend.add_special_tokens(list(TASK_TOKENS))
        start, delimiter, extract = _task_ids(backend)
        return self._wrapping_with(backend, Wrapping((*self.text_opening, start), (delimiter,), (extract,)))

    def with_prompt(self, before: str, between: str, after: str) -> Self:
        """Wrap texts in words, each piece tokenised on its own. The vocabulary stays as it is."""
        opening, middle, closing = map(tuple, self.encode([before, between, after]))
        closing = closing or tuple(self.encode(["."])[0])  # the head reads it, and some tokenizers drop white space
        return self._wrapping_with(self._copy_of_backend(), Wrapping(self.text_opening + opening, middle, closing))

    def without_start_of_text(self) -> Self:
        opening = self.wrapping.opening[len(self.text_opening) :]
        return self._wrapping_with(self._copy_of_backend(), self.wrapping._replace(opening=opening))

    def without_special_tokens_from(self, first_id: int) -> Self:
        """Drop special tokens that lie past a model's table, such as Gemma 3's for images. No text gives them."""
        definition = json.loads(self._backend.to_str())
        added = definition["added_tokens"]
        definition["added_tokens"] = [token for token in added if token["id"] < first_id or not token["special"]]
        end_of_text = self.end_of_text if (self.end_of_text_id or 0) < first_id else None
        inherited = dict(self._inherited)
        if (self.id_of(inherited.get("bos_token")) or 0) >= first_id:
            del inherited["bos_token"]
        return type(self)(json.dumps(definition), end_of_text, inherited)

    def _copy_of_backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._backend.to_str())

    def _wrapping_with(self, backend: tokenizers.Tokenizer, wrapping: Wrapping) -> Self:
        write_template(backend, wrapping)
        return type(self)(backend.to_str(), self.end_of_text, self._inherited)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except (TypeError, UnicodeError):  # half a surrogate pair, which JSON can spell and UTF-8 cannot
            encodings = self._backend.encode_batch_fast([well_formed(text) for text in texts], add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def id_of(self, token: str | None) -> int | None:
        return None if token is None else self._backend.token_to_id(token)

    @property
    def end_of_text_id(self) -> int | None:
        return self.id_of(self.end_of_text)

    @property
    def start_of_text_id(self) -> int | None:
        """The token that begins every text, as in Llama and Gemma. Many tokenizers name one and never add it."""
        named = self.id_of(self._inherited.get("bos_token"))
        return named if self.wrapping.opening[:1] == (named,) else None

    @property
    def text_opening(self) -> tuple[int, ...]:
        """What stands before plain text: the start-of-text token, or nothing."""
        return () if self.start_of_text_id is None else (self.start_of_text_id,)

    @property
    def task_ids(self) -> tuple[int, ...]:
        """The ids of the paper's three tokens, or none if the vocabulary lacks them."""
        return _task_ids(self._backend)

    @cached_property
    def size(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what decides the ids. Runs store it, so it must not depend on how a library writes its rules.

        The wrapping is no part of it.
        """
        merges = json.loads(self._backend.to_str())["model"].get("merges", [])
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
        return fingerprint([self._backend.get_vocab(), pairs, self.encode([_PROBE]), self.end_of_text])


def _task_ids(backend: tokenizers.Tokenizer) -> tuple[int, ...]:
    ids = tuple(number for number in map(backend.token_to_id, TASK_TOKENS) if number is not None)
    return ids if len(ids) == len(TASK_TOKENS) else ()


def well_formed(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
