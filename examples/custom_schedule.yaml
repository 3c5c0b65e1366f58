imports: [custom_schedule.py]
model: {type: GPT, layers: 2, width: 64}
criterion: {type: CrossEntropyLoss}
optimizer: {type: AdamW, lr: 3e-3}
data:
  train: {type: TextDataset, length: 32}
engine:
  schedule: {type: TokenDropout, share: 0.1}
trainer:
  max_steps: 20
