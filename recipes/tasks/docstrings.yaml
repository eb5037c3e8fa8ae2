# gptcli finetune --task docstrings
format_version: 1
name: docstrings
title: Docstrings
description: Which Python package is a paragraph from? Built in, for the demo, and not one of the paper's.
format: classification
labels: [asyncio, email, http, importlib, logging, unittest]
metrics: [accuracy]
# Long enough for a model without pretraining to fit the 20 paragraphs of each package, too.
settings: {epochs: 15, batch_size: 8, warmup: 0.1}
zero_shot: {rule: next-word, prompt: See the, words: [event, message, server, module, log, test]}
files:
  reader: python-docstrings
  columns: {texts: [text], label: label}
  splits: {train: train, dev: dev}
example:
  texts: [Wait until the loop has run every callback that is ready.]
  label: asyncio
