# Captured from a current LLM and two vision models, in bf16.
name: modern
