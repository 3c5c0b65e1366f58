# A conv net on scikit-learn's handwritten digits. Needs the extra: pip install ".[digits]"
seed: 0
log_dir: runs/digits
model: {type: ConvNet}
criterion: {type: CrossEntropyLoss}
optimizer: {type: AdamW, lr: 3e-3}
data:
  train: {type: Digits, split: train}
  test: {type: Digits, split: test}
  batch_size: 32
trainer:
  epochs: 6
  hooks: [{type: AccuracyHook}]
