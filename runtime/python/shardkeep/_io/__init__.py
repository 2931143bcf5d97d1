"""Loading and saving models, in the layouts of transformers and PEFT."""
