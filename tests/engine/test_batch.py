import copy
import functools
import random

import pytest
import torch
import transformers
from torch import nn

from minitrain.engine import Engine
from minitrain.engine.batch import count_targets, own_loss
from tests.helpers import same_weights


class TinyForCausalLM(nn.Module):
    pass


@pytest.mark.parametrize("seed", range(20))
def test_targets_are_the_labels_that_count(seed):
    rng = random.Random(seed)
    ignored, width = rng.choice([-100, 0, 3]), rng.randrange(1, 5)
    choices = [1, 2, 4] + [ignored] * rng.randrange(2)
    rows = [rng.choices(choices, k=width) for _ in range(rng.randrange(4))]
    labels = torch.tensor(rows, dtype=torch.int64).reshape(-1, width)
    criterion = nn.CrossEntropyLoss(ignore_index=ignored)
    expected = sum(label != ignored for row in rows for label in row)
    assert count_targets((None, labels), nn.Identity(), criterion) == expected
    criterion = functools.partial(nn.functional.cross_entropy, ignore_index=None)
    assert count_targets((None, labels), nn.Identity(), criterion) == len(rows) * width
    expected = sum(label != -100 for row in rows for label in row[1:])
    assert count_targets({"labels": labels}, TinyForCausalLM(), None) == expected


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_class_weights_and_ignored_labels_count_in_any_spelling(dtype):
    options = {"weight": torch.tensor([1.0, 10.0, 100.0]), "ignore_index": 2}
    batch = None, torch.tensor([0, 0, 1, 2], dtype=dtype)
    function = functools.partial(nn.functional.cross_entropy, **options)
    module = nn.CrossEntropyLoss(**options)
    for criterion in (module, torch.compile(module), function):
        assert count_targets(batch, nn.Identity(), criterion) == 1 + 1 + 10
    function.count_targets = lambda batch: 5
    assert count_targets(batch, nn.Identity(), function) == 5


SIZES = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=16))


def bart():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    return transformers.BartForCausalLM(transformers.BartConfig(**SIZES, **sizes))


def llava():
    text = transformers.LlamaConfig(**SIZES, intermediate_size=16)
    vision = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.LlavaConfig(text_config=text, vision_config=vision)
    return transformers.LlavaForConditionalGeneration(config)


def t5():
    config = transformers.T5Config(**SIZES, d_ff=16, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def image_gpt():
    config = transformers.ImageGPTConfig(vocab_size=51, n_embd=8, n_layer=1, n_head=1)
    return transformers.ImageGPTForCausalImageModeling(config)


class PassesOn(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = llama()

    def forward(self, **batch):
        return self.inner(**batch)


class OwnLoss(PassesOn):
    def forward(self, input_ids, labels):
        return nn.functional.cross_entropy(self.inner(input_ids).logits.mT, labels)


@pytest.mark.parametrize(
    ("build", "ahead"),
    [(llama, 0), (llava, 0), (t5, 0), (PassesOn, 0), (OwnLoss, 1), (bart, 1), (image_gpt, 0)],
)
def test_a_causal_models_counts_weigh_its_rows_as_one_batch_does(build, ahead):
    model, tokens = build().eval(), torch.randint(50, (2, 12))
    labels = tokens.roll(-ahead, 1)
    labels[0, 3:] = -100
    rows = [{"input_ids": x[None], "labels": y[None]} for x, y in zip(tokens, labels, strict=True)]
    counts = torch.tensor([count_targets(row, model, None) for row in rows])
    losses = torch.stack([own_loss(model(**row)) for row in rows])
    whole = own_loss(model(input_ids=tokens, labels=labels))
    torch.testing.assert_close((counts * losses).sum() / counts.sum(), whole, rtol=1e-6, atol=0)


def test_a_vision_model_around_t5_counts_its_first_label():
    vision = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 32}
    text = transformers.T5Config(**SIZES, d_ff=16)
    config = transformers.InstructBlipConfig(
        text_config=text, vision_config=vision, qformer_config=SIZES
    )
    model = transformers.InstructBlipForConditionalGeneration(config)
    batch = {"input_ids": torch.tensor([[3, 4, 5]]), "labels": torch.tensor([[7, 1, -100]])}
    assert count_targets(batch, model, None) == 2


def uneven_labels():
    labels = torch.randint(3, 20, (4, 12))
    labels[0, 3:] = labels[1, 5:] = -100
    return labels


def speech(reduction):
    convolution = {"conv_dim": [16], "conv_stride": [5], "conv_kernel": [10]}
    config = transformers.Wav2Vec2Config(
        **SIZES, **convolution, intermediate_size=16, ctc_loss_reduction=reduction
    )
    batch = {"input_values": torch.randn(4, 200), "labels": uneven_labels()}
    return transformers.Wav2Vec2ForCTC(config), batch


def segments():
    config = transformers.SegformerConfig(num_labels=3, hidden_sizes=[8, 8, 10, 16], depths=[1] * 4)
    labels = torch.randint(3, (4, 32, 32))
    labels[:2, :, 16:] = 255
    batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": labels}
    return transformers.SegformerForSemanticSegmentation(config), batch


def text(name, **sizes):
    kind = getattr(transformers, name)
    batch = {"input_ids": torch.randint(3, 20, (4, 12)), "labels": uneven_labels()}
    return kind(kind.config_class(**sizes)), batch


@pytest.mark.parametrize(
    "build",
    [
        lambda: speech("sum"),
        lambda: speech("mean"),
        segments,
        lambda: text("XLNetLMHeadModel", vocab_size=50, d_model=16, n_head=2, n_layer=1),
        lambda: text("GPT2DoubleHeadsModel", **SIZES),
    ],
)
def test_accumulating_a_stock_heads_own_loss_equals_one_batch(build):
    plain, batch = build()
    model = copy.deepcopy(plain.eval())
    (loss := plain(**batch).loss).backward()
    torch.optim.SGD(plain.parameters(), lr=0.01).step()
    engine = Engine(model, torch.optim.SGD(model.parameters(), lr=0.01), gradient_accumulation=2)
    halves = [{name: tensor[n : n + 2] for name, tensor in batch.items()} for n in (0, 2)]
    torch.testing.assert_close(engine.step(halves)[2], loss.detach())
    same_weights(plain, model, rtol=1e-4, atol=1e-5)


def test_a_batch_with_a_loss_and_no_counted_label_gets_a_warning():
    model = nn.Linear(4, 1)
    engine = Engine(model, torch.optim.SGD(model.parameters()), lambda output, _: output.sum())
    with pytest.warns(UserWarning, match="no label that counts"):
        engine.step((torch.ones(2, 4), torch.full((2,), -100)))
