"""Any transformers model, under any wrapper: reaching its parts and standing in for them."""
