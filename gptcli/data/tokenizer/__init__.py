"""Learning or loading a tokenizer, what it puts around a text, and the paper's rules for splitting words."""

from gptcli.data.tokenizer.tokenizer import END_OF_TEXT, Tokenizer, well_formed
from gptcli.data.tokenizer.wrapping import Wrapping

__all__ = ["END_OF_TEXT", "Tokenizer", "Wrapping", "well_formed"]
