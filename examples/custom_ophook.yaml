imports: [custom_ophook.py]
model: {type: GPT, layers: 2, width: 64}
criterion: {type: CrossEntropyLoss}
optimizer: {type: AdamW, lr: 3e-3}
data:
  train: {type: TextDataset, length: 32}
engine:
  ophooks: [{type: LargestOutput}]
trainer:
  max_steps: 5
