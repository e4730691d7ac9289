"""Takes an export to where models run: GGUF files for llama.cpp and Ollama, and the Hugging Face hub."""
