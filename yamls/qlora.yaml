# QLoRA for Llama 3.1 8B on one 8 GiB GPU. The model is gated: accept its licence on the hub and set HF_TOKEN.
model:
  pretrained_model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
  quantization: nf4  # the frozen linear layers in 4 bits: a quarter of the memory, and a slightly other model
  peft_config: {peft_type: LORA, r: 16, lora_alpha: 32, target_modules: all-linear}

train_loader:
  dataset:
    path: llmft/starter/data/train.jsonl  # generated cafe orders; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/data/eval.jsonl
eval_first: true

max_duration: 2ep
global_train_batch_size: 8
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
optimizer:
  name: adamw_8bit
  lr: 2.0e-4

save_folder: runs/qlora
export:
  merge_adapter: false  # true writes a whole 16 GB model, from the quantized base
