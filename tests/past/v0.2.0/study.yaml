format_version: 1
tasks: [{train: things.csv, multi_label: true, skip_bad_rows: true}]
settings: {max_train_examples: 24, long_text: tail, class_weight: balanced}
variants: [{name: own}, {name: llama, model: llama, settings: {lora: 2}}]
claims: [{text: Llama is better, better: llama, worse: own, least_train_examples: 10}]
