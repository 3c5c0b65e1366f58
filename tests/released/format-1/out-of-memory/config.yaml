device: cpu
imports:
- hooks.py
model:
  type: Linear
  in_features: 8
  out_features: 2
criterion:
  type: CrossEntropyLoss
optimizer:
  type: AdamW
  lr: 0.01
lr_scheduler:
  type: StepLR
  step_size: 3
  gamma: 0.8
data:
  train:
    type: tests.helpers.blobs
    size: 128
  test:
    type: tests.helpers.blobs
    size: 16
  batch_size: 8
  shuffle: true
trainer:
  max_steps: 12
  hooks:
  - type: CheckpointHook
    keep: 1
  - type: AccuracyHook
  - type: Keep
log_dir: out-of-memory
profiler:
  limit: 900KiB
