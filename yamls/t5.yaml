# An encoder-decoder: the prompt is the source, and the response the target. BART and its kin work the same way.
model:
  pretrained_model_name_or_path: google/flan-t5-small
max_seq_len: 512  # of the source and of the target, each

train_loader:
  dataset:
    path: llmft/starter/data/train.jsonl  # generated cafe orders; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/data/eval.jsonl
eval_first: true

max_duration: 2ep
global_train_batch_size: 8
optimizer:
  lr: 3.0e-4
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

save_folder: runs/t5
