"""Train, load and save a tokenizer. Text that spells a special token is always treated as ordinary text."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from gptcli.data.tokenizer.paper_rules import build_paper_tokenizer
from gptcli.data.tokenizer.template import Template, read_template, with_nfc, with_template, with_trimming
from gptcli.errors import UsageError
from gptcli.system.files import TOKENIZER_FILES, fingerprint, read_json, refuse_lfs_pointer, write_json, write_text

END_OF_TEXT = "<|endoftext|>"
DELIMITER = "<|delimiter|>"
TASK_TOKENS = ("<|start|>", DELIMITER, "<|extract|>")
_VOCABULARY_FILES = ("tokenizer.json", "merges.txt", "tokenizer.model", "vocab.txt")

# Shows the rules for case, accents, spaces, digits and punctuation at work.
_PROBE = "The CAFÉ's owner didn't pay  $1,250.50 — “why…?” \n\n\tE.g. well-known 東京 x_y@z.com "


class Tokenizer:
    """A tokenizer and its template. `encode` gives the ids of the text alone, and `template` those around it.

    `inherited` holds the publisher's `bos_token` and `chat_template`, which are saved again with the tokenizer.
    """

    def __init__(self, definition: str, end_of_text: str | None, inherited: dict[str, Any] | None = None) -> None:
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # text that spells a special token is only text
        self._inherited = inherited or {}
        self._probe_of_class: list[int] | None = None
        self.end_of_text = end_of_text
        self.template = read_template(self._backend)

    def arguments(self) -> tuple[str, str | None, dict[str, Any]]:
        """Return the constructor's arguments, for pickling and caching."""
        return self._backend.to_str(), self.end_of_text, self._inherited

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), self.arguments()

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Train a byte-level BPE, which can encode any text. The same texts always give the same tokenizer."""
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
            definition = json.loads(loaded.backend_tokenizer.to_str())
            if (folder / "tokenizer.json").exists():  # a family's class replaces the file's rules with its own
                saved = read_json(folder / "tokenizer.json")
                definition |= {key: saved.get(key) for key in ("normalizer", "pre_tokenizer", "decoder")}
            inherited = {key: value for key in ("bos_token", "chat_template") if (value := getattr(loaded, key))}
            if type(loaded).__name__.startswith("OpenAIGPT"):  # both the class and the file split words as BERT does
                vocab, merges = definition["model"]["vocab"], list(map(tuple, definition["model"]["merges"]))
                return cls(build_paper_tokenizer(vocab, merges).to_str(), loaded.eos_token, inherited)
            tokenizer = cls(json.dumps(definition), loaded.eos_token, inherited)
        except Exception as error:
            cause = f"tokenizer.json or tokenizer_config.json is damaged ({str(error).partition(chr(10))[0]})"
            raise UsageError(f"The tokenizer of {name} cannot be read: {cause}. Restore it.") from error
        tokenizer._probe_of_class = loaded(_PROBE, add_special_tokens=False, verbose=False).input_ids
        return tokenizer

    def save(self, folder: Path, max_length: int, task_format: str | None = None, long_text: str | None = None) -> None:
        """Write the files that `AutoTokenizer` reads. A task's adds the whole template, and any other a start token.

        An exported classifier passes `long_text`. Its tokenizer then also trims and truncates texts as gptcli does.
        """
        for_task = task_format is not None
        backend = with_trimming(self._backend) if long_text else self._backend
        template = self.template if for_task else Template(self.text_opening)
        backend = with_template(backend, template, always_pair=for_task and task_format != "classification")
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # the name that Transformers 4 knows too
            "bos_token": self.end_of_text,
            "eos_token": self.end_of_text,
            "pad_token": self.pad_token(for_task),
            "model_max_length": max_length,
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": for_task,
            "truncation_side": "left" if long_text == "tail" else "right",
        }
        config |= self._inherited
        if isinstance(templates := config.get("chat_template"), dict):  # in a file, several templates are a list
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "tokenizer_config.json", config)
        write_text(folder / "tokenizer.json", backend.to_str(pretty=True))

    def pad_token(self, for_task: bool) -> str | None:
        """Return the padding token. Transformers pools the last token that is not padding, so it is never the last."""
        if not for_task:
            return self.end_of_text
        if self.template.between == (self.id_of(DELIMITER),):
            return DELIMITER
        return self.end_of_text or self._backend.id_to_token(1 if self.template.closing[-1:] == (0,) else 0)

    def with_task_tokens(self) -> Self:
        """Add the paper's three tokens to the vocabulary, wrap texts in them, and normalize texts to NFC."""
        backend = with_nfc(self._backend)
        backend.add_special_tokens(list(TASK_TOKENS))
        start, delimiter, extract = _task_ids(backend)
        return self._with_template(Template((*self.text_opening, start), (delimiter,), (extract,)), backend)

    def with_prompt(self, before: str, between: str, after: str) -> Self:
        """Wrap texts in a prompt, whose pieces are tokenized separately, and normalize texts to NFC."""
        opening, middle, closing = map(tuple, self.encode([before, between, after]))
        closing = closing or tuple(self.encode(["."])[0])  # the head reads it, and some tokenizers drop white space
        return self._with_template(Template(self.text_opening + opening, middle, closing), with_nfc(self._backend))

    def without_start_of_text(self) -> Self:
        return self._with_template(self.template._replace(opening=self.template.opening[len(self.text_opening) :]))

    def without_special_tokens_from(self, first_id: int) -> Self:
        """Drop the special tokens that have no embedding, such as Gemma 3's image tokens. No text produces them."""
        definition = json.loads(self._backend.to_str())
        added = definition["added_tokens"]
        definition["added_tokens"] = [token for token in added if token["id"] < first_id or not token["special"]]
        end_of_text = self.end_of_text if (self.end_of_text_id or 0) < first_id else None
        inherited = dict(self._inherited)
        if (self.id_of(inherited.get("bos_token")) or 0) >= first_id:
            del inherited["bos_token"]
        smaller = type(self)(json.dumps(definition), end_of_text, inherited)
        smaller._probe_of_class = self._probe_of_class
        return smaller

    def _with_template(self, template: Template, backend: tokenizers.Tokenizer | None = None) -> Self:
        return type(self)(with_template(backend or self._backend, template).to_str(), self.end_of_text, self._inherited)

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
        """The BOS token, if it begins every text as in Llama and Gemma. Many tokenizers name one and never add it."""
        named = self.id_of(self._inherited.get("bos_token"))
        return named if self.template.opening[:1] == (named,) else None

    @property
    def text_opening(self) -> tuple[int, ...]:
        """The ids that come before plain text: the BOS token, or none."""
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
        """A hash of the vocabulary, merges and probe's ids. Runs store it, so it ignores how the file is written."""
        return self._fingerprint(self.encode([_PROBE])[0])

    @cached_property
    def base_fingerprint(self) -> str:
        """The same with the probe's ids from AutoTokenizer, which is how stored runs identify their base model."""
        is_same = self._probe_of_class in (None, self.encode([_PROBE])[0])
        return self.fingerprint if is_same else self._fingerprint(self._probe_of_class)

    @cached_property
    def cache_key(self) -> str:
        """A hash of every rule. Tokenizers with one fingerprint can differ on rare text, so caches use this."""
        return fingerprint([self._backend.to_str(), self.end_of_text])

    def _fingerprint(self, probe: list[int] | None) -> str:
        merges = json.loads(self._backend.to_str())["model"].get("merges", [])
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
        return fingerprint([self._backend.get_vocab(), pairs, [probe], self.end_of_text])


def _task_ids(backend: tokenizers.Tokenizer) -> tuple[int, ...]:
    ids = tuple(number for number in map(backend.token_to_id, TASK_TOKENS) if number is not None)
    return ids if len(ids) == len(TASK_TOKENS) else ()


def well_formed(text: str) -> str:
    """Replace unpaired surrogates, which UTF-8 cannot encode."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
