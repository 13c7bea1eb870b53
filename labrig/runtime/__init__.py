"""How networks run: devices, precision, tensors, checkpoints and graph optimisations."""
