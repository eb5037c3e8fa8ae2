# gptcli ablate architecture
# With no --corpus, it pretrains on the built-in text.
format_version: 1
description: One change at a time to the GPT architecture
scale: micro
seeds: 3
variants:
  - {name: paper, title: As in the paper}
  - {name: pre_norm, title: Pre-norm, pretraining: {norm: pre}}
  - {name: rotary, title: Rotary positions, pretraining: {positions: rotary}}
  - {name: no_positions, title: No positions, pretraining: {positions: none}}
  - {name: relu, title: ReLU, pretraining: {activation: relu}}
  - {name: untied, title: Untied embeddings, pretraining: {tie_embeddings: false}}
claims:
  - {text: Pre-norm beats post-norm, better: pre_norm, worse: paper}
  - {text: Rotary positions beat learned ones, better: rotary, worse: paper}
  - {text: Learned positions beat none, better: paper, worse: no_positions}
  - {text: GELU beats ReLU, better: paper, worse: relu}
  - {text: Tied embeddings beat untied ones, better: paper, worse: untied}
notes:
  - The learning rate and the warm-up were not tuned for any variant.
  - Untied embeddings add parameters, so that row also shows the effect of a larger model.
  - What helps a small model in a short run may not help a large one.
figure: curves
