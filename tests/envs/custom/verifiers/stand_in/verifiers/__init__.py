"""As little of the classic API as the host needs, so that its process can be tested where the library is absent."""

import asyncio
import json
import urllib.request

__version__ = "0.3.1"


class ThinkParser:
    pass


class Rubric:
    funcs = weights = ()

    def score_rollout(self):
        pass

    def score_group(self):
        pass


class Environment:
    """An episode is one reply, and then `score(reply)`."""

    message_type = "chat"
    sampling_args = parser = None
    rubric = Rubric()

    def __init__(self, dataset, eval_dataset, score):
        self.build_dataset = lambda: dataset
        self.build_eval_dataset = lambda: eval_dataset
        self._score = score

    async def run_rollout(self, row, client, model, sampling_args):
        body = json.dumps({"model": model, "messages": row["prompt"]}).encode()
        headers = {"Authorization": f"Bearer {client.connection.api_key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{client.connection.base_url}/chat/completions", body, headers)
        completion = json.load(await asyncio.to_thread(urllib.request.urlopen, request))
        return {"reward": await self._score(completion["choices"][0]["message"]["content"]), "metrics": {}}
