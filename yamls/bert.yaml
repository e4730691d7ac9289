# A masked model learns to fill in hidden tokens of plain text. BERT, RoBERTa and their kin work the same way.
model:
  pretrained_model_name_or_path: distilbert/distilbert-base-uncased

train_loader:
  dataset:
    path: llmft/starter/data/train.jsonl  # generated cafe orders; put your own file here
    columns: {text: prompt}
    mlm_probability: 0.15  # other tokens each epoch, and always the same in evaluation
eval_loader:
  dataset:
    path: llmft/starter/data/eval.jsonl
    columns: {text: prompt}
eval_first: true

max_duration: 2ep
global_train_batch_size: 8
optimizer:
  lr: 1.0e-4
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

save_folder: runs/bert
