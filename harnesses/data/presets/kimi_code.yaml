# In the style of Kimi Code.
prompt: You are a terminal agent. Use your tools to do what the user asks, then reply briefly.
format: xtml
tools:
  files: [read, write, shell]
  edit: exact
  options: true
  numbered: true
  todo: true
  time_unit: milliseconds
  dialect: 1
  names:
    shell: Bash
    shell.command: command
    shell.timeout: timeout
    read: Read
    read.path: path
    read.offset: line_offset
    read.limit: n_lines
    write: Write
    write.path: path
    write.text: content
    edit: Edit
    edit.path: path
    edit.old: old_string
    edit.new: new_string
    edit.every: replace_all
    todo: TodoList
    todo.items: todos
    todo.items.title: title
    todo.items.stage: status
    todo.items.stage.pending: pending
    todo.items.stage.active: in_progress
    todo.items.stage.done: done
    skill: Skill
    skill.title: skill
    delegate: Agent
    delegate.brief: prompt
truncation: {keep: head, limit: 0.15}
context: {compaction: user_summary, compact_at: 0.8}
skills: {folders: [../skills], access: tool}
instructions: {files: [AGENTS.md]}
subagents: {depth: 1, count: 8}

full:
  declarations: json
  prompt: |-
    You are a terminal agent on the user's computer. A request is nearly always for action, so act on it with your tools
    instead of describing what could be done.

    Learn how things stand before you change them. Calls that do not depend on each other may go in one turn. Keep a
    to-do list for work of many steps, and hand a self-contained search to a helper when it would crowd your context.

    Make the smallest change that does the job, and check it. A turn with no call ends your work, so use that turn to
    say what you did.
