format_version: 1
tasks: [moods.csv]
variants: [{name: paper}, {name: lstm, pretraining: {backbone: lstm}},
  {name: prompt, settings: {method: prompt}}]
