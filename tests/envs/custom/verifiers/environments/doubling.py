"""A taskset of verifiers 0.4 with a tool, whose `Env` may go on to ask a second question."""

import verifiers.v1 as vf

__all__ = ["DoublingEnv", "DoublingTaskset"]


class Calls(vf.State):
    count: int = 0


class Calculator(vf.Toolset[vf.ToolsetConfig, Calls]):
    TOOL_PREFIX = "calculator"

    @vf.tool
    def multiply(self, a: int, b: int) -> str:
        """Multiply two numbers."""
        self.state.count += 1
        return str(a * b)


class Data(vf.TaskData):
    answer: str


class TaskConfig(vf.TaskConfig):
    tools: bool = False
    commands: bool = False
    writes: str = ""


class Doubling(vf.Task[Data, Calls, TaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Calculator(vf.ToolsetConfig())] if config.tools else []

    async def finalize(self, trace, runtime):
        if self.config.commands:
            await runtime.run(["true"], {})
        if self.config.writes:
            await runtime.write(self.config.writes, b"the task's")
            assert await runtime.read(self.config.writes) == b"the task's"

    @vf.reward
    async def right(self, trace):
        return float(int(trace.last_reply or 0) == int(self.data.answer))

    @vf.reward(weight=0.25)
    async def calls(self, trace):
        return trace.state.count


class Config(vf.TasksetConfig):
    task: TaskConfig = TaskConfig()
    numbers: tuple[int, int] = (3, 30)


class DoublingTaskset(vf.Taskset[Doubling, Config]):
    def load(self):
        for number in range(*self.config.numbers):
            data = Data(prompt=f"Double {number}.", system_prompt="Be exact.", answer=str(2 * number))
            yield Doubling(data, self.config.task)


class EnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()
    doubts: bool = False


class DoublingEnv(vf.Env[EnvConfig]):
    async def run(self, task, agents):
        if not self.config.doubts:
            await agents.agent.run(task)
            return
        async with agents.agent.interaction(task) as interaction:
            await interaction.turn()
            await interaction.turn("Are you sure?")


if __name__ == "__main__":
    Calculator.run()
