"""What the recipes for fine-tuning and pretraining deliver."""
