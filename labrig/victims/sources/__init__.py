"""One classifier class for each source of models."""
