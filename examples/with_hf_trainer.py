"""The profiler under Hugging Face's Trainer. Run: python examples/with_hf_trainer.py"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from minitrain.profiler import MemProfiler


class EndSteps(TrainerCallback):
    def __init__(self, profiler):
        self.profiler = profiler

    def on_step_end(self, *args, **kwargs):
        self.profiler.step()

    on_prediction_step = on_step_end


def make_trainer(compute_metrics=None, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1000, num_hidden_layers=2, **sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (64, 32))]
    arguments = TrainingArguments(num_train_epochs=1, save_strategy="no", **settings)
    return Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, compute_metrics=compute_metrics
    )


if __name__ == "__main__":
    trainer = make_trainer(eval_strategy="epoch", gradient_accumulation_steps=2)
    # Callbacks are not told of an error, so it is `with` that reports running out of memory.
    with MemProfiler(trainer.model, log_dir="runs/with_hf_trainer") as profiler:
        trainer.add_callback(EndSteps(profiler))
        trainer.train()
    profiler.show()
