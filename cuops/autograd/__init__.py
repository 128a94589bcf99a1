"""`Tensor` and reverse-mode differentiation."""
