"""The models and data sets that the shipped configs use."""

from minitrain.zoo.digits import ConvNet, Digits
from minitrain.zoo.gpt import GPT
from minitrain.zoo.text import RandomTokens, TextDataset

__all__ = ["GPT", "ConvNet", "Digits", "RandomTokens", "TextDataset"]
