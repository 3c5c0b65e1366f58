"""A few steps are traced: every allocation, with its module, line and holder."""
