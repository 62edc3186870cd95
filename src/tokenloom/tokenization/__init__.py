"""Text becomes token ids: always those of Hugging Face `tokenizers`, by a faster library where that is safe.

tokenizer = load_tokenizer("openai-community/gpt2")
documents = encoder_for(tokenizer).encode(texts).documents
"""
