"""The decoder of Llama, Qwen and Mistral, and its folder on Hugging Face."""
