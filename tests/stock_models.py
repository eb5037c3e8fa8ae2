"""Very small stock decoders with tokenizers of the kinds that publishers ship."""

import tokenizers
import torch
import transformers as hf
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors, trainers

from tests.support import prose

SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "max_position_embeddings": 48}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}


def save_tokenizer(folder, *, adds_start=False, metaspace=False, added=(), normalized=True, **config):
    """Save a tokenizer that names <s> and </s>, and return its size. `added` are tokens that are not special."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>" if metaspace else None))
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=[] if metaspace else pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([prose(20)], trainer)
    backend.add_tokens([AddedToken(token, normalized=normalized) for token in added])
    if adds_start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = hf.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **config)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def save_decoder(folder, family="llama", *, seed=0, config=None, **tokenizer_options):
    """Save a decoder with random weights, and return the folder."""
    values = SHAPE | {"vocab_size": save_tokenizer(folder, **tokenizer_options), "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(seed)
    hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **values | (config or {}))).save_pretrained(
        folder
    )
    return folder
