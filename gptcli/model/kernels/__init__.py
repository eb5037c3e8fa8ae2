"""Fast forms of the model's operations. Each is tested against the plain one."""
