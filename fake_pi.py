#!/usr/bin/env python3
"""Test doubles for piloop: a scripted model for the real pi, and a fake pi.

`ModelServer(reply)` serves a model on loopback, in OpenAI's and Anthropic's formats. `reply` maps
each `ModelRequest` to a step, which is a dictionary with any of these keys:

    text, thinking    what the model writes
    tools             its tool calls, as [name, arguments] pairs
    tokens            the input tokens that it reports
    cached_tokens     how many of those were read from the prompt cache
    finish_reason     why the reply ended, such as "length"
    delay             the seconds before it responds
    error, status     an HTTP error, instead of a reply

`fake_pi.py FAULT COMMAND STATE_FILE pi ARGUMENTS` runs the real pi behind a proxy that injects a
fault that pi cannot be made to have. The fault occurs once, at the first RPC command of the type
COMMAND ("exit" is the end of input), and creates STATE_FILE.

`fake_pi.py --mode rpc` completes every task without Node or a model, for `make demo`.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

type Json = dict[str, Any]

# === Scripted model ===============================================================================

PRICES = {"input": 10, "output": 50, "cacheRead": 1, "cacheWrite": 0}  # Dollars per million.
PRICE_FACTORS = {"model": 1, "free": 0, "cheap": 0.2, "thinker": 1}  # By model id.
INPUT_TOKENS = 900
OUTPUT_TOKENS = 100


def run_bash(command: str, **fields: Any) -> Json:
    return {"tools": [["bash", {"command": command}]], **fields}


def decide(decision: str, summary: str = "Summary", **arguments: Any) -> Json:
    step_keys = arguments.keys() & {"when", "model", "times", "tokens"}
    fields: Json = {key: arguments.pop(key) for key in step_keys}
    arguments = {"decision": decision, "summary": summary, "evidence": "Evidence", **arguments}
    return {"tools": [["loop_decision", arguments]], **fields}


def get_text(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


@dataclass
class ModelRequest:
    body: Json
    size: int
    time: float = field(default_factory=time.time)

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @property
    def user_messages(self) -> list[str]:
        texts = [get_text(item) for item in self.body["messages"] if item["role"] == "user"]
        return list(filter(None, texts))

    @property
    def prompt(self) -> str:
        return self.user_messages[-1]

    @property
    def follows_prompt(self) -> bool:
        last = self.body["messages"][-1]
        return last["role"] == "user" and bool(get_text(last))

    @property
    def text(self) -> str:
        return "\n".join(map(get_text, self.body["messages"]))

    @property
    def tools(self) -> set[str]:
        return {tool.get("function", tool)["name"] for tool in self.body.get("tools", [])}

    @property
    def is_review(self) -> bool:
        return "read" in self.tools and "edit" not in self.tools

    @property
    def task(self) -> str:
        return self.user_messages[0].partition("Your task:\n")[2].partition("\n")[0]


class Script:
    """Replies with the first unused step that applies; by default, works and then completes.

    A step applies `times` times (once by default) to the agent's requests. With `when`, it applies
    only to the task that contains that text, or to a "review" or a "compaction". With `model`, it
    applies only to the model with that id.
    """

    def __init__(self, *steps: Json) -> None:
        self.steps: list[Json] = [{"times": 1, "when": ""} | step for step in steps]

    def __call__(self, request: ModelRequest) -> Json:
        kind = "review" if request.is_review else "" if request.tools else "compaction"
        for step in self.steps:
            is_special = kind or step["when"] in ("review", "compaction")
            is_match = step["when"] == kind if is_special else step["when"] in request.task
            if is_match and step["times"] and step.get("model") in (None, request.model):
                step["times"] -= 1
                return step
        if kind == "compaction":
            return {"text": "A summary without the task."}
        if request.follows_prompt:
            return run_bash("true" if kind else "echo step >> work.txt")
        return decide("complete", "Did it")


def create_mixed_failure_steps() -> Iterator[Json]:
    """For tasks named "Task 01." to "Task 30.", and the check `test ! -e broken`.

    Task 3 never passes, 8 fails with broken changes, 13 hangs once, 18 repeats itself, and 23 takes
    six iterations.
    """
    yield run_bash("touch broken", when="Task 03.")
    yield from [run_bash("touch broken", when="Task 08."), decide("fail", when="Task 08.")]
    yield run_bash("tail -f /dev/null", when="Task 13.")
    yield run_bash("cat missing.txt", when="Task 18.", times=10_000)
    for _ in range(5):
        yield run_bash("echo part >> long.txt", when="Task 23.")
        yield decide("continue", when="Task 23.")


def stream_openai_events(step: Json) -> Iterator[Json]:
    calls = [
        {
            "index": index,
            "id": uuid.uuid4().hex,
            "function": {"name": name, "arguments": json.dumps(value)},
        }
        for index, (name, value) in enumerate(step.get("tools", []))
    ]
    delta = {"reasoning_content": step.get("thinking", ""), "content": step.get("text", "")}
    yield {"choices": [{"index": 0, "delta": delta | {"tool_calls": calls}}]}
    finish_reason = step.get("finish_reason", "tool_calls" if calls else "stop")
    yield {
        "choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": step.get("tokens", INPUT_TOKENS),
            "prompt_tokens_details": {"cached_tokens": step.get("cached_tokens", 0)},
            "completion_tokens": OUTPUT_TOKENS,
        },
    }


def stream_anthropic_events(step: Json) -> Iterator[Json]:
    """A step's text is not supported, except as the explanation of a `finish_reason`."""
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    yield {"type": "message_start", "message": {"id": uuid.uuid4().hex, "usage": usage}}
    for index, (name, arguments) in enumerate(step.get("tools", [])):
        block = {"type": "tool_use", "id": uuid.uuid4().hex, "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {
        "stop_reason": step.get("finish_reason", "tool_use"),
        "stop_details": {"explanation": step.get("text")},
    }
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


class ModelServer(ThreadingHTTPServer):
    def __init__(self, reply: Callable[[ModelRequest], Json]) -> None:
        super().__init__(("127.0.0.1", 0), ModelHandler)
        self.reply = reply
        self.requests: list[ModelRequest] = []
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # An abort drops the connection.
            super().handle_error(request, client_address)

    def configure_pi(self, home: Path, **settings: Any) -> None:
        """Make "scripted/model" the default of the pi whose home directory is `home`."""
        url = f"http://127.0.0.1:{self.server_port}"
        models = [
            {
                "id": name,
                "contextWindow": 200_000,
                "reasoning": name == "thinker",
                "cost": {kind: price * factor for kind, price in PRICES.items()},
            }
            for name, factor in PRICE_FACTORS.items()
        ]
        openai = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "none"}
        providers = {
            "scripted": openai | {"models": models, "compat": {"promptCacheKeyMode": "enabled"}},
            "messages": openai | {"models": models, "baseUrl": url, "api": "anthropic-messages"},
        }
        defaults = {
            "defaultProvider": "scripted",
            "defaultModel": "model",
            "retry": {"enabled": False},
        }
        directory = home / ".pi/agent"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "models.json").write_text(json.dumps({"providers": providers}))
        (directory / "settings.json").write_text(json.dumps(defaults | settings))

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class ModelHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: ModelServer

    def do_POST(self) -> None:
        data = self.rfile.read(int(self.headers["Content-Length"]))
        request = ModelRequest(json.loads(data), len(data))
        self.server.requests.append(request)
        step = self.server.reply(request)
        time.sleep(step.get("delay", 0))
        if "error" in step:
            body = json.dumps({"error": {"message": step["error"]}})
        elif "/messages" in self.path:
            events = stream_anthropic_events(step)
            body = "".join(
                f"event: {item['type']}\ndata: {json.dumps(item)}\n\n" for item in events
            )
        else:
            chunks = [*map(json.dumps, stream_openai_events(step)), "[DONE]"]
            body = "".join(f"data: {chunk}\n\n" for chunk in chunks)
        self.send_response(step.get("status", 200))
        self.send_header(
            "Content-Type", "application/json" if "error" in step else "text/event-stream"
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


# === Fault proxy ==================================================================================

MALFORMED_RECORDS: list[Any] = [
    None,
    7,
    [],
    {"type": []},
    {"type": "response", "id": {}},
    {"type": "message_end"},
    {"type": "message_end", "message": {"role": "toolResult", "usage": {"input": "9", "cost": 3}}},
    {"type": "message_end", "message": {"role": "user", "content": [1, {"text": 2}]}},
    {"type": "compaction_end", "result": {"usage": {"input": float("nan"), "output": -5}}},
    {"type": "entry_appended", "entry": {"type": "usage", "usage": {"input": 10**400}}},
    {"type": "tool_execution_start", "toolName": 1, "args": 2},
    {"type": "tool_execution_end", "result": "text"},
    {"type": "extension_ui_request", "method": "select", "options": [1, None]},
    {"type": "extension_ui_request", "method": "setStatus", "statusKey": "x", "statusText": 1},
]


class FaultProxy:
    def __init__(self, fault: str, trigger: str, state_file: str, *command: str) -> None:
        self.fault = fault
        self.trigger = trigger
        self.state_file = Path(state_file)
        self.pi: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.lock = threading.Lock()
        self.drops_settled = False

    def write(self, data: bytes) -> None:
        with self.lock:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    def forward_output(self) -> None:
        for line in self.pi.stdout:
            if self.drops_settled and line.startswith(b'{"type":"agent_settled"'):
                self.drops_settled = False
            elif self.fault.startswith("version="):
                self.write(line.replace(b"1.12.0", self.fault.removeprefix("version=").encode()))
            else:
                self.write(line)

    def run(self) -> None:
        output_thread = threading.Thread(target=self.forward_output, daemon=True)
        output_thread.start()
        for line in sys.stdin.buffer:
            command = json.loads(line)
            if self.inject_fault(command):
                self.pi.stdin.write(line)
                self.pi.stdin.flush()
        self.inject_fault({"type": "exit"})
        self.pi.stdin.close()
        output_thread.join()

    def inject_fault(self, command: Json) -> bool:
        """Return whether `command` is to be forwarded."""
        if command["type"] != self.trigger or self.state_file.exists():
            return True
        self.state_file.touch()
        match self.fault.partition("="):
            case "partial_line", _, _:
                self.write(b'{"type":"message_end","mess')
                os._exit(1)  # The real pi is left behind, and keeps the stderr pipe open.
            case "freeze", _, _:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                time.sleep(600)
            case "ignore", _, _:
                return False
            case "reject", _, message:
                response = {"type": "response", "id": command["id"], "success": False}
                self.write(json.dumps(response | {"error": message}).encode() + b"\n")
                return False
            case "no_settled", _, _:
                self.drops_settled = True
            case "early_settled", _, _:
                self.write(b'{"type":"agent_settled"}\n')
            case "malformed", _, _:
                self.write(b"hello\n\xff\xfe\n{\n\n" + b"[" * 100_000 + b"\n")
                self.write("".join(json.dumps(item) + "\n" for item in MALFORMED_RECORDS).encode())
            case "oversized", _, _:
                self.write(b'{"type":"message_end","x":"' + b"x" * (65 << 20) + b'"}\n')
            case "flood", _, count:
                for _ in range(int(count) // 2000):
                    self.write(b'{"type":"message_update","x":"%99s"}\n{"type":"x"}\n' % b"" * 1000)
                    os.write(2, b"noise\n" * 1000)
        return True


# === Demo =========================================================================================


def emit_record(kind: str, **fields: Any) -> None:
    print(json.dumps({"type": kind, **fields}), flush=True)


def emit_extension_event(key: str, **event: Any) -> None:
    """Imitate piloop's extension, which only the real pi can load."""
    fields = {"method": "setStatus", "statusKey": key, "statusText": json.dumps(event)}
    emit_record("extension_ui_request", **fields)


def emit_demo_run() -> None:
    usage = {"input": INPUT_TOKENS, "output": OUTPUT_TOKENS, "cost": {"total": 0.014}}
    reply = {"role": "assistant", "content": [], "stopReason": "toolUse", "usage": usage}
    emit_record("agent_start")
    emit_record("message_end", message=reply)
    emit_record("tool_execution_start", toolName="bash", toolCallId="1", args={"command": "true"})
    decision = decide("complete", "The fake pi did nothing")["tools"][0][1]
    emit_extension_event("piloop", event="decision", input=decision)
    emit_record("agent_settled")


def run_demo() -> None:
    session = {"version": "1.12.0", "model": ["fake/model", "off"], "file": ""}
    flags = dict.fromkeys(["hasTool", "isTrusted"], True)
    for line in sys.stdin:
        command = json.loads(line)
        if command["type"] in ("get_state", "new_session"):
            emit_extension_event("piloop-session", **session, **flags)
        data = {"models": [{"provider": "fake", "id": "model"}]}
        emit_record("response", id=command["id"], success=True, data=data)
        if command["type"] == "prompt":
            emit_demo_run()


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with suppress(BrokenPipeError):
        if sys.argv[1] == "--mode":
            run_demo()
        else:
            FaultProxy(*sys.argv[1:]).run()
