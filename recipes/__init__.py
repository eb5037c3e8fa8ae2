"""Tasks, presets and studies, as YAML."""
