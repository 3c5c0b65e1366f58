# Fine-tunes distilgpt2, which it downloads from huggingface.co. Needs: pip install ".[hf]"
seed: 0
log_dir: runs/distilgpt2
model:
  type: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: distilbert/distilgpt2
optimizer: {type: AdamW, lr: 5e-5}
data:
  train:
    type: TextDataset
    length: 128
    tokenizer:
      type: transformers.AutoTokenizer.from_pretrained
      pretrained_model_name_or_path: distilbert/distilgpt2
  batch_size: 2
engine:
  gradient_clipping: 1.0
trainer:
  max_steps: 20
