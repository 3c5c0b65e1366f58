# A 7-billion-parameter Llama at 2,048 tokens, for `minitrain estimate`. It needs no weights.
# Needs the extra: pip install ".[hf]"
log_dir: runs/llama-7b
model:
  type: transformers.LlamaForCausalLM
  config:
    type: transformers.LlamaConfig
    vocab_size: 32000
    hidden_size: 4096
    intermediate_size: 11008
    num_hidden_layers: 32
    num_attention_heads: 32
    use_cache: false
optimizer: {type: AdamW, lr: 3e-4}
data:
  train: {type: RandomTokens, vocabulary: 32000, length: 2048}
  batch_size: 1
trainer:
  max_steps: 100
