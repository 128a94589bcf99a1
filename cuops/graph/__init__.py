"""Recording ops into programs, and running them again."""
