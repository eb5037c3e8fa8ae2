format_version: 1
preset: preset.yaml
settings: {steps: 3, max_examples: 30}
