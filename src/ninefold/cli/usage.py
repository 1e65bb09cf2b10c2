"""What `--help` prints. Each text fits 24 lines of 80 columns, and printing one loads no model library."""

OVERVIEW = """\
usage: ninefold COMMAND [key=value ...]

Post-train a language model: RL experts, then on-policy distillation.

  run          Train. The same command resumes a run that stopped.
  eval         Score a model on every row of a file.
  serve        Serve a model over OpenAI's and Anthropic's APIs.
  chat         Talk to a model in the terminal.
  check        Validate a run without training, or print what a file holds.
  show         Print a run's training rollouts or samples, or a prompt.
  score        Grade ready-made responses with the training verifiers.
  report       Write a run's report.html, with other runs beside it.
  prune        Free the disk space that a run can safely lose.
  synthesize   Write new tasks from documents.

examples:
  ninefold run experiment=smoke
  ninefold run experiment=rl model=Qwen/Qwen3-0.6B data.general=tasks.csv

`ninefold COMMAND --help` shows a command's commonest keys.
`ninefold COMMAND --cfg job` prints every key with its value, and
docs/configuration.md describes each one."""

COMMANDS = {
    "run": """\
Train. The same command resumes a run, and redoes only what a change affects.

  experiment=NAME     rl (GRPO on one file), distill, full (the whole recipe),
                      tiny, tiny_k3, tiny_vision, small, smoke, gpu or
                      gpu_cluster. By default tiny, or full with a `model`
  model=DIR_OR_ID     the model to start from: a folder or a hub name
  data.general=FILE   your tasks; also data.agents, data.coding and data.sft
  run_dir=DIR         where everything is saved (runs/NAME-SEED)
  seed=N              the random seed (0)
  rl.steps=N          the RL steps of each expert
  rl.optim.lr=X       the RL learning rate
  lora.rank=N         train LoRA adapters of this rank
  --config-dir DIR    also look for experiments in DIR/experiment/
  --multirun          run once for each value, as in seed=1,2,3

example:
  ninefold run experiment=rl model=Qwen/Qwen3-0.6B data.general=tasks.csv""",
    "eval": """\
Score a model on every row of a file, or on an experiment's held-out tasks.

  model=DIR_OR_ID     the model to score: a folder or a hub name
  tasks=FILE          the questions or tasks
  env=NAME            an entry of `envs` that grades them, or has its own
  out=DIR             gets results.json and replies.jsonl (runs/eval-MODEL-FILE)
  temperature=T       by default 0 for one sample of each row, and otherwise 1
  max_tokens=N        the most tokens in a reply
  eval.samples=N      samples of each task; above 1, it adds pass@k
  quant=mxfp4         quantise the model first
  experiment=NAME     use that experiment's harnesses and efforts

example:
  ninefold eval model=runs/rl-0/export tasks=test.csv""",
    "serve": """\
Serve a model over OpenAI's Chat Completions and Responses, and Anthropic's
Messages. A student runs with the quantisation that it was trained with.

  model=DIR_OR_ID     an export, a checkpoint, or any transformers model
  port=N              the port (8000)
  host=ADDRESS        the address (127.0.0.1). Any but loopback needs an API
                      key, in the environment variable NINEFOLD_API_KEY
  effort=NAME         the effort of a request that names none
  max_context=N       the most tokens in a prompt and its reply
  precision=bf16      use half the memory of fp32, a CPU's default

example:
  ninefold serve model=runs/tiny-0/export port=8000""",
    "chat": """\
Talk to a model in the terminal. From a pipe, each line is a message.

  model=DIR_OR_ID     an export, a checkpoint, or any transformers model
  effort=NAME         the reasoning effort; /effort NAME changes it later
  system=TEXT         the system prompt
  temperature=T       by default that of the model's generation_config.json
  max_tokens=N        the most tokens in a reply

example:
  ninefold chat model=runs/tiny-0/export effort=low""",
    "check": """\
Validate a run's config, data and resources, and train nothing. It prints the
stages, which of them are cached, and the disk space that the run needs.

It takes every key of `ninefold run`, and these:

  file=FILE           print the tasks or conversations in a file instead
  save_base=DIR       write the starting model instead, to start vLLM on

examples:
  ninefold check experiment=rl model=Qwen/Qwen3-0.6B data.general=tasks.csv
  ninefold check file=tasks.csv""",
    "show": """\
Print a run's held-out samples or training rollouts, or a harness's prompt.

  run_dir=DIR         a run's folder
  stage=NAME          the stage (the student's evaluation, or else the latest)
  domain=NAME         only this domain; effort=NAME works in the same way
  step=N              that step's training rollouts, by group; -1 is the last
  failed=true         only failures, or with false passes; also contains=TEXT

  harness=NAME        in place of run_dir: a preset, a YAML file or `sampled`
  env=NAME            the task's environment (repair), which may be in `envs`
  tasks=FILE row=N    a row of a file, in place of a generated task
  solved=true         add the scripted solver's turns

examples:
  ninefold show run_dir=runs/rl-0 step=20 failed=true
  ninefold show harness=codex solved=true""",
    "score": """\
Grade ready-made responses with the verifiers that training uses. It prints a
line of JSON for each response, with its reward and the reason.

  tasks=FILE          the questions or tasks
  responses=FILE      rows with `task` (a row number, from 0) and `response`
  env=NAME            an entry of `envs`, to read and grade the tasks

example:
  ninefold score tasks=test.csv responses=replies.jsonl""",
    "report": """\
Write report.html in a finished run's folder.

  run_dir=DIR         the run's folder, or a sweep's, which holds several runs
  compare=[DIR,...]   up to nine other runs to show beside it

example:
  ninefold report run_dir=runs/tiny-0 'compare=[runs/tiny-1,runs/tiny-2]'""",
    "prune": """\
Free disk space in a run's folder.

  run_dir=DIR         the run's folder
  keep=all            keep every finished stage's weights (the default)
  keep=current        keep those of the stages behind the current results
  keep=experts        keep those of the experts and the export
  keep=export         keep those of the export alone

Only keep=all loses nothing that would have to be trained again.

example:
  ninefold prune run_dir=runs/tiny-0""",
    "synthesize": """\
Have a model write new tasks from documents. The same command resumes.

  corpus=DIR          the documents
  model=DIR_OR_ID     the model that writes the tasks
  url=URL             an OpenAI-compatible endpoint that serves that model
  out=FILE            the task file to write, in JSON Lines
  count=N             how many tasks to keep (50)
  exclude=[FILE,...]  task files that no new task may resemble

example:
  ninefold synthesize corpus=notes/ model=Qwen/Qwen3-4B out=tasks.jsonl""",
}


def command_help(name: str) -> str:
    """The text of `ninefold NAME --help`."""
    return (
        f"usage: ninefold {name} [key=value ...]\n\n"
        f"{COMMANDS[name]}\n\n"
        f"`ninefold {name} --cfg job` prints every key with its value, and\n"
        "docs/configuration.md describes each one."
    )
