# A classifier. The export is for AutoModelForSequenceClassification and the text-classification pipeline.
model:
  pretrained_model_name_or_path: distilbert/distilbert-base-uncased  # an encoder, or a causal model
objective:
  name: classify
  labels: auto  # or the classes, in the order of the scores
  problem_type: auto  # lists are several labels, and fractions a regression

train_loader:
  dataset:
    path: llmft/starter/classes/train.jsonl  # generated orders, each labelled with its drink; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/classes/eval.jsonl
eval_first: true

max_duration: 1ep
global_train_batch_size: 8  # rows a step, on any number of ranks
optimizer:
  lr: 2.0e-5
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

save_folder: runs/classify
