# Distillation: at each token of the answers, the model learns a larger one's whole distribution.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct  # any model with the same tokenizer
  teacher_quantization: null  # nf4 takes a quarter of the memory
  beta: 0  # 0 covers all that the teacher might say; 1 keeps to its likeliest

train_loader:
  dataset:
    path: llmft/starter/data/train.jsonl  # generated cafe orders; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/data/eval.jsonl
eval_first: true

max_duration: 1ep
global_train_batch_size: 8  # rows a step, on any number of ranks
optimizer:
  lr: 1.0e-5
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

save_folder: runs/distill
