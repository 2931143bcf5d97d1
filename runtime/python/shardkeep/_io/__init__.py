"""Reading and writing weights: safetensors, and the layouts of transformers and PEFT."""
