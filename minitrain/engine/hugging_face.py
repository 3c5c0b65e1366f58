"""What the loss of a Hugging Face model is a mean of, as far as its class and config tell."""

import functools
from typing import Any, cast

from torch import Tensor, nn

IGNORED = -100  # the default of torch's losses too
_SHIFTS = {  # whose names mislead
    "BertGenerationDecoder": True,
    "CpmAntForCausalLM": False,
    "FlaubertWithLMHeadModel": False,
    "GPT2DoubleHeadsModel": True,
    "IdeficsForVisionText2Text": True,
    "ImageGPTForCausalImageModeling": True,
    "OpenAIGPTDoubleHeadsModel": True,
    "ProphetNetForCausalLM": False,
    "ReformerModelWithLMHead": True,
    "XLMWithLMHeadModel": False,
    "XLNetLMHeadModel": False,
}


@functools.lru_cache(maxsize=8)  # it is asked several times in each step
def _has_head(kind: type, head: str) -> bool:
    return any(base.__name__.endswith(head) for base in kind.__mro__)


def _config_of(model: nn.Module, head: str) -> Any:
    """Only for that `head`: the other heads of an architecture have the same settings, unused."""
    config, kind = vars(model).get("config"), cast(type, type(model))
    return config if config is not None and _has_head(kind, head) else None


def ctc_reduction(model: nn.Module) -> Any:
    """A CTC loss is a sum or a mean over samples, whatever their lengths. None for any other."""
    return getattr(_config_of(model, "ForCTC"), "ctc_loss_reduction", None)


def ignored_label(model: nn.Module) -> Any:
    config = _config_of(model, "ForSemanticSegmentation")
    if getattr(config, "num_labels", 1) == 1:  # a binary loss is a mean over the void pixels too
        return IGNORED
    other_name = getattr(config, "loss_ignore_index", IGNORED)
    return getattr(config, "semantic_loss_ignore_index", other_name)


def shifts_labels(model: nn.Module) -> bool:
    # Hugging Face's causal models predict each next token, so no row's first label counts.
    for base in type(model).__mro__:
        if base.__name__ in _SHIFTS:
            return _SHIFTS[base.__name__]
        if base.__name__.endswith(("ForCausalLM", "LMHeadModel")):
            # The decoders of Bart and its kin take labels that are shifted already.
            return not hasattr(getattr(model, "config", None), "decoder_layers")
        if base.__name__.endswith("ForConditionalGeneration") and "transformers" in base.__module__:
            return not _has_encoder(model)  # Llava shifts, and T5 does not
    return False


def _has_encoder(model: nn.Module) -> bool:
    config = getattr(model, "config", None)
    configs = config, getattr(config, "text_config", None)  # InstructBLIP says so only in the last
    return any(getattr(own, "is_encoder_decoder", False) for own in configs)


def passes_labels_on(model: nn.Module, tokens: Any, label: Tensor) -> bool:
    """Whether a wrapper leaves the shift to a causal model inside: the labels repeat the inputs."""
    if not isinstance(tokens, Tensor) or tokens.shape != label.shape:
        return False
    if _has_encoder(model):
        return False
    labels = label.numpy(force=True)
    repeated = ((labels == tokens.numpy(force=True)) | (labels == IGNORED)).all()
    return bool(repeated) and any(map(shifts_labels, model.modules()))
