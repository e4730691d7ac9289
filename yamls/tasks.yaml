# Supervised training that is judged by its answers, and exports the step that gets the most right.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

train_loader:
  dataset:
    path: llmft/starter/data/train.jsonl  # generated cafe orders; put your own file here
eval_loader:  # a loss for each set
  - {label: orders, dataset: {path: llmft/starter/data/eval.jsonl}}
eval_tasks:  # answers, and their scores
  - label: tickets
    dataset: {path: llmft/starter/data/eval.jsonl}
    scorers: [exact_match, final_number]  # or your own, as my_module:my_function
    max_new_tokens: 32  # an answer that is cut off usually counts as wrong
eval_first: true
eval_interval: 4ba  # each evaluation saves a checkpoint

monitor: tickets/eval_exact_match
keep_best: true

max_duration: 1ep
global_train_batch_size: 8
optimizer:
  lr: 1.0e-4
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

save_folder: runs/tasks
