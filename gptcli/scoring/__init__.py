"""Metrics, perplexity and the zero-shot rules."""
