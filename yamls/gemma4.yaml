# LoRA for Gemma 4 E4B, on text. Its vision and audio towers get no adapter and stay off the GPU.
model:
  pretrained_model_name_or_path: google/gemma-4-E4B-it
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
  lr: 2.0e-4

save_folder: runs/gemma4
