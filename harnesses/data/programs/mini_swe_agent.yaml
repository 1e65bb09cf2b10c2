# mini-swe-agent itself, with its own prompts. It speaks Chat Completions, through LiteLLM.
program:
  install: pipx install mini-swe-agent
  command:
    - mini-swe-agent
    - --yolo
    - --exit-immediately
    # Its own file. A bare `mini.yaml` is looked for in the workspace first.
    - --config=../config/mini.yaml
    - --config=/home/agent/gateway.yaml
    - --task={task}
  env:
    MSWEA_CONFIGURED: "true"
    MSWEA_SILENT_STARTUP: "true"
    # The gateway refuses a request only for a reason that waiting does not change.
    MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT: "1"
    # Otherwise LiteLLM tries to download its price list.
    LITELLM_LOCAL_MODEL_COST_MAP: "True"
  files:
    gateway.yaml: |
      model:
        model_name: openai/{model}
        cost_tracking: ignore_errors
        model_kwargs:
          api_base: {base_url}
          api_key: none
          timeout: 86400
