"""The `dosa-finetune` command. Its options are public, and its modules are not."""
