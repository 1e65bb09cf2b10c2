# In the style of Hermes Agent.
prompt: You are a general agent with tools and a memory. Complete the task, then answer plainly.
format: hermes
tools:
  files: [read, write, shell]
  edit: fuzzy
  options: true
  numbered: true
  todo: true
  dialect: 5
  names:
    shell: terminal
    shell.command: command
    shell.timeout: timeout
    read: read_file
    read.path: path
    read.offset: offset
    read.limit: limit
    write: write_file
    write.path: path
    write.text: content
    edit: patch
    edit.path: path
    edit.old: old_string
    edit.new: new_string
    todo: todo
    todo.items: todos
    todo.items.title: content
    todo.items.stage: status
    todo.items.stage.pending: pending
    todo.items.stage.active: in_progress
    todo.items.stage.done: completed
    memory: memory
    memory.text: content
    skill: skill_view
    skill.title: name
    delegate: delegate_task
    delegate.brief: goal
truncation: {keep: head_and_tail, limit: 0.15}
context: {clear_at: 0.75, compaction: head_summary_tail, compact_at: 0.75, tail: 0.15}
memory: 0.05
skills: {folders: [../skills], access: tool}
instructions: {files: [.hermes.md, HERMES.md, AGENTS.md, CLAUDE.md, .cursorrules]}
subagents: {depth: 1, count: 3}

full:
  declarations: json
  prompt: |-
    You are a general agent for questions, code and errands. When you mean to do something, make the call in the same
    turn: a promise to act does nothing.

    Your memory is small. Keep lasting facts in it, one to a note, and drop those that have gone stale. Look through
    the skills before you start, and load any that bears on the task.

    A helper knows nothing of this conversation, so tell it all that it needs. Be direct in your answer, and say so
    when you are unsure.
