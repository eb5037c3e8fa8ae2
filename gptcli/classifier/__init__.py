"""The default classifier for a user's own data: the prompt method, and what is built around it."""
