"""As much of wandb's server as logging and resuming need, on loopback."""

import gzip
import json
import math
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "k" * 40, "WANDB_MODE": "online"}
        self.down = self.refusing = False
        self.row_limit = math.inf  # it goes down at a request that would bring more rows than this
        self.runs = defaultdict(dict)  # by id: what the client has said of the run
        self.history = defaultdict(dict)  # by id: lines by offset
        self.summaries, self.files = {}, {}
        self.exit_codes = []  # of each client that closed a run
        self.system_metrics = []
        self.lock = threading.Lock()
        self.heard = b""  # the body of every request
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def rows(self):
        return [
            row
            for lines in list(self.history.values())
            for _, line in sorted(lines.items())
            if "step" in (row := json.loads(line))
        ]

    def steps(self):
        return [row["step"] for row in self.rows()]

    def answer(self, operation, variables):
        name = variables.get("name")
        if operation == "Viewer":  # an account that saves code
            return {"viewer": {"id": "me", "entity": "team", "flags": '{"code_saving_enabled": true}'}}
        if operation == "UpsertBucket":
            name = name or variables["id"]
            run = self.runs[name]
            run.update({key: value for key, value in variables.items() if value})
            project = {"name": run.get("project", "uncategorized"), "entity": {"name": run.get("entity", "team")}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if operation == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/upload/{file}"} for file in variables["files"]]
            return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": files}}
        if operation == "RunResumeStatus":
            lines = [line for _, line in sorted(self.history.get(name, {}).items())]
            bucket = {
                "historyLineCount": len(lines),
                "historyTail": json.dumps(lines[-1:]),
                "summaryMetrics": self.summaries.get(name, "{}"),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
                "config": "{}",
                "wandbConfig": '{"t":1}',
            }
            return {"model": {"bucket": bucket if name in self.runs else None}}
        return {}

    def stream(self, run, request):
        files = request.get("files", {})
        if chunk := files.get("wandb-events.jsonl"):
            self.system_metrics.extend(map(json.loads, chunk["content"]))
        if chunk := files.get("wandb-history.jsonl"):
            if len(self.rows()) + sum("step" in json.loads(line) for line in chunk["content"]) > self.row_limit:
                self.down = True
                raise ConnectionAbortedError
            self.history[run].update(enumerate(chunk["content"], chunk["offset"]))
        if chunk := files.get("wandb-summary.json"):
            self.summaries[run] = chunk["content"][-1]
        if request.get("complete"):
            self.exit_codes.append(request.get("exitcode", 0))

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body
        with self.server.lock:
            self.server.heard += body
        reply = {}
        if self.server.down:
            return
        if self.server.refusing and self.path.endswith("/file_stream"):
            self.send_error(403)
            return
        if self.command == "PUT":
            self.server.files[self.path.removeprefix("/upload/")] = body
        else:
            request = json.loads(body)
            operation, variables = request.get("operationName"), request.get("variables") or {}
            if self.path.endswith("/file_stream"):
                self.server.stream(self.path.split("/")[-2], request)
            else:
                reply = {"data": self.server.answer(operation, variables)}
        self.send_response(200)
        self.send_header("Content-Length", str(len(content := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *args):
        pass
