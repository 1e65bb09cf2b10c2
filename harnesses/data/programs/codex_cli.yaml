# OpenAI's Codex CLI itself, which the preset `codex` imitates. It speaks Responses.
program:
  install: npm install -g @openai/codex
  # It is in a jail already, inside which it could not make its own.
  command: [codex, exec, --dangerously-bypass-approvals-and-sandbox, --skip-git-repo-check, --ephemeral, --, "{task}"]
  files:
    .codex/config.toml: |
      model = "{model}"
      model_provider = "gateway"
      model_context_window = {max_context}
      web_search = "disabled"
      check_for_update_on_startup = false

      [model_providers.gateway]
      name = "gateway"
      base_url = "{base_url}"
      wire_api = "responses"
      stream_idle_timeout_ms = 86400000

      [analytics]
      enabled = false
