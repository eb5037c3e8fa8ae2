"""Tokenizers, their templates of special tokens or prompts, and the paper's pre-tokenization rules."""

from gptcli.data.tokenizer.template import Template
from gptcli.data.tokenizer.tokenizer import END_OF_TEXT, Tokenizer, well_formed

__all__ = ["END_OF_TEXT", "Template", "Tokenizer", "well_formed"]
