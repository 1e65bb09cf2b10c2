"""vLLM's HTTP routes on loopback, over a transformers model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from ninefold.rl.models.storage.checkpoint import load_model


class FakeVllm(ThreadingHTTPServer):
    """As with the real one, new weights are hidden behind the prefix cache until it is reset."""

    request_queue_size = 512

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.dev_mode, self.processed = f"http://127.0.0.1:{self.server_port}", True, True
        self._model = self._loaded = load_model(folder)
        self._pauses, self._running, self._one_at_a_time = 0, threading.Event(), threading.Lock()
        self._running.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, route, request):
        match route, self.dev_mode:
            case "/v1/models", _:
                return {"data": [{"id": "served", "max_model_len": 2048}]}
            case "/v1/completions", _:
                return {"choices": [self._complete(request)]}
            case "/pause?mode=abort", True:
                self._running.clear()
                self._pauses += 1
            case "/resume", True:
                self._running.set()
            case "/collective_rpc", True:
                assert request["method"] == "reload_weights" and not self._running.is_set()
                self._loaded = load_model(request["kwargs"]["weights_path"])
            case "/reset_prefix_cache", True:
                self._model = self._loaded
            case _:
                raise LookupError(route)
        return {"success": True}

    @torch.no_grad()
    def _complete(self, request):
        assert request["model"] == "served" and request["return_token_ids"]
        self._running.wait()
        pauses, noise = self._pauses, torch.Generator().manual_seed(request.get("seed", 0))
        tokens, logprobs, tops, temperature = [], [], [], request["temperature"]
        while len(tokens) < request["max_tokens"] and self._pauses == pauses:
            with self._one_at_a_time:
                logits = self._model(torch.tensor([request["prompt"] + tokens])).logits[0, -1]
            tempered = (logits / (temperature or 1)).log_softmax(-1)
            tokens.append(int(tempered.exp().multinomial(1, generator=noise) if temperature else logits.argmax()))
            told = tempered if self.processed else logits.log_softmax(-1)
            logprobs.append(float(told[tokens[-1]]))
            tops.append({"best": float(told.max())})
            if tokens[-1] in request.get("stop_token_ids", ()):
                break
        return {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs, "top_logprobs": tops}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            status, body = 200, self.server.answer(self.path, request)
        except LookupError as error:
            status, body = 404, {"error": str(error)}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
