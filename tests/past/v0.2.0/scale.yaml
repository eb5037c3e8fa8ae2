format_version: 1
preset: preset.yaml
settings: {steps: 3}
