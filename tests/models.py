"""Real models at a small size. Each function gives a model, and a function for its loss."""

import torch
from torch import nn
from torch.nn import functional

from minitrain.zoo import GPT, ConvNet


class Recurrent(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Embedding(100, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, 100)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0]).transpose(1, 2)


def _tokens(device):
    return torch.randint(100, (4, 32), device=device)


def _supervised(model, inputs, labels):
    return model.to(inputs.device), lambda model: functional.cross_entropy(model(inputs), labels)


def gpt(device="cpu"):
    return _supervised(GPT(2, 32, 2, context=32, dropout=0.1), _tokens(device), _tokens(device))


def conv(device="cpu"):
    images = torch.randn(8, 1, 16, 16, device=device)
    return _supervised(ConvNet(width=8), images, torch.randint(10, (8,), device=device))


def lstm(device="cpu"):
    return _supervised(Recurrent(), _tokens(device), _tokens(device))


def hugging_face(kind, config, **sizes):
    import transformers

    return getattr(transformers, kind)(getattr(transformers, config)(**sizes))


def _language(model, device):
    tokens = _tokens(device)
    return model.to(device), lambda model: model(input_ids=tokens, labels=tokens).loss


_SIZES = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def gpt2(device="cpu"):
    return _language(hugging_face("GPT2LMHeadModel", "GPT2Config", **_SIZES), device)


def llama(device="cpu"):
    model = hugging_face("LlamaForCausalLM", "LlamaConfig", intermediate_size=64, **_SIZES)
    return _language(model, device)


def bert(device="cpu"):
    model = hugging_face("BertForMaskedLM", "BertConfig", intermediate_size=64, **_SIZES)
    return _language(model, device)


def resnet(device="cpu"):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    model = hugging_face("ResNetForImageClassification", "ResNetConfig", **sizes).to(device)
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = True
    images, labels = torch.randn(4, 3, 32, 32, device=device), torch.randint(2, (4,), device=device)
    return model, lambda model: model(pixel_values=images, labels=labels).loss
