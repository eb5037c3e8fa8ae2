"""Flat batches, shared prefixes and kernels. Each is tested against the plain code in the package above."""
