# Adds nothing to the task. With no tools and no effort message, the chat template gets one user message.
prompt: ""
format: hermes
declarations: json
