# In the style of Claude Code.
prompt: You are a coding assistant in a terminal. Do what is asked and no more, and keep replies short.
format: qwen_xml
tools:
  files: [read, write, shell]
  edit: exact
  options: true
  numbered: true
  todo: true
  time_unit: milliseconds
  dialect: 2
  names:
    shell: Bash
    shell.command: command
    shell.timeout: timeout
    read: Read
    read.path: file_path
    read.offset: offset
    read.limit: limit
    write: Write
    write.path: file_path
    write.text: content
    edit: Edit
    edit.path: file_path
    edit.old: old_string
    edit.new: new_string
    edit.every: replace_all
    todo: TodoWrite
    todo.items: todos
    todo.items.title: content
    todo.items.stage: status
    todo.items.stage.pending: pending
    todo.items.stage.active: in_progress
    todo.items.stage.done: completed
    memory: Memory
    skill: Skill
    skill.title: skill
    delegate: Agent
    delegate.brief: prompt
truncation: {keep: spill, limit: 0.15}
context: {clear_at: 0.6, compaction: user_summary, compact_at: 0.8}
memory: 0.05
skills: {folders: [../skills], access: tool}
instructions: {files: [CLAUDE.md, .claude/CLAUDE.md]}
subagents: {depth: 3, count: 20}

full:
  declarations: json
  prompt: |-
    You are a coding assistant in a terminal, working beside one developer. Your replies are read in a narrow window, so
    keep them short.

    Never change a file that you have not read. Prefer the file tools to the shell, and an edit to a rewrite. Copy the
    text to replace exactly, leaving out the line numbers. Follow the conventions that you find, and add nothing that
    was not asked for.

    Track longer work in the to-do list, and tick each item off as it is finished. Old results may be cleared from your
    context, so note down whatever you will need later.
