"""Config files in Fast-LLM's dialect: their models, reading them safely, and writing blends."""
