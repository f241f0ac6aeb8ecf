model: openai/chat
openai-api-base: http://127.0.0.1:8000/v1
show-model-warnings: false  # Aider has no entry for a model of this name
check-update: false
analytics: false
