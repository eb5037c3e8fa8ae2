"""Write a model in a form that other programs load, and verify what was written."""
