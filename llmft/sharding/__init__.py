"""FSDP2: the plan, its application, offload and gradient checkpointing."""
