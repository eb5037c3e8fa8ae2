"""The tokenizer: learnt or loaded, with the three task tokens, and blind to special tokens in users' text."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from gptcli.data.tokenizer.paper_rules import build_paper_tokenizer
from gptcli.errors import UsageError
from gptcli.system.files import TOKENIZER_FILES, fingerprint, refuse_lfs_pointer

END_OF_TEXT = "<|endoftext|>"
START, DELIMITER, EXTRACT = TASK_TOKENS = ("<|start|>", "<|delimiter|>", "<|extract|>")

# Shows the rules for case, accents, spaces, digits and punctuation at work.
_PROBE = "The CAFÉ's owner didn't pay  $1,250.50 — “why…?” \n\n\tE.g. well-known 東京 x_y@z.com "


class Tokenizer:
    def __init__(self, definition: str, end_of_text: str | None) -> None:
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.post_processor = processors.ByteLevel(trim_offsets=False)  # adds no token
        self._backend.encode_special_tokens = True  # text that spells a special token is only text
        self.end_of_text = end_of_text

    def arguments(self) -> tuple[str, str | None]:
        """Return what builds this tokenizer again."""
        return self._backend.to_str(), self.end_of_text

    def __reduce__(self) -> tuple[type[Self], tuple[str, str | None]]:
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

        if not any(
            (folder / file).exists() for file in ("tokenizer.json", "merges.txt", "tokenizer.model", "vocab.txt")
        ):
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
        return cls(definition, loaded.eos_token)

    def save(
        self, folder: Path, max_length: int, *, for_task: bool = False, strip: bool = False, keeps_tail: bool = False
    ) -> None:
        """Write the tokenizer for `AutoTokenizer`. `for_task` makes it add the task tokens; `strip`, trim its input."""
        from transformers import TokenizersBackend

        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        if strip:
            steps = [normalizers.Strip()] + ([backend.normalizer] if backend.normalizer else [])
            backend.normalizer = normalizers.Sequence(steps)
        if for_task:
            backend.post_processor = processors.TemplateProcessing(
                single=f"{START} $A {EXTRACT}",
                pair=f"{START} $A {DELIMITER} $B:0 {EXTRACT}",
                special_tokens=list(zip(TASK_TOKENS, self.task_ids, strict=True)),
            )
        TokenizersBackend(
            tokenizer_object=backend,
            bos_token=self.end_of_text,
            eos_token=self.end_of_text,
            pad_token=self.pad_token(for_task),
            model_max_length=max_length,
            model_input_names=["input_ids", "attention_mask"],
            split_special_tokens=for_task,
            truncation_side="left" if keeps_tail else "right",
        ).save_pretrained(folder)

    def pad_token(self, for_task: bool) -> str | None:
        # Stock classifiers read the last token that is not padding, so anything but the extract token will do.
        return DELIMITER if for_task else self.end_of_text

    def with_task_tokens(self) -> Self:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens(list(TASK_TOKENS))
        return type(self)(backend.to_str(), self.end_of_text)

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

    @cached_property
    def task_ids(self) -> tuple[int, ...]:
        return tuple(map(self._backend.get_vocab().__getitem__, TASK_TOKENS))

    @cached_property
    def size(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what decides the ids. Runs store it, so it must not depend on how a library writes its rules."""
        merges = json.loads(self._backend.to_str())["model"].get("merges", [])
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
        return fingerprint([self._backend.get_vocab(), pairs, self.encode([_PROBE]), self.end_of_text])


def well_formed(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
