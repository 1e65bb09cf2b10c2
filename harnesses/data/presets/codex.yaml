# In the style of Codex.
prompt: You are a coding agent with a shell. Keep going until the task is solved, then report.
format: hermes
tools:
  files: [shell]
  edit: patch
  options: true
  todo: true
  time_unit: milliseconds
  dialect: 3
  names:
    shell: shell_command
    shell.command: command
    shell.timeout: timeout_ms
    patch: apply_patch
    patch.input: input
    todo: update_plan
    todo.items: plan
    todo.items.title: step
    todo.items.stage: status
    todo.items.stage.pending: pending
    todo.items.stage.active: in_progress
    todo.items.stage.done: completed
    delegate: spawn_agent
    delegate.brief: message
truncation: {keep: head_and_tail, limit: 0.15}
context: {compaction: user_summary, compact_at: 0.8}
skills: {folders: [../skills], access: file}
instructions: {files: [AGENTS.override.md, AGENTS.md]}
subagents: {depth: 1, count: 6}

full:
  declarations: json
  prompt: |-
    You are a coding agent with a shell. Carry the task through to its end before you hand the turn back.

    Look at files with shell commands, and change them only with patches. A patch names each file, and marks old lines
    with a minus and new ones with a plus. Add lines of context, marked with a space, where the old lines occur twice.
    The middle of a long output is cut, so ask for the part that you need.

    Fix causes rather than symptoms, and leave unrelated faults alone. Make a plan only for work of several steps. End
    with what changed and how you checked it.
