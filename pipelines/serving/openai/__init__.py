"""OpenAI's routes for chat, transcription and speech. A request's `model` is the name of a pipeline."""
