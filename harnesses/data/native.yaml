# The model's own chat template declares the tools, and writes calls, results and thinking. It is what a server renders.
prompt: ""
format: native
