imports: [custom_hook.py]
model: {type: GPT, layers: 2, width: 64}
criterion: {type: CrossEntropyLoss}
optimizer: {type: AdamW, lr: 3e-3}
data:
  train: {type: TextDataset, length: 32}
trainer:
  max_steps: 200
  hooks: [{type: StopBelow, loss: 3.5, priority: 5}]
