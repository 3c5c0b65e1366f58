"""A small PyTorch training framework whose profiler tells you where your memory went."""
