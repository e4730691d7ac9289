# GRPO on GSM8K (Cobbe et al., 2021): the model writes several solutions, and learns from those with the right result.
model:
  pretrained_model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct  # it must solve some problems already
objective:
  name: grpo
  rewards: [final_number]  # or your own, as my_module:my_function
  samples: 8  # more find rarer successes, and take longer
  max_new_tokens: 512  # raise it if clipped_completions is high
  beta: 0  # above 0 stays nearer to the start, for one more pass a step

variables:
  columns: {prompt: question, response: answer}
train_loader:
  dataset: {hf_name: openai/gsm8k, hf_kwargs: {name: main}, split: train, columns: '${variables.columns}'}
eval_tasks:
  - label: gsm8k
    dataset: {hf_name: openai/gsm8k, hf_kwargs: {name: main}, split: test, columns: '${variables.columns}'}
    scorers: [final_number]
    max_new_tokens: 512
eval_first: true
eval_interval: 50ba
keep_best: true  # by the task's score

max_duration: 1ep
global_train_batch_size: 32  # prompts a step, on any number of ranks
optimizer:
  lr: 1.0e-6
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

save_folder: runs/grpo
