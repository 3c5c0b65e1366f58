"""The Memory dashboard: one page, served by TensorBoard or written as a file."""
