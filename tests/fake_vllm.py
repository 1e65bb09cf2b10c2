"""vLLM's HTTP routes on loopback, over a transformers model. Its weight transfer goes over gloo."""

import base64
import json
import math
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from ninefold.rl.models.storage.checkpoint import load_model
from support.gloo_group import GlooGroup


class FakeVllm(ThreadingHTTPServer):
    """As with the real one, new weights are hidden behind the prefix cache until it is reset."""

    request_queue_size = 512

    def __init__(self, folder, workers=1):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.dev_mode = True
        self.processed = True
        self.key = None
        self.settings = {
            "model_config": {"dtype": "torch.float32", "quantization": None},
            "cache_config": {"cache_dtype": "auto"},
            "device_config": {"device": "cpu"},
            "weight_transfer_config": None,
        }
        self.routes = []
        self._folder = folder
        self._workers = workers
        self._pauses = 0
        self._running = threading.Event()
        self._one_at_a_time = threading.Lock()
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def restart(self):
        self._model = self._loaded = load_model(self._folder)
        self._tag = "default"
        self._groups = []
        self._received = None
        self._running.set()

    def answer(self, route, request):
        self.routes.append(route)
        match route:
            case "/v1/models":
                return {"data": [{"id": "served", "max_model_len": 2048}]}
            case "/detokenize":
                return {"prompt": AutoTokenizer.from_pretrained(self._folder).decode(request["tokens"])}
            case "/v1/completions" if "prompt_logprobs" in request:
                return {"choices": [{"prompt_logprobs": self._score(request["prompt"], request["prompt_logprobs"])}]}
            case "/v1/completions":
                return {"choices": [self._complete(request)]}
            case _ if not self.dev_mode:
                raise LookupError(route)
            case "/server_info?config_format=json":
                assert self.settings, "Could not collect pip list output"
                return {"vllm_config": self.settings}
            case "/pause?mode=abort":
                self._running.clear()
                self._pauses += 1
            case "/resume":
                self._running.set()
            case "/collective_rpc":
                assert request["method"] == "reload_weights" and not self._running.is_set()
                self._loaded = load_model(request["kwargs"]["weights_path"])
            case "/reset_prefix_cache":
                self._model = self._loaded
            case "/weight_info":
                return {"weight_version": self._tag}
            case "/update_weight_version":
                self._tag = request["new_version"]
            case "/get_world_size":
                return {"world_size": self._workers}
            case _:
                self._transfer(route, request)
        return {"success": True}

    def _transfer(self, route, request):
        match route:
            case "/shutdown_weight_transfer_engine":
                assert self._received is None, "Cannot release a trainer connection during a weight update"
                self._groups = []
            case "/init_weight_transfer_engine":
                self._join(**request["init_info"])
            case "/start_weight_update":
                assert self._received is None and not self._running.is_set()
                self._received = {}
            case "/update_weights":
                self._receive(**request["update_info"])
            case "/finish_weight_update":
                assert self._received is not None, "finish_weight_update called without a matching start"
                if self._received:
                    with tempfile.TemporaryDirectory() as folder:
                        shutil.copy(Path(self._folder, "config.json"), folder)
                        save_file(self._received, Path(folder, "model.safetensors"))
                        self._loaded = load_model(folder)
                self._received = None
            case _:
                raise LookupError(route)

    def _join(self, nccl_unique_id_b64, rank_offset, world_size, packed, packed_buffer_size_bytes):
        assert packed
        unique_id = base64.b64decode(nccl_unique_id_b64, validate=True)
        self._buffer_bytes = packed_buffer_size_bytes
        self._groups = [GlooGroup(unique_id, rank_offset + rank) for rank in range(self._workers)]
        self._on_each_worker(lambda group: group.join(world_size))

    def _receive(self, names, dtype_names, shapes):
        assert self._groups, "NCCL weight transfer not initialized"
        dtypes = [getattr(torch, name) for name in dtype_names]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        assert sum(sizes[:-1]) <= self._buffer_bytes, "the real one would wait for a second broadcast"
        buffers = {group: torch.empty(sum(sizes), dtype=torch.uint8) for group in self._groups}
        self._on_each_worker(lambda group: group.broadcast(buffers[group]))
        parts = buffers[self._groups[-1]].split(sizes)
        for name, part, dtype, shape in zip(names, parts, dtypes, shapes, strict=True):
            self._received[name] = part.clone().view(dtype).view(shape)

    def _on_each_worker(self, call):
        with ThreadPoolExecutor(self._workers) as threads:
            list(threads.map(call, self._groups))

    @torch.no_grad()
    def _score(self, prompt, top_k):
        assert top_k <= 20, "Requested prompt logprobs is greater than max allowed: 20"
        with self._one_at_a_time:
            logprobs = self._model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        listed = [None]
        for token, row in zip(prompt[1:], logprobs, strict=True):
            listed.append({each: {"logprob": float(row[each])} for each in (token, *row.topk(top_k).indices.tolist())})
        return listed

    @torch.no_grad()
    def _complete(self, request):
        assert request["model"] == "served" and request["return_token_ids"]
        bias = torch.zeros(self._model.config.vocab_size)
        for token, value in request.get("logit_bias", {}).items():
            assert int(token) < len(bias), "logit_bias contains out-of-vocab token ids"
            bias[int(token)] = value
        self._running.wait()
        assert self._received is None, "the real one's weights would be on the meta device"
        pauses, noise = self._pauses, torch.Generator().manual_seed(request.get("seed", 0))
        tokens, logprobs, temperature = [], [], request["temperature"]
        while len(tokens) < request["max_tokens"] and self._pauses == pauses:
            with self._one_at_a_time:
                logits = self._model(torch.tensor([request["prompt"] + tokens])).logits[0, -1]
            tempered = ((logits + bias) / (temperature or 1)).log_softmax(-1)
            tokens.append(int(tempered.exp().multinomial(1, generator=noise) if temperature else logits.argmax()))
            told = tempered if self.processed else logits.log_softmax(-1)
            logprobs.append(float(told[tokens[-1]]))
            if tokens[-1] in request.get("stop_token_ids", ()):
                break
        return {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, body = self._answer(request)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_GET = do_POST

    def _answer(self, request):
        key = self.server.key
        given = self.headers.get("Authorization")
        if key and self.path.startswith("/v1") and given != f"Bearer {key}":
            return 401, {"error": "Unauthorized"}
        try:
            return 200, self.server.answer(self.path, request)
        except LookupError as error:
            # As a proxy's error page might, it quotes the request.
            return 404, {"error": str(error), "authorization": given}
        except (AssertionError, OSError) as error:
            return 500, {"error": str(error)}

    def log_message(self, *_):
        pass
