"""Loopback servers that speak vLLM's and SGLang's formats and really sample from a tiny model.

They share no code with the samplers: no cache, a plain softmax, and weights read with `from_pretrained`.

    with FakeVllm(model) as server:
        config = SamplerConfig(kind=server.kind, server={"url": server.url})
"""

import base64
import copy
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from replay.routing import find_routers, record_routes

# What the checkpoint's generation config would supply for a field that a request leaves out.
HIDDEN_DEFAULTS = {"temperature": 0.6, "top_k": 20, "top_p": 0.8}


class Token(NamedTuple):
    id: int
    logits: torch.Tensor
    tempered: torch.Tensor
    processed: torch.Tensor


class FakeServer:
    """Attributes that a test may set or read.

    faults: consumed one per generate request. None (behave), an HTTP status, "drop", "cut" (half a body), "hang",
        "abort", or a dict to send as the reply.
    replies: path -> (status, body) to send in place of the real answer.
    detokenize: ids -> the text in which stop strings are sought.
    calls: (path, body) of every request so far.
    """

    def __init__(self, model, *, routes=True, ignore_weights=False, api_key=None, context_length=64):
        self.model = copy.deepcopy(model).eval()
        self.routes = routes and bool(find_routers(self.model))
        self.ignore_weights = ignore_weights
        self.api_key = api_key
        self.context_length = context_length
        self.version = "default"
        self.paused = False
        self.faults = []
        self.replies = {}
        self.calls = []
        self.before_generate = lambda: None
        self.detokenize = lambda ids: "".join(f"<{id}>" for id in ids)
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.fake = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self._stopping.set()
        self._http.shutdown()
        self._http.server_close()

    def answer(self, path, body, authorization):
        self.calls.append((path, body))
        if self.api_key and authorization != f"Bearer {self.api_key}":
            return 401, {"error": f"Unauthorized: {authorization}"}
        if path in self.replies:
            return self.replies[path]
        if path != self.generate_path:
            return self.control(path, body)
        self.before_generate()
        with self._lock:
            fault = self.faults.pop(0) if self.faults else None
        if fault == "hang":
            self._stopping.wait()
        if fault in ("drop", "cut", "hang"):
            return fault, None
        if isinstance(fault, int):
            return fault, {"error": {"message": "", "type": "InternalServerError", "param": None, "code": fault}}
        if isinstance(fault, dict):
            return 200, fault
        with self._lock:
            return self.generate(body, aborted=fault == "abort")

    def load(self, folder):
        if not self.ignore_weights:
            self.model, report = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
            assert not any(report.values()), report

    @torch.no_grad()
    def sample(self, prompt, settings, max_tokens, seed):
        """The tokens drawn, their routes [T - 1, L, K] and the stop token or string that ended them, if any."""
        settings = {**HIDDEN_DEFAULTS, **settings}
        generator = torch.Generator().manual_seed(seed)
        ids, drawn, routes = list(prompt), [], None
        while len(drawn) < max_tokens and self._matched(drawn, settings) is None:
            if self.routes:
                with record_routes(self.model) as run:
                    logits = self.model(torch.tensor([ids])).logits[0, -1]
                routes = run.routes[0].clamp(min=0).numpy()
            else:
                logits = self.model(torch.tensor([ids])).logits[0, -1]
            tempered = (logits / settings["temperature"]).log_softmax(-1)
            processed = _truncated(tempered, settings["top_k"], settings["top_p"])
            ids.append(int(torch.multinomial(processed.exp(), 1, generator=generator)))
            drawn.append(Token(ids[-1], logits, tempered, processed))
        return drawn, routes, self._matched(drawn, settings)

    def _matched(self, drawn, settings):
        if drawn and drawn[-1].id in settings["stop_token_ids"]:
            return drawn[-1].id
        text = self.detokenize([token.id for token in drawn])
        return next((stop for stop in settings.get("stop", ()) if stop in text), None)


def _truncated(logprobs, top_k, top_p):
    if top_k > 0:
        edge = logprobs.topk(min(top_k, len(logprobs))).values[-1]
        logprobs = logprobs.masked_fill(logprobs < edge, -torch.inf).log_softmax(-1)
    ranked, order = logprobs.sort()
    cut = order[ranked.exp().cumsum(0) <= 1 - top_p]
    return logprobs.index_fill(0, cut, -torch.inf).log_softmax(-1)


class FakeVllm(FakeServer):
    kind = "vllm"
    generate_path = "/inference/v1/generate"

    def __init__(self, model, *, masks=True, logprobs_mode="processed_logprobs", dev_mode=True, **options):
        super().__init__(model, **options)
        self.masks = masks
        self.logprobs_mode = logprobs_mode
        self.dev_mode = dev_mode

    def control(self, path, body):
        if path == "/health":
            return 200, ""
        if path == "/v1/models":
            return 200, {"object": "list", "data": [{"id": "tiny", "max_model_len": self.context_length}]}
        match path if self.dev_mode else None:
            case "/is_paused":
                return 200, {"is_paused": self.paused}
            case "/pause" | "/resume":
                self.paused = path == "/pause"
                return 200, {"status": f"{path[1:]}d"}
            case "/collective_rpc":
                assert body["method"] == "reload_weights"
                self.load(body["kwargs"]["weights_path"])
                return 200, {"results": [None]}
            case "/update_weight_version":
                self.version = body["new_version"]
                return 200, {"success": True, "new_version": self.version}
            case "/weight_info":
                return 200, {"weight_version": self.version}
            case "/reset_prefix_cache":
                return 200, {"success": True}
        return 404, {"detail": "Not Found"}

    def generate(self, body, aborted):
        prompt, settings = body["token_ids"], body["sampling_params"]
        if self.paused:
            return 503, {"error": {"message": "paused", "code": 503}}
        if self.masks and (settings["temperature"] == 0 or settings["top_k"] < 1):
            return 500, {"error": {"message": "", "type": "InternalServerError", "param": None, "code": 500}}
        if settings["logprobs"] > 20:
            return 400, {"error": {"message": "Requested sample logprobs are greater than max allowed: 20"}}
        if len(prompt) + settings["max_tokens"] > self.context_length:
            return 400, {"error": {"message": "The request is longer than the maximum model length."}}
        limit = 1 if aborted else settings["max_tokens"]
        drawn, routes, matched = self.sample(prompt, settings, limit, settings.get("seed", 0))
        choice = {
            "index": 0,
            "logprobs": {"content": [self._entry(token, settings["logprobs"]) for token in drawn]},
            "finish_reason": "abort" if aborted else "length" if matched is None else "stop",
            "stop_reason": matched,
            "token_ids": [token.id for token in drawn],
            "routed_experts": _npy(routes[settings.get("routed_experts_prompt_start", 0) :]) if self.routes else None,
            "sampling_mask": [_members(token).sort().values.tolist() for token in drawn] if self.masks else None,
            "weight_versions": [{"version": self.version, "start": 0, "end": len(drawn)}],
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(drawn)}
        return 200, {"request_id": "generate-tokens-1", "prompt_token_ids": None, "choices": [choice], "usage": usage}

    def _entry(self, token, candidates):
        values = {
            "processed_logprobs": token.processed,
            "raw_logprobs": token.logits.log_softmax(-1),
            "raw_logits": token.logits,
            "processed_logits": token.logits.masked_fill(token.processed.isinf(), -torch.inf),
        }[self.logprobs_mode]
        ranked = values.argsort(descending=True).tolist()

        def describe(id):
            return {"token_id": id, "logprob": max(float(values[id]), -9999.0), "rank": ranked.index(id) + 1}

        listed = dict.fromkeys([token.id, *ranked[:candidates]])
        return {**describe(token.id), "top_logprobs": [describe(id) for id in listed]}


class FakeSglang(FakeServer):
    kind = "sglang"
    generate_path = "/generate"

    def control(self, path, body):
        match path:
            case "/server_info":
                return 200, {
                    "max_req_input_len": self.context_length,
                    "enable_return_routed_experts": self.routes,
                    "sampling_mask_max_tokens": 64,
                }
            case "/model_info":
                return 200, {"weight_version": self.version}
            case "/pause_generation" | "/continue_generation":
                self.paused = path == "/pause_generation"
                return 200, {"message": "Done.", "status": "ok"}
            case "/update_weights_from_disk":
                self.load(body["model_path"])
                return 200, {"success": True, "message": "Succeeded to update model weights."}
            case "/update_weight_version":
                self.version = body["new_version"]
                return 200, {"success": True, "new_version": self.version}
            case "/flush_cache":
                return 200, "Cache flushed.\n"
        return 404, {"detail": "Not Found"}

    def generate(self, body, aborted):
        prompt, settings = body["input_ids"], body["sampling_params"]
        assert not self.paused, "a real server would hold this request for ever"
        if len(prompt) + settings["max_new_tokens"] > self.context_length:
            return 400, {"error": {"message": "Requested token count exceeds the model's maximum context length."}}
        if aborted:
            reason = {"type": "abort", "message": "Aborted"}
            return 200, {"text": "", "output_ids": [], "meta_info": {"finish_reason": reason, "routed_experts": ""}}
        drawn, routes, matched = self.sample(prompt, settings, settings["max_new_tokens"], settings["sampling_seed"])
        reason = {"type": "length", "length": len(drawn)} if matched is None else {"type": "stop", "matched": matched}
        meta = {
            "id": "1",
            "prompt_tokens": len(prompt),
            "completion_tokens": len(drawn),
            "num_retractions": 0,
            "finish_reason": reason,
            "output_token_logprobs": [[float(token.tempered[token.id]), token.id, None] for token in drawn],
            "weight_version": self.version,
            "weight_versions": [{"version": self.version, "start": 0, "end": len(drawn)}],
        }
        if count := body.get("top_logprobs_num"):
            heads = [token.tempered.topk(count) for token in drawn]
            meta["output_top_logprobs"] = [[[float(v), int(i), None] for v, i in zip(*h, strict=True)] for h in heads]
        if body.get("return_routed_experts") and self.routes:
            wanted = routes[body["routed_experts_start_len"] :]
            meta["routed_experts"] = base64.b64encode(wanted.astype("<i4").tobytes()).decode()
        if body.get("return_sampling_mask"):
            assert body["sampling_logprobs_mode"] == "support"
            meta["output_token_sampling_mask"] = [_members(token).tolist() for token in drawn]
            meta["output_token_sampling_logprobs"] = [token.processed[_members(token)].tolist() for token in drawn]
            meta["output_token_sampling_mask_length"] = len(drawn)
        return 200, {"text": "", "output_ids": [token.id for token in drawn], "meta_info": meta}


def _members(token):
    """Likeliest first."""
    return token.processed.argsort(descending=True)[: int(token.processed.isfinite().sum())]


def _npy(routes):
    file = io.BytesIO()
    np.save(file, routes.astype(np.uint8))
    return base64.b64encode(file.getvalue()).decode()


class _Http(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(sent) if sent else None
        status, reply = self.server.fake.answer(urlsplit(self.path).path, body, self.headers.get("Authorization"))
        if status in ("drop", "hang"):
            return
        content = b'{"choices": [' if status == "cut" else (reply if isinstance(reply, str) else json.dumps(reply))
        content = content.encode() if isinstance(content, str) else content
        self.send_response(200 if status == "cut" else status)
        self.send_header("Content-Length", str(len(content) + 100 * (status == "cut")))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
