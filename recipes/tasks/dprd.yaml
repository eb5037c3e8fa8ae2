# gptcli eval MODEL --zero-shot --task dprd
format_version: 1
name: dprd
title: DPRD
description: Whom does a pronoun mean? For zero-shot scoring only.
format: multiple-choice
metrics: [accuracy]
report_split: test
published_sizes: {train: 1322, test: 564}
zero_shot:
  rule: pronoun
  ceiling: 1.0  # a perfect score, as the paper gives no earlier one
  former_ceiling: 0.764  # keeps the names of stored cells, and is never shown
files:
  download: https://www.hlt.utdallas.edu/~vince/data/emnlp12/
  reader: pronoun-records
  columns: {texts: [sentence, pronoun], choices: [candidates], label: answer}
  splits: {train: train.c.txt, test: test.c.txt}
hub:
  dataset: community-datasets/definite_pronoun_resolution
  columns: {texts: [sentence, pronoun], choices: [candidates], label: label}
  label_values: [0, 1]
  splits: {train: train, test: test}
example:
  texts: [The heron watched the trout because it was hungry., it]
  choices: [The heron, the trout]
  label: The heron
