"""The public functions, each beside its shape rule and its gradient."""
