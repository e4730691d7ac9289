# mcli run -f yamls/mcli/lora.yaml
# A LoRA adapter on one node. Fill in the names in capitals, and keep the AWS keys as MCLI secrets.
name: lora
image: mosaicml/pytorch:latest  # any with Python 3.11 or 3.12
compute:
  gpus: 8
  cluster: CLUSTER
scheduling:
  preemptible: true  # may be stopped for other runs, and resumes
  max_retries: 2
  retry_on_system_failure: true  # a node's failure too
integrations:
  - integration_type: git_repo
    git_repo: OWNER/llmft  # your copy of this repository
command: cd llmft && pip install . && exec llmft train /mnt/config/parameters.yaml

# An llmft config, which the platform writes to the file above.
parameters:
  model:
    pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    peft_config: {peft_type: LORA, r: 16, lora_alpha: 32, target_modules: all-linear}
  train_loader:
    dataset:
      path: llmft/starter/data/train.jsonl  # in the repository
  max_duration: 2ep
  global_train_batch_size: 8
  optimizer:
    lr: 2.0e-4
  save_folder: s3://BUCKET/runs/lora  # a run's own disks end with it
  save_interval: 15min
