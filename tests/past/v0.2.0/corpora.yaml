format_version: 1
tasks: [moods.csv]
variants: [{name: other, corpus: other.txt, pretraining: {backbone: stock, embedding_lr: 0.1, max_tokens: 900}}]
