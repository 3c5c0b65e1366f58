# A byte-level GPT on the English text that ships with Python.
# For your own text: data.train.path=book.txt data.test.path=book.txt
seed: 0
log_dir: runs/gpt
model: {type: GPT, layers: 4, width: 128, heads: 4}
criterion: {type: CrossEntropyLoss}
optimizer: {type: AdamW, lr: 2e-3}
lr_scheduler: {type: CosineAnnealingLR, T_max: 200}
data:
  train: {type: TextDataset, length: 64, stop: 0.95}
  test: {type: TextDataset, length: 64, start: 0.95}
  batch_size: 16
engine:
  gradient_clipping: 1.0
trainer:
  max_steps: 200
